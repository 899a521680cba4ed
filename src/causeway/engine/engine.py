"""The engine's step, and how it survives one that fails."""

import logging
import traceback

from causeway.base.errors import first_line
from causeway.engine.proposers import PROPOSERS
from causeway.engine.scheduler import Batch, Scheduler
from causeway.engine.sequence import Ending, Sequence
from causeway.runners.base import Runner, Step

logger = logging.getLogger("causeway")


class Engine:
    """For one thread only. `Loop` is what the others talk to."""

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.scheduler = Scheduler(
            runner.capacity, (make(runner) for make in PROPOSERS), runner.close
        )

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def add(self, sequence: Sequence) -> None:
        if sequence.unanswered < sequence.needed:
            self.scheduler.add(sequence)
        else:
            self.end(sequence, Ending.LENGTH)  # nothing to generate and nothing to score

    def end(self, sequence: Sequence, ending: Ending, error: str | None = None) -> None:
        if sequence.ending is None:
            sequence.ending = ending
            sequence.error = error
            self._retire(sequence)

    def end_all(self, ending: Ending, error: str | None = None) -> None:
        for sequence in [*self.scheduler.running, *self.scheduler.waiting]:
            self.end(sequence, ending, error)

    def step(self) -> None:
        """Advance every scheduled sequence by one forward pass."""
        batch = self.scheduler.next_batch()
        if len(batch) > 1 and self._attempt(batch) is None:
            return
        # Run the chunks one at a time, to find the sequence that makes the step fail.
        for sequence, chunk in batch.items():
            if (error := self._attempt({sequence: chunk})) is not None:
                self.end(sequence, Ending.ERROR, error)
                self.scheduler.start_over()
                return

    def _attempt(self, batch: Batch) -> str | None:
        """Run a batch. If the runner fails, nothing has advanced, and this says why."""
        try:
            picks = self._launch(batch).collect()
        except Exception as error:
            # As text: a log record that kept the traceback would keep the step's tensors alive.
            logger.warning("a step of %d sequences failed\n%s", len(batch), traceback.format_exc())
            return f"the model failed on this request: {first_line(error)}"
        first = 0
        for sequence, chunk in batch.items():
            end = first + len(chunk.queries)
            try:
                sequence.advance(chunk, picks[first:end])
            except Exception as error:
                logger.exception("a request's listener failed")
                sequence.fail(f"the request's own code failed: {first_line(error)}")
            first = end
            if sequence.ending is not None:
                self._retire(sequence)
        return None

    def _launch(self, batch: Batch) -> Step:
        for sequence in batch:
            if not sequence.is_open:
                cached = sequence.tokens[: sequence.computed]
                self.runner.open(sequence.slot, sequence.rules, cached, sequence.blocks)
                sequence.is_open = True
        return self.runner.launch(list(batch.values()))

    def _retire(self, sequence: Sequence) -> None:
        self.scheduler.remove(sequence)
        try:
            sequence.listener.ended(sequence)
        except Exception:
            logger.exception("a request's listener failed")
