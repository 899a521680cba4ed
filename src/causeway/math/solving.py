"""Drawing solutions in waves until each problem's vote is settled."""

import math
from dataclasses import dataclass, field, replace

from causeway.base.validation import Integer, Number, Value, option
from causeway.math.answers import Reading, closing_braces, read_solution
from causeway.math.voting import Vote
from causeway.service.decoding import choose_seed
from causeway.service.exchange import Exchange
from causeway.service.parameters import Parameters
from causeway.service.request import Request
from causeway.service.results import Completion
from causeway.service.view import ModelView
from causeway.text.detokenizer import spans

_OPENED_BOX = "\n\nThe final answer is \\boxed{"
_ANSWER_TOKENS = 32
_MOST_SAMPLES = 256


class Method(Value):
    samples: Integer = option(1, "Most solutions to draw and vote among.", ge=1, le=_MOST_SAMPLES)
    samples_per_wave: Integer = option(
        8, "Solutions drawn between looks at the vote. Default: 8.", ge=1
    )
    break_ties: bool = option(
        True, "Give a tied vote to the likeliest answer. Otherwise the earliest wins."
    )
    force_answer: bool = option(False, "Continue a solution that has no answer with an opened box.")
    return_solutions: bool = option(False, "Add every solution to the reply.")
    min_confidence: Number | None = option(None, "Abstain below this confidence.", ge=0, le=1)


@dataclass(frozen=True)
class Solution:
    completion: Completion
    reading: Reading
    probability: float | None  # of the answer's tokens
    forced: bool = False


@dataclass
class Attempt:
    """All the solutions of one problem."""

    break_ties: bool
    solutions: list[Solution] = field(default_factory=list)
    vote: Vote = field(default_factory=Vote)

    def add(self, solution: Solution) -> None:
        self.solutions.append(solution)
        weight = solution.probability if self.break_ties else None
        self.vote.add(solution.reading.answer, weight or 0.0)

    @property
    def winners(self) -> list[Solution]:
        return [self.solutions[sample] for sample in self.vote.winners] or self.solutions[:1]


def solve(model: ModelView, request: Request, method: Method) -> Exchange[list[Attempt]]:
    """An attempt for each reply. Samples are seeded by index, so batching changes nothing."""
    request = request.overriding(details=True)
    attempts = [Attempt(method.break_ties) for _ in range(len(request.prompts) * request.samples)]
    if method.samples == 1:
        for attempt, solution in zip(
            attempts, (yield from _draw(model, request, method)), strict=True
        ):
            attempt.add(solution)
        return attempts
    seeds = [choose_seed(request.parameters.seed) for _ in attempts]  # the same in every wave
    unsettled = list(range(len(attempts)))
    while unsettled:
        drawn = attempts[unsettled[0]].vote.drawn
        count = min(method.samples_per_wave, method.samples - drawn)
        wave = replace(
            request,
            prompts=[request.prompts[n] for n in unsettled],
            seeds=tuple(seeds[n] for n in unsettled),
            first_sample=drawn,
        )
        solutions = yield from _draw(model, wave.overriding(num_return_sequences=count), method)
        for index, solution in enumerate(solutions):
            attempts[unsettled[index // count]].add(solution)
        unsettled = [n for n in unsettled if not attempts[n].vote.is_settled(method.samples)]
    return attempts


def _draw(model: ModelView, request: Request, method: Method) -> Exchange[list[Solution]]:
    solutions = [_read(model, completion) for completion in (yield request)]
    opening = model.prompter.vocabulary.encode(_OPENED_BOX, framed=False)
    prompts = {}
    for index, solution in enumerate(solutions if method.force_answer else ()):
        done = solution.completion
        tokens = (
            *done.prompt_ids,
            *(token.id for token in done.tokens if not token.special),
            *opening,
        )
        if (
            solution.reading.answer is None
            and not done.error
            and len(tokens) < model.prompter.context
        ):
            prompts[index] = tokens
    if prompts:
        greedy = Parameters(
            max_new_tokens=_ANSWER_TOKENS,
            do_sample=False,
            details=True,
            stop_sequences=["\n", "}."],
            adapter_id=request.parameters.adapter_id,
            cache_salt=request.parameters.cache_salt,
        )
        endings = yield Request(tuple(prompts.values()), greedy, keep_stop=True)
        for index, ending in zip(prompts, endings, strict=True):
            solutions[index] = _complete(model, solutions[index], ending)
    return solutions


def _read(model: ModelView, completion: Completion) -> Solution:
    text = completion.text[completion.text_start :]
    reading = read_solution(text)
    found = None if reading.answer is None else _probability(model, completion, text, *reading.span)
    return Solution(completion, reading, found)


def _complete(model: ModelView, solution: Solution, ending: Completion) -> Solution:
    done = solution.completion
    box = closing_braces("{" + ending.text).get(1)
    end = None if box is None else box - 1
    whole = replace(
        done,
        text=done.text + _OPENED_BOX + ending.text[: None if end is None else end + 1],
        tokens=done.tokens + ending.tokens,
        seconds=done.seconds + ending.seconds,
    )
    if end is None or not (answer := ending.text[:end].strip()):
        return replace(solution, completion=whole)
    reading = replace(solution.reading, answer=answer)
    probability = _probability(model, ending, ending.text, 0, end)
    return Solution(whole, reading, probability, forced=True)


def _probability(
    model: ModelView, completion: Completion, text: str, start: int, end: int
) -> float:
    places = spans(model.prompter.vocabulary, [token.id for token in completion.tokens], text)
    inside = (
        t for t, (a, b) in zip(completion.tokens, places, strict=True) if a < end and b > start
    )
    return math.exp(sum(token.logprob or 0.0 for token in inside))
