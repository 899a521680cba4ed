"""What one side's process is asked to do, and what it reports."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Assignment:
    handler: str  # a name or a file
    model: str
    settings: dict[str, Any]
    payloads: list[Any]
    references: list[str]  # one for each payload, or none at all
    scores_alone: bool  # each reference is its payload's own text, and has no prompt


@dataclass
class Trace:
    """One sequence that a handler generated, in tokens."""

    prompt: list[int]
    tokens: list[int]
    sampling: dict[str, float]  # the filters that the handler asked for; empty if it is greedy
    repetition_penalty: float
    # For each token, the likeliest there: each one's log-probability, by its id.
    likeliest: list[dict[int, float]] = field(default_factory=list)


@dataclass
class Answer:
    reply: Any
    error: str | None
    seconds: float
    traces: list[Trace]


@dataclass(frozen=True)
class Side:
    answers: list[Answer]
    texts: dict[int, str]  # of the tokens in its traces, by id
    start_seconds: float
    peak_memory: int
    peak_gpu_memory: int
    perplexity: float | None
    stopped: str | None = None  # why it did not finish
