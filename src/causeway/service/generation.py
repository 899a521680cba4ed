"""A request under way, as its caller sees it."""

import queue
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

from causeway.base.errors import CausewayError, first_line
from causeway.engine.replicas import Replicas
from causeway.engine.sequence import Ending, Sequence
from causeway.service.admission import Admission
from causeway.service.images import Images, Picture
from causeway.service.reply import Reply
from causeway.service.results import Completion, Delta


class _Cancelled(BaseException):
    """Stops a vision tower whose result is no longer wanted."""


class Generation:
    """The replies to one request: prompt by prompt, and within a prompt sample by sample.

    It does nothing until it is iterated or started. Leaving early cancels what remains.
    """

    def __init__(
        self, engines: Replicas, admission: Admission, images: Images, memory: int
    ) -> None:
        self._engines = engines
        self._admission = admission
        self._images = images
        self.memory = memory  # that it holds from its start until it is cancelled
        self.sequences: list[Sequence] = []
        self.replies: list[Reply] = []
        self.adapter_name: str | None = None
        self._encoding: Future[None] | None = None
        self._is_cancelled = False

    def start(self, sink: Callable[[Delta], Any], streaming: bool) -> None:
        """Start generating. The engine's thread calls `sink` for each token, or at each end."""
        for reply in self.replies:
            reply.sink = sink
            reply.streaming = streaming
        self._engines.check_open()
        self._admission.enter(self._begin, self.memory)

    def _pictures(self) -> list[Picture]:
        return [image.picture for reply in self.replies for image in reply.prompt.images]

    def _begin(self) -> None:
        if self._is_cancelled or all(picture.features for picture in self._pictures()):
            self._submit()
        else:
            self._encoding = self._images.encoder.submit(self._submit)

    def _submit(self) -> None:
        """Hand the sequences to the engine. Faults go to the replies, as any thread may call it."""
        try:
            for picture in dict.fromkeys(self._pictures()):
                self._check_wanted()
                self._images.encode(picture, self._check_wanted)
                self._images.remember(picture)
            for sequence, reply in zip(self.sequences, self.replies, strict=True):
                if reply.prompt.images:
                    self._images.place(sequence, [one.picture for one in reply.prompt.images])
            self._engines.submit(self.sequences)
        except _Cancelled:
            self._end(Ending.CANCELLED, None)
        except CausewayError as error:
            self._end(Ending.ERROR, error.with_traceback(None))
        except Exception as error:  # a vision tower failed, or no thread could start
            self._end(Ending.ERROR, CausewayError(f"it could not be started: {first_line(error)}"))
        if self._is_cancelled:
            self._engines.cancel(self.sequences)

    def _check_wanted(self) -> None:
        if self._is_cancelled:
            raise _Cancelled

    def _end(self, ending: Ending, error: CausewayError | None) -> None:
        for sequence in self.sequences:
            sequence.ending, sequence.error = ending, error
            sequence.listener.ended(sequence)
        self._engines.announce()

    def cancel(self) -> None:
        """Cancel what remains, if anything does, and give up its memory."""
        self._is_cancelled = True
        self._admission.leave(self._begin)
        encoding, self._encoding = self._encoding, None
        if encoding and encoding.cancel():
            self._end(Ending.CANCELLED, None)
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
