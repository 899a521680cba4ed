"""Keeping the engine full of rows, and handing their records back in order."""

import queue
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from causeway.base.errors import CausewayError
from causeway.jobs.rows import Row
from causeway.jobs.tasks import Record, Task
from causeway.service.cost import AS_JSON
from causeway.service.exchange import Exchange, Finished, advance
from causeway.service.generation import Generation, in_order
from causeway.service.results import Completion, Delta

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

    tokens: int  # generated or scored so far

    def outline(self) -> Outline: ...

    def records(self, rows: Iterable[Row], first: int) -> Iterator[Record]:
        """In the order of the rows. `first` is the index of the first."""


@dataclass
class _RowInFlight:
    index: int
    row: Row
    exchange: Exchange[Record]
    generation: Generation | None = None
    deltas: list[Delta] = field(default_factory=list)


class Driver:
    def __init__(self, task: Task) -> None:
        self._service = task.service
        self._task = task
        self.tokens = 0
        self._inbox: queue.SimpleQueue[tuple[_RowInFlight, Delta]] = queue.SimpleQueue()
        self._flights: dict[int, _RowInFlight] = {}
        self._done: dict[int, Record] = {}
        self._sequences = 0
        self._most_sequences = 2 * self._service.capacity.sequences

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
        try:
            while True:
                has_room = self._sequences < self._most_sequences and len(self._done) < _MOST_ROWS
                if has_room and (entry := next(pending, None)):
                    index, row = entry
                    self._advance(_RowInFlight(index, row, self._task.run(row, index)), None)
                elif self._flights:
                    self._receive(*self._inbox.get())
                else:
                    return
                while first in self._done:
                    yield self._done.pop(first)
                    first += 1
        finally:
            for flight in self._flights.values():
                if flight.generation:
                    flight.generation.cancel()

    def _receive(self, flight: _RowInFlight, delta: Delta) -> None:
        assert flight.generation is not None
        assert delta.completion is not None
        self._sequences -= 1
        self.tokens += len(delta.completion.tokens) or len(delta.completion.prompt_tokens)
        flight.deltas.append(delta)
        if len(flight.deltas) == len(flight.generation.sequences):
            flight.generation.cancel()
            self._advance(self._flights.pop(flight.index), in_order(flight.deltas))

    def _advance(self, flight: _RowInFlight, completions: list[Completion] | None) -> None:
        try:
            if flight.row.error:
                raise CausewayError(flight.row.error)
            step = advance(flight.exchange, completions)
            if isinstance(step, Finished):
                self._done[flight.index] = step.reply
                return
            if step.trim == "anything":  # nobody is there to notice half a question
                step = replace(step, trim="earlier turns")
            flight.generation = self._service.prepare(step, AS_JSON)
            flight.deltas = []
        except CausewayError as error:
            self._done[flight.index] = self._task.failure(flight.row, flight.index, str(error))
            return
        if step.samples > 1:
            # Queued rows would get shares of the slots. A row's samples would then run in turn,
            # and the prefix cache would lose them before the row's next request.
            self._most_sequences = self._service.capacity.sequences
        self._flights[flight.index] = flight
        self._sequences += len(flight.generation.sequences)
        flight.generation.start(lambda delta: self._inbox.put((flight, delta)), streaming=False)
