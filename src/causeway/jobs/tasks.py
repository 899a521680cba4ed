"""What a job does with each row, and the record that it makes of the result."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

from causeway.handlers.base import Deployment
from causeway.jobs.payloads import Payloads
from causeway.jobs.rows import Row
from causeway.jobs.source import Source
from causeway.service.exchange import Exchange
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


def result_names(source: Source, keys: Iterable[str]) -> dict[str, str]:
    """Each result's column, which never takes an input column's place."""
    names = {}
    for key in keys:
        names[key] = key
        while names[key] in source.columns:
            names[key] = f"causeway_{names[key]}"
    return names


class HandlerTask:
    def __init__(
        self,
        deployment: Deployment,
        payloads: Payloads,
        without: Sequence[str] = (),
        more: Sequence[str] = (),
    ) -> None:
        """`without` and `more` drop and add columns."""
        self.service, self._dialect = deployment
        self._payloads = payloads
        self._source = source = payloads.source
        mentioned = {
            *self._dialect.preset.parameters,
            *payloads.parameters,
            *source.parameter_names,
            *(source.columns if source.holds_payloads else ()),
        }
        details = (
            ["details"] if mentioned & _DETAILS and "tokens" not in self._dialect.columns else []
        )
        asked = [key for name, key in self._dialect.optional_columns.items() if name in mentioned]
        trims = getattr(self._dialect, "trim", "nothing") != "nothing" and source.has_conversations
        trimmed = ["trimmed_tokens"] if trims or "truncate" in mentioned else []
        keys = (*self._dialect.columns, *details, *asked, *trimmed, *more, "error")
        self.names = result_names(source, (key for key in keys if key not in without))
        self.columns: Sequence[str] = [*source.columns, *self.names.values()]
        self.error_column = self.names["error"]

    def payload_of(self, row: Row, index: int) -> dict[str, Any]:
        return self._payloads.of(row, index)

    def run(self, row: Row, index: int) -> Exchange[Record]:
        reply = yield from self._dialect.exchange(self.payload_of(row, index))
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
