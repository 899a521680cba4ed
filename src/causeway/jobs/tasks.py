"""What a job does with each row, and the record that it makes of the result."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from causeway.base.errors import RequestError
from causeway.handlers.base import Deployment
from causeway.jobs.rows import Row
from causeway.jobs.source import Source
from causeway.service.exchange import Exchange
from causeway.service.parameters import ALIASES
from causeway.service.service import Service

Record = dict[str, Any]

_DETAILS = {"details", "decoder_input_details", "top_n_tokens"}


class Task(Protocol):
    service: Service
    columns: Sequence[str]  # of a record
    error_column: str

    def run(self, row: Row, index: int) -> Exchange[Record]: ...

    def failure(self, row: Row, index: int, message: str) -> Record: ...


TaskBuilder = Callable[[str, Mapping[str, Any]], Task]  # from a model and engine options


def with_defaults(
    own: Mapping[str, Any], defaults: Mapping[str, Any], index: int
) -> dict[str, Any]:
    """The job's parameters that a row does not set itself. Each row has a seed of its own."""
    taken = {ALIASES.get(name, name) for name, value in own.items() if value is not None}
    added = {
        name: value for name, value in defaults.items() if ALIASES.get(name, name) not in taken
    }
    if added.get("seed", -1) != -1:
        added["seed"] = (added["seed"] + index) % 2**64
    return added


class HandlerTask:
    def __init__(
        self,
        deployment: Deployment,
        source: Source,
        parameters: Mapping[str, Any],
        chat: bool = False,
        context_column: str | None = None,
        without: Sequence[str] = (),
        more: Sequence[str] = (),
    ) -> None:
        """`chat` makes a text a user's turn. `without` and `more` drop and add columns."""
        self.service, self._dialect = deployment
        self._source = source
        self._parameters = parameters
        self._chat = chat
        self._context_column = context_column
        mentioned = {
            *parameters,
            *source.parameter_names,
            *(source.columns if source.holds_payloads else ()),
        }
        details = (
            ["details"] if mentioned & _DETAILS and "tokens" not in self._dialect.columns else []
        )
        self.names = {}  # of each result's column, which never takes an input column's place
        for key in (*self._dialect.columns, *details, *more, "error"):
            name = key
            while name in source.columns:
                name = f"causeway_{name}"
            if key not in without:
                self.names[key] = name
        self.columns: Sequence[str] = [*source.columns, *self.names.values()]
        self.error_column = self.names["error"]

    def run(self, row: Row, index: int) -> Exchange[Record]:
        reply = yield from self._dialect.exchange(self._payload(row, index))
        replies = [
            dict(zip(self._dialect.columns, one, strict=True)) if isinstance(one, tuple) else one
            for one in (reply if isinstance(reply, list) else [reply])
        ]
        record = dict(row.fields)
        for key, name in self.names.items():
            if any(key in one for one in replies):
                values = [one.get(key) for one in replies]
                record[name] = values if len(values) > 1 else values[0]
        if errors := [one["error"] for one in replies if "error" in one]:
            record[self.error_column] = f"line {row.line}: {errors[0]}"
        return record

    def failure(self, row: Row, index: int, message: str) -> Record:
        return {**row.fields, self.error_column: f"line {row.line}: {message}"}

    def _payload(self, row: Row, index: int) -> Record:
        """Only a JSON row with `inputs` or `messages` is a payload. Other columns are mere data."""
        if self._source.holds_payloads and row.fields.keys() & {"inputs", "messages"}:
            payload = dict(row.fields)
        elif (text := self._source.text_of(row)) is None:
            raise RequestError(f"this row has no {self._source.column!r}")
        else:
            payload = {"inputs": text}
        if self._chat and isinstance(payload.get("inputs"), str) and payload["inputs"]:
            payload["inputs"] = [{"role": "user", "content": payload["inputs"]}]
        if self._context_column:
            payload["context"] = row.fields.get(self._context_column)
        if isinstance(own := payload.get("parameters") or {}, dict):
            given = {name: value for name, value in own.items() if value is not None}
            payload["parameters"] = with_defaults(payload | given, self._parameters, index) | given
        return payload
