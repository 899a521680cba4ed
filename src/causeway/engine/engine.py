"""The engine's step, and how it survives one that fails."""

import contextlib
import logging
import time
import traceback
from dataclasses import dataclass

from causeway.base.errors import CausewayError, DeviceLostError, first_line
from causeway.engine.canary import Canary
from causeway.engine.memory import Memory
from causeway.engine.proposers import PROPOSERS
from causeway.engine.scheduler import Batch, Scheduler
from causeway.engine.sequence import Ending, Sequence
from causeway.runners.base import Chunk, FinishedStep, Runner, Step

logger = logging.getLogger("causeway")


@dataclass(frozen=True)
class _Launched:
    batch: Batch
    step: Step | None  # None if the runner refused it
    began: float
    error: str | None = None


class Engine:
    """For one thread only. `Loop` is what the others talk to."""

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        proposers = (make(runner) for make in PROPOSERS)
        self.scheduler = Scheduler(runner.capacity, Memory(runner), proposers)
        self.fault: str | None = None  # why it can serve nothing more
        self.canary = Canary()
        self._in_flight: _Launched | None = None
        self._unfinished: dict[Sequence, None] = {}

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting or self._in_flight)

    def add(self, sequence: Sequence) -> None:
        self._unfinished[sequence] = None
        if self.fault:
            self.end(sequence, Ending.ERROR, self.fault)
        elif sequence.unanswered < sequence.needed:
            self.scheduler.add(sequence)
        else:
            self.end(sequence, Ending.LENGTH)  # nothing to generate and nothing to score

    def end(self, sequence: Sequence, ending: Ending, error: str | None = None) -> None:
        if sequence.ending is None:
            sequence.ending = ending
            sequence.error = CausewayError(error) if error else None
            self._retire(sequence)

    def end_all(self, ending: Ending, error: str | None = None) -> None:
        """End every unfinished sequence, even if the scheduler itself has failed."""
        self._in_flight = None
        for sequence in list(self._unfinished):
            with contextlib.suppress(BaseException):
                if sequence.ending is None:
                    self.end(sequence, ending, error)
                else:
                    self._retire(sequence)

    def step(self) -> None:
        """Advance every scheduled sequence by one forward pass."""
        try:
            self._step()
        except DeviceLostError as error:
            logger.error("%s", error)
            self.fault = str(error)
            self.end_all(Ending.ERROR, self.fault)

    def _step(self) -> None:
        current = self._in_flight or self._launch(self.scheduler.next_batch())
        self._in_flight = None
        if current.step and (following := self.scheduler.batch_after(current.batch)):
            self._in_flight = self._launch(following)
        if (error := self._finish(current)) is not None:
            self._isolate(current.batch, error)

    def _isolate(self, batch: Batch, error: str | None) -> None:
        """Run a failed batch's chunks one at a time, to find the sequence that is the cause."""
        unrun = dict(batch)
        following = self._in_flight.batch if self._in_flight else {}
        self._in_flight = None
        planned = (chunk.snapshot for chunk in (*batch.values(), *following.values()))
        self.scheduler.memory.snapshots.retract({one[1] for one in planned if one})
        for sequence, chunk in batch.items():
            if sequence.ending is not None:  # others may count on the blocks that it was to fill
                break
            if len(batch) > 1:
                error = self._run_alone(sequence, chunk)
            if error is not None:
                self.end(sequence, Ending.ERROR, error)
                if canary := self.canary.after_failure_of(sequence):
                    self.add(canary)
                break
            del unrun[sequence]
        else:  # each passed alone, so the batch was too large
            self.scheduler.shrink(sum(len(chunk.tokens) for chunk in batch.values()))
        self.scheduler.abandon([*unrun.values(), *following.values()])

    def _run_alone(self, sequence: Sequence, chunk: Chunk) -> str | None:
        """Run a failed step's chunk again. That step has spoilt any recurrent state."""
        size = self.runner.capacity.step_tokens
        earlier = list(sequence.computed_chunks(size)) if sequence.state else []
        for one in (*earlier, chunk._replace(snapshot=None)):
            if (error := self._finish(self._launch({sequence: one}))) is not None:
                return error
        return None

    def _launch(self, batch: Batch) -> _Launched:
        began = time.perf_counter()
        try:
            for sequence in batch:
                if not sequence.is_open:
                    cached = sequence.tokens[: sequence.computed]
                    self.runner.open(sequence.slot, sequence.params, cached, sequence.blocks)
                    if sequence.state and sequence.state.restored is not None:
                        self.runner.restore(sequence.slot, sequence.state.restored, len(cached))
                    sequence.is_open = True
            chunks = list(batch.values())
            step = self.runner.launch(chunks) if chunks else FinishedStep([])
            return _Launched(batch, step, began)
        except BaseException as error:
            return _Launched(batch, None, began, _failure(batch, error))

    def _finish(self, launched: _Launched) -> str | None:
        """Take in a step's answers. If it failed, nothing has advanced, and this says why."""
        if launched.step is None:
            return launched.error
        try:
            outputs = launched.step.collect()
        except BaseException as error:
            return _failure(launched.batch, error)
        if launched.batch:
            self.canary.error = None
        # Only a step that ran by itself, and whose every row has logits, shows what a row costs.
        if not self._in_flight and all(
            len(c.tokens) == len(c.queries) for c in launched.batch.values()
        ):
            self.scheduler.costs.record(len(outputs), time.perf_counter() - launched.began)
        end = 0
        for sequence, chunk in launched.batch.items():
            first = end
            end += len(chunk.queries)
            if sequence.ending is not None:  # it ended while this step was in flight
                continue
            try:
                sequence.advance(chunk, outputs[first:end])
            except BaseException as error:
                logger.exception("a request's listener failed")
                sequence.fail(CausewayError(f"the request's own code failed: {first_line(error)}"))
            if sequence.ending is not None:
                self._retire(sequence)
        return None

    def _retire(self, sequence: Sequence) -> None:
        self._unfinished.pop(sequence, None)
        try:
            self.scheduler.remove(sequence)
        finally:
            try:
                sequence.listener.ended(sequence)
            except BaseException:
                logger.exception("a request's listener failed")


def _failure(batch: Batch, error: BaseException) -> str:
    if isinstance(error, DeviceLostError):
        raise error
    # As text: a log record that kept the traceback would keep the step's tensors alive.
    logger.warning("a step of %d sequences failed\n%s", len(batch), traceback.format_exc())
    return f"the model failed on this request: {first_line(error)}"
