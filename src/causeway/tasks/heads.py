"""Classifying with a checkpoint's trained head, which reads a text's last hidden state."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from causeway.base.errors import RequestError
from causeway.checkpoint.heads import Head
from causeway.checkpoint.pooling import Floats
from causeway.service.exchange import Exchange
from causeway.service.parameters import Parameters
from causeway.service.request import Request
from causeway.service.view import ModelView
from causeway.tasks import classification
from causeway.tasks.classification import PARAMETERS, Classification
from causeway.text.prompts import Prompt, TokensWithImages, Truncation


class HeadOutputs(NamedTuple):
    head: Head
    logits: Floats  # [prompts, labels]
    tokens: int  # that were read


def pair(model: ModelView, first: str, second: str) -> tuple[int, ...]:
    vocabulary = model.prompter.vocabulary
    vocabulary.check_length(len(first) + len(second))
    vocabulary.check_whole(first + second)
    return tuple(vocabulary.codec.pair(first, second))


def run_head(
    model: ModelView, prompts: Sequence[Prompt], asked: Parameters
) -> Exchange[HeadOutputs]:
    head = model.head(asked.adapter_id)
    if head is None:
        raise RequestError(
            f"{model.public_name} has no trained head: give the labels to choose from", "labels"
        )
    if stray := asked.model_fields_set - {*PARAMETERS, "truncate"}:
        raise RequestError(f"a classifier samples nothing: leave out {min(stray)}", min(stray))
    variables = {"add_generation_prompt": False, **(asked.chat_template_kwargs or {})}
    fit = Truncation(model.prompter.context, truncate=asked.truncate, variables=variables)
    inputs = []
    for encoded in (model.prompter.encode(prompt, fit) for prompt in prompts):
        tokens = encoded.tokens
        while len(tokens) > 1 and tokens[-1] == head.padding:  # as it was in training
            tokens.pop()
        inputs.append(TokensWithImages.of(tokens, encoded.images))
    completions = yield Request(
        inputs,
        Parameters(max_new_tokens=0, adapter_id=asked.adapter_id, cache_salt=asked.cache_salt),
        score_from=tuple(map(len, inputs)),
        keep_hidden=True,
    )
    states = (completion.raise_error().hidden for completion in completions)
    logits = [head.logits(one[-1]) for one in states if one is not None]
    return HeadOutputs(head, np.stack(logits), sum(map(len, inputs)))


def classify(
    model: ModelView, prompts: Sequence[Prompt], labels: Sequence[str] | None, asked: Parameters
) -> Exchange[list[Classification]]:
    """Classify by a generator's likelihoods of `labels`, or with none, by the trained head."""
    if labels is not None:
        if head := model.head(asked.adapter_id):
            raise RequestError(
                f"{model.public_name} has its own labels ({', '.join(head.labels[:5])}): "
                "leave yours out",
                "labels",
            )
        return (yield from classification.classify(model, prompts, labels, asked))
    head, logits, _ = yield from run_head(model, prompts, asked)
    return [
        Classification(
            head.labels[row.argmax()],
            dict(zip(head.labels, head.scores(row), strict=True)),
            dict(zip(head.labels, row.tolist(), strict=True)),
        )
        for row in logits
    ]
