"""Seeing the tokens behind a handler's replies, whether Causeway or transformers made them."""

import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from causeway.base.sampling import FILTERS, Sampling
from causeway.compare.results import Trace
from causeway.runners.base import SequenceParams
from causeway.service.generation import Generation
from causeway.service.parameters import Parameters
from causeway.service.request import Request
from causeway.service.service import Service

_LIKELIEST = 20

Logits = NDArray[np.float32]


@dataclass(frozen=True)
class Traced:
    trace: Trace
    logits: Callable[[Trace], Logits]  # of the model that made it, before each of its new tokens

    def add_likeliest(self) -> None:
        """Among the scores that a greedy choice goes by, so with the repetition penalty."""
        trace = self.trace
        if not trace.tokens:
            return
        for step, row in enumerate(self.logits(trace)):
            scores = row.astype(np.float64)
            seen = list({*trace.prompt, *trace.tokens[:step]})
            scores[seen] *= trace.repetition_penalty ** -np.sign(scores[seen])
            scores -= scores.max()
            scores -= np.log(np.exp(scores).sum())
            best = np.argsort(scores)[-_LIKELIEST:].tolist()
            trace.likeliest.append({t: float(scores[t]) for t in (*best, trace.tokens[step])})


class Tracer:
    """Wraps `Service.prepare` and transformers' `generate`, for the rest of the process.

    Both are made greedy, so that texts can be compared. The sampling that was asked for is noted.
    """

    def __init__(self) -> None:
        self._pending: list[Callable[[], list[Traced]]] = []
        self.services: list[Service] = []
        self._prepare = Service.prepare

        def prepare(service: Service, *arguments: Any) -> Generation:
            generation = self._prepare(service, *arguments)
            asked = [sequence.params for sequence in generation.sequences]
            for sequence in generation.sequences:
                greedy = sequence.params.sampling.model_copy(update={"temperature": 0.0})
                sequence.params = replace(sequence.params, sampling=greedy)
            self._pending.append(functools.partial(self._ours, service, generation, asked))
            return generation

        Service.prepare = prepare  # type: ignore[method-assign, assignment]
        if module := sys.modules.get("transformers.generation.utils"):
            self._watch(module.GenerationMixin)

    def take(self) -> list[Traced]:
        """What has been generated since the last call."""
        pending = self._pending
        self._pending = []
        return [traced for collect in pending for traced in collect()]

    def _ours(
        self, service: Service, generation: Generation, asked: list[SequenceParams]
    ) -> list[Traced]:
        def logits(adapter: int, trace: Trace) -> Logits:
            names = {number: name for name, number in service.checkpoint.adapter_numbers.items()}
            request = Request(
                [(*trace.prompt, *trace.tokens[:-1])],
                Parameters(max_new_tokens=0, adapter_id=names.get(adapter)),
                score_from=(len(trace.prompt),),
                keep_logits=True,
            )
            found = self._prepare(service, request).completions()[0].raise_error().logits
            assert found is not None
            return found

        self.services[:] = [service]
        traced = []
        for sequence, params in zip(generation.sequences, asked, strict=True):
            samples = params.sampling.temperature > 0 and params.max_new_tokens > 0
            trace = Trace(
                sequence.tokens[: params.prompt_length],
                sequence.tokens[params.prompt_length :],
                _filters(dict(params.sampling), service.capacity.vocabulary) if samples else {},
                params.sampling.repetition_penalty,
            )
            traced.append(Traced(trace, functools.partial(logits, params.adapter)))
        return traced

    def _watch(self, mixin: Any) -> None:
        plain = mixin.generate

        @functools.wraps(plain)
        def generate(model: Any, inputs: Any = None, *more: Any, **arguments: Any) -> Any:
            from causeway.compat.settings import merge

            config = more[0] if more else arguments.get("generation_config")
            chosen = merge(model.generation_config, config, arguments)
            # Unlike do_sample=False, this is allowed with several return sequences.
            greedy = {"top_k": 1} if chosen.get("do_sample") else {}
            output = plain(model, inputs, *more, **arguments | greedy)
            ids = arguments.get("input_ids") if inputs is None else inputs
            if ids is not None:
                self._pending.append(functools.partial(_theirs, model, ids, chosen, output))
            return output

        mixin.generate = generate


def _filters(settings: dict[str, Any], vocabulary: int) -> dict[str, float]:
    found = {name: settings.get(name) for name in FILTERS}
    filters = dict(Sampling.model_construct(**{k: v for k, v in found.items() if v is not None}))
    if not 0 < filters["top_k"] < vocabulary:
        filters["top_k"] = 0
    return {name: filters[name] for name in FILTERS}


def _theirs(model: Any, ids: Any, chosen: dict[str, Any], output: Any) -> list[Traced]:
    import torch

    def logits(trace: Trace) -> Logits:
        read = torch.tensor([trace.prompt + trace.tokens[:-1]], device=ids.device)
        with torch.no_grad():
            rows = model(input_ids=read).logits[0, len(trace.prompt) - 1 :]
        return np.asarray(rows.float().cpu())

    vocabulary = model.config.get_text_config().vocab_size
    sampling = _filters(chosen, vocabulary) if chosen.get("do_sample") else {}
    ends = torch.tensor(chosen.get("eos_token_id") or []).flatten().tolist()
    mask = chosen.get("attention_mask")
    made = getattr(output, "sequences", output)[:, ids.shape[1] :].tolist()
    traced = []
    for index, tokens in enumerate(made):
        row = index * len(ids) // len(made)
        prompt = ids[row] if mask is None else ids[row][mask[row].bool()]
        length = next((n for n, token in enumerate(tokens, 1) if token in ends), len(tokens))
        penalty = chosen.get("repetition_penalty") or 1.0
        trace = Trace(prompt.tolist(), tokens[:length], sampling, penalty)
        traced.append(Traced(trace, logits))
    return traced
