"""A request under way, as its caller sees it."""

import queue
from collections.abc import Callable, Iterator
from typing import Any

from causeway.base.errors import CausewayError
from causeway.engine.replicas import Replicas
from causeway.engine.sequence import Sequence
from causeway.service.admission import Admission
from causeway.service.reply import Reply
from causeway.service.results import Completion, Delta


class Generation:
    """The replies to one request: prompt by prompt, and within a prompt sample by sample.

    It does nothing until it is iterated or started. Leaving early cancels what remains.
    """

    def __init__(self, engines: Replicas, admission: Admission, memory: int) -> None:
        self._engines = engines
        self._admission = admission
        self.memory = memory  # that it holds from its start until it is cancelled
        self.sequences: list[Sequence] = []
        self.replies: list[Reply] = []

    def start(self, sink: Callable[[Delta], Any], streaming: bool) -> None:
        """Start generating. The engine's thread calls `sink` for each token, or at each end."""
        for reply in self.replies:
            reply.sink = sink
            reply.streaming = streaming
        self._engines.check_open()
        self._admission.enter(self._submit, self.memory)

    def _submit(self) -> None:
        """Hand the sequences to the engine. Faults go to the replies, as any thread may call it."""
        try:
            self._engines.submit(self.sequences)
        except (CausewayError, RuntimeError) as error:  # closed meanwhile, or no thread could start
            for sequence in self.sequences:
                sequence.fail(CausewayError(str(error)))
                sequence.listener.ended(sequence)
            self._engines.announce()

    def cancel(self) -> None:
        """Cancel what remains, if anything does, and give up its memory."""
        self._admission.leave(self._submit)
        self._engines.cancel(self.sequences)

    def deltas(self, streaming: bool = True) -> Iterator[Delta]:
        inbox: queue.SimpleQueue[Delta] = queue.SimpleQueue()
        try:
            self.start(inbox.put, streaming)
            unfinished = len(self.sequences)
            while unfinished:
                delta = inbox.get()
                unfinished -= delta.completion is not None
                yield delta
        finally:
            self.cancel()

    def completions(self) -> list[Completion]:
        return in_order(list(self.deltas(streaming=False)))


def in_order(deltas: list[Delta]) -> list[Completion]:
    return [d.completion for d in sorted(deltas, key=lambda d: d.index) if d.completion]
