"""Keeping the engine full of rows, and handing their records back in order."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from causeway.base.errors import CausewayError
from causeway.jobs.rows import Row
from causeway.jobs.tasks import Record, Task
from causeway.service.cost import AS_JSON
from causeway.service.exchange import ExchangePool, Pins
from causeway.service.generation import Generation
from causeway.service.request import Request

_MOST_ROWS = 1024  # that may be done and waiting behind a slow one


@dataclass(frozen=True)
class Outline:
    """What a job needs to know of its task and model before the first row."""

    fingerprint: str
    columns: Sequence[str]
    error_column: str
    sequences: int  # that one engine runs at once
    options: Mapping[str, Any]  # of the engine, which shape results and are not in the fingerprint


class Workers(Protocol):
    """Whatever turns rows into records: an engine in this process, or a cluster of them."""

    @property
    def tokens(self) -> int:
        """How many were generated or scored so far."""

    def outline(self) -> Outline: ...

    def records(self, rows: Iterable[Row], first: int) -> Iterator[Record]:
        """In the order of the rows. `first` is the index of the first."""


class Driver:
    def __init__(self, task: Task) -> None:
        self._service = task.service
        self._task = task
        self._pool = ExchangePool[Record](self._prepare)
        self._most_sequences = 2 * self._service.capacity.sequences

    @property
    def tokens(self) -> int:
        return self._pool.tokens

    def outline(self) -> Outline:
        service = self._service
        task = self._task
        options = {
            "max_context": service.capacity.context,
            "trust_remote_code": service.options.trust_remote_code
            and service.checkpoint.has_own_code,
        }
        return Outline(
            service.fingerprint,
            task.columns,
            task.error_column,
            service.capacity.sequences,
            options,
        )

    def records(self, rows: Iterable[Row], first: int) -> Iterator[Record]:
        pending = enumerate(rows, first)
        started: dict[int, Row] = {}
        with contextlib.closing(self._pool) as pool:
            while True:
                has_room = pool.sequences < self._most_sequences and len(pool.results) < _MOST_ROWS
                if has_room and (entry := next(pending, None)):
                    index, row = entry
                    started[index] = row
                    if row.error:
                        pool.results[index] = CausewayError(row.error)
                    else:
                        pool.advance(index, self._task.run(row, index))
                elif pool.running:
                    pool.wait()
                else:
                    return
                while first in pool.results:
                    row, result = started.pop(first), pool.results.pop(first)
                    if isinstance(result, CausewayError):
                        result = self._task.failure(row, first, str(result))
                    yield result
                    first += 1

    def _prepare(self, request: Request, pins: Pins) -> Generation:
        if request.trim == "anything":  # nobody is there to notice half a question
            request = replace(request, trim="earlier turns")
        if request.samples > 1:
            # Queued rows would get shares of the slots. A row's samples would then run in turn,
            # and the prefix cache would lose them before the row's next request.
            self._most_sequences = self._service.capacity.sequences
        return self._service.prepare(replace(request, is_of_job=True), AS_JSON, pins)
