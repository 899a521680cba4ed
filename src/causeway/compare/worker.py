"""The process that runs one side, so that its time and memory are its alone."""

import contextlib
import itertools
import math
import os
import pickle
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

from causeway.base import jsonio
from causeway.base.errors import CausewayError, LoadError
from causeway.base.machine import peak_memory
from causeway.base.options import Options
from causeway.checkpoint.checkpoint import Checkpoint
from causeway.checkpoint.tokenizer import read_tokenizer
from causeway.compare.results import Answer, Assignment, Side
from causeway.compare.tracing import Traced, Tracer
from causeway.handlers.base import Handler, deployment_of
from causeway.handlers.dialect import PayloadDialect
from causeway.handlers.loading import Called, call, handler_loader
from causeway.tasks.classification import with_replies
from causeway.text.vocabulary import Vocabulary

Report = Callable[[object], None]  # None only shows that the side is alive
_NO_REFERENCE = "--reference needs a model or an adapter on each side: leave it out"


def _work(assignment: Assignment, started: float, report: Report) -> Side:
    handler = handler_loader(assignment.handler)(assignment.model, assignment.settings)
    start_seconds = time.time() - started
    if assignment.references and not isinstance(handler, Handler):
        raise LoadError(_NO_REFERENCE)
    report(start_seconds)
    tracer = Tracer()
    answers = []
    traced: list[Traced] = []
    for payload in assignment.payloads:
        answers.append(answer := _answer(handler, payload))
        traced += (new := tracer.take())
        answer.traces = [one.trace for one in new]
        report(answer)
    peak = peak_memory()
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    gpus = range(cuda.device_count()) if cuda and cuda.is_initialized() else ()
    gpu_peak = sum(cuda.max_memory_reserved(index) for index in gpus) if cuda else 0

    for one in traced:  # after the measurements, which this would spoil
        with contextlib.suppress(CausewayError):  # the handler has since changed its model
            one.add_likeliest()
        report(None)
    perplexity = None
    if isinstance(handler, Handler) and assignment.references:
        perplexity = _perplexity(handler, assignment, report)
    used = {token for one in traced for token in (*one.trace.prompt, *one.trace.tokens)}
    vocabulary = tracer.services[0].vocabulary if tracer.services else _vocabulary(assignment.model)
    texts = {token: vocabulary.text_of(token) for token in used} if vocabulary else {}
    return Side(answers, texts, start_seconds, peak, gpu_peak, perplexity)


def _perplexity(handler: Handler, assignment: Assignment, report: Report) -> float | None:
    """Score each reference as the reply to the prompt that the handler makes of its payload."""
    deployment = deployment_of(handler)
    if deployment is None or not isinstance(deployment.dialect, PayloadDialect):
        raise LoadError(_NO_REFERENCE)
    scores = []
    for payload, reference in zip(assignment.payloads, assignment.references, strict=True):
        report(None)
        if reference and assignment.scores_alone:
            scores.append(handler.llm.score(reference))
        elif reference:
            request = deployment.dialect.parse(payload).request
            asked = request.parameters
            start, (whole,) = with_replies(
                deployment.service, request.prompts[0], [reference], asked
            )
            context, text = list(whole[:start]), list(whole[start:])
            scores.append(handler.llm.score(text, context=context, adapter_id=asked.adapter_id))
    count = sum(len(score.logprobs) for score in scores)
    return math.exp(-sum(score.logprob for score in scores) / count) if count else None


def _answer(handler: Called, payload: object) -> Answer:
    began = time.perf_counter()
    try:
        reply = call(lambda body: jsonio.plain(handler(body)), payload)
    except CausewayError as error:
        return Answer(None, str(error), time.perf_counter() - began, [])
    return Answer(reply, None, time.perf_counter() - began, [])


def _vocabulary(model: str) -> Vocabulary | None:
    """None for a handler that takes its model from elsewhere."""
    with contextlib.suppress(LoadError):
        return Vocabulary(read_tokenizer(Checkpoint.open(model, Options()).tokenizer_folder, ""))
    return None


def _leave_with_parent() -> None:
    """The parent holds the other end of stdin, which closes however the parent ends."""
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def watch() -> None:
        os.read(lifeline, 1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _main(folder: Path) -> None:
    """Leave numbered reports: the seconds to start, each answer, and the side or a problem."""
    numbers = itertools.count()

    def report(value: object) -> None:
        (folder / "part").write_bytes(pickle.dumps(value))
        (folder / "part").rename(folder / str(next(numbers)))

    _leave_with_parent()
    try:
        assignment, started = pickle.loads((folder / "assignment").read_bytes())
        result: Side | str = _work(assignment, started, report)
    except CausewayError as error:
        result = str(error)
    except KeyboardInterrupt:
        os._exit(130)
    sys.stdout.flush()
    report(result)


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
