"""A text's embedding: its last hidden states, pooled."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from causeway.base.errors import must_be
from causeway.base.validation import Integer, Value, switch, whole_number
from causeway.service.exchange import Exchange
from causeway.service.parameters import Parameters
from causeway.service.request import Request
from causeway.service.view import ModelView
from causeway.text.prompts import Fit, Prompt

Floats = NDArray[np.float32]

# Each takes [tokens, width].
_POOLS: dict[str, Callable[[Floats], Floats]] = {
    "lasttoken": lambda states: states[-1],
    "cls": lambda states: states[0],
    "max": lambda states: states.max(0),
    "mean": lambda states: states.mean(0),
    "mean_sqrt_len_tokens": lambda states: states.sum(0) / len(states) ** 0.5,
    "weightedmean": lambda states: np.average(states, 0, np.arange(len(states)) + 1),
}


class Embedding(Value):
    dimensions: Integer | None = whole_number(1, "Keep this many of the first dimensions.")
    normalize: bool | None = switch("Scale to length 1. Default: as the checkpoint's files say.")
    truncate: Integer | None = whole_number(1, "Keep only this many of a text's last tokens.")
    adapter_id: str | None = Field(default=None, title="an adapter's name")


def embed(
    model: ModelView, texts: Sequence[Prompt], asked: Embedding
) -> Exchange[tuple[Floats, int]]:
    """[texts, width], and the number of tokens that were read."""
    pooling = model.pooling
    context = model.prompter.context
    fit = Fit(context, context if asked.truncate else None, asked.truncate)
    prompts = [
        tuple(model.prompter.encode(pooling.prompt + t if isinstance(t, str) else t, fit).tokens)
        for t in texts
    ]
    only_last = pooling.modes == ("lasttoken",)
    completions = yield Request(
        prompts,
        Parameters(max_new_tokens=0, adapter_id=asked.adapter_id),
        score_from=tuple(len(prompt) if only_last else 1 for prompt in prompts),
        keep_hidden=True,
    )
    states = (completion.raise_error().hidden for completion in completions)
    pooled = [[_POOLS[mode](one) for mode in pooling.modes] for one in states if one is not None]
    vectors = np.array(pooled, np.float32).reshape(len(prompts), -1)
    if (asked.dimensions or 0) > vectors.shape[1]:
        raise must_be("dimensions", f"at most the model's {vectors.shape[1]}", asked.dimensions)
    vectors = vectors[:, : asked.dimensions]
    if pooling.normalize if asked.normalize is None else asked.normalize:
        vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)
    return np.ascontiguousarray(vectors), sum(map(len, prompts))
