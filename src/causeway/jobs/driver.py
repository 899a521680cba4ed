"""Keeping the engine full of rows, and handing their records back in order."""

import queue
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from causeway.errors import CausewayError
from causeway.jobs.rows import Row
from causeway.jobs.tasks import Record, Task
from causeway.requests.exchange import Exchange, Finished, advance
from causeway.requests.generation import Generation, in_order
from causeway.requests.results import Completion, Delta
from causeway.service import Service

_MOST_ROWS = 1024  # that may be done and waiting behind a slow one


@dataclass
class _Flight:
    index: int
    row: Row
    exchange: Exchange[Record]
    generation: Generation | None = None
    deltas: list[Delta] = field(default_factory=list)


class Driver:
    def __init__(self, service: Service, task: Task, count: Callable[[Completion], None]) -> None:
        """`count` is told of each completion."""
        self._service, self._task, self._count = service, task, count
        self._inbox: queue.SimpleQueue[tuple[_Flight, Delta]] = queue.SimpleQueue()
        self._flights: dict[int, _Flight] = {}
        self._done: dict[int, Record] = {}
        self._sequences = 0

    def records(self, rows: Iterable[Row], first: int) -> Iterator[Record]:
        """`first` is the index of the first row."""
        pending, most = enumerate(rows, first), 2 * self._service.capacity.sequences
        try:
            while True:
                has_room = self._sequences < most and len(self._done) < _MOST_ROWS
                if has_room and (entry := next(pending, None)):
                    index, row = entry
                    self._advance(_Flight(index, row, self._task.run(row, index)), None)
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

    def _receive(self, flight: _Flight, delta: Delta) -> None:
        assert flight.generation is not None
        assert delta.completion is not None
        self._sequences -= 1
        self._count(delta.completion)
        flight.deltas.append(delta)
        if len(flight.deltas) == len(flight.generation.sequences):
            self._advance(self._flights.pop(flight.index), in_order(flight.deltas))

    def _advance(self, flight: _Flight, completions: list[Completion] | None) -> None:
        try:
            if flight.row.error:
                raise CausewayError(flight.row.error)
            step = advance(flight.exchange, completions)
            if isinstance(step, Finished):
                self._done[flight.index] = step.reply
                return
            flight.generation, flight.deltas = self._service.prepare(step), []
        except CausewayError as error:
            self._done[flight.index] = self._task.failure(flight.row, flight.index, str(error))
            return
        self._flights[flight.index] = flight
        self._sequences += len(flight.generation.sequences)
        flight.generation.start(lambda delta: self._inbox.put((flight, delta)), streaming=False)
