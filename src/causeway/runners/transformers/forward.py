"""Calling a transformers model: for many sequences over our cache, or for one with its own."""

import contextlib
import functools
import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from causeway.base.errors import UnsupportedError
from causeway.runners.base import Chunk
from causeway.runners.spans import EMBEDDING, POSITION
from causeway.runners.torch.layout import Layout
from causeway.runners.torch.sampler import LOGIT_ROWS
from causeway.runners.torch.slots import Slots
from causeway.runners.transformers import norms, recurrences
from causeway.runners.transformers.batching import Batching
from causeway.runners.transformers.layers import RUNNING, Layers

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


class Outputs(NamedTuple):
    hidden: Tensor  # [outputs, width]: what the head reads
    logits: Tensor  # of the first few, at most. `Forward.logits` gives those of the others.


def text_model(model: Any) -> Any:
    """Return the stack of layers inside a multimodal wrapper."""
    table = model.get_input_embeddings()
    return next(module for module in model.modules() if table in module.children())


def _place_images(layout: Layout, slots: Slots, _: Any, given: Any, named: dict[str, Any]) -> None:
    """Change the arguments of a text model to those that its wrapper gives it for images."""
    x = named["inputs_embeds"]
    positions = layout.rope_positions(slots).T.reshape(-1, *x.shape[:2]).to(x.device)
    images = layout.images
    has_parts = images and np.ptp(images.host.table[:, POSITION], axis=1).any()
    named["position_ids"] = positions if has_parts else positions[0]
    if images and len(images.rows):
        embeddings, *added = images.embeddings.to(x).split(x.shape[2], 1)
        mask = (images.table[:, EMBEDDING] >= 0).view(x.shape[:2]).to(x.device)
        named["inputs_embeds"] = x.masked_scatter(mask[..., None], embeddings)
        named.update(zip(images.host.additions, (mask, added), strict=False))


class Forward:
    def __init__(self, model: Any, device: torch.device) -> None:
        self._model = model
        self._device = device
        self._parameters = inspect.signature(model.forward).parameters
        self.cache_name = next((name for name in _CACHE_NAMES if name in self._parameters), None)
        configs = {id(m.config): m.config for m in model.modules() if hasattr(m, "config")}
        self._configs = [c for c in configs.values() if hasattr(c, "_attn_implementation")]
        # Dynamic RoPE keeps the longest length of any request, so it is reset before each call.
        self._rope_state = [
            (module, name, getattr(module, name))
            for module in model.modules()
            if "dynamic" in str(getattr(module, "rope_type", ""))
            for name in (*vars(module), *module._buffers)
            if name.endswith(("max_seq_len_cached", "inv_freq"))
        ]
        recurrences.hook_into(model)
        norms.hook_into(model)

    def use_experts(self, implementation: str) -> None:
        for config in self._configs:
            config._experts_implementation_internal = implementation

    def plain(self, tokens: list[int]) -> Tensor:
        """Return every position's logits, as transformers gives them without a cache."""
        ids = torch.tensor([tokens], device=self._device)
        logits: Tensor = self._run(input_ids=ids, use_cache=False).logits[0]
        return logits.float().to(self._device)

    def batched(self, cache: Batching, layers: Layers, slots: Slots, most_logits: int) -> Outputs:
        rows = layers.layout.outputs
        arguments: dict[str, Any] = cache.arguments() | {"use_cache": True}
        with self._attending(cache.implementation), contextlib.ExitStack() as stack:
            stack.callback(RUNNING.reset, RUNNING.set(layers))
            if any(slot.params.spans for slot in slots.values()):
                place = functools.partial(_place_images, layers.layout, slots)
                hook = text_model(self._model).register_forward_pre_hook(place, with_kwargs=True)
                stack.enter_context(hook)
            arguments[self.cache_name or "cache"] = cache
            outputs, _ = self._call(slice(None) if rows is None else rows, most_logits, arguments)
        cache.check()
        layers.end()
        return outputs

    def alone(self, slots: Slots, chunk: Chunk, most_logits: int) -> Outputs:
        """Run what the sequence's private cache lacks: all of it, if it has none that fits."""
        slot = slots[chunk.slot]
        if slot.params.spans:
            raise UnsupportedError(
                "a text with images cannot outgrow this model's original context"
            )
        cache, start = slot.private_cache
        slot.private_cache = (None, 0)  # until this succeeds: a failure leaves it half updated
        if cache is None or start != chunk.start:
            cache = None
            start = 0
        end = chunk.start + len(chunk.tokens)
        tokens = slots.history[chunk.slot, start:end].long()[None]
        arguments = {"input_ids": tokens, "use_cache": self.cache_name is not None}
        if self.cache_name and cache is not None:
            arguments[self.cache_name] = cache
        if "cache_position" in self._parameters:
            # Older state-space models take it as a place in their convolution's window.
            first = start and start + getattr(self._model.config, "conv_kernel", 0)
            arguments["cache_position"] = torch.arange(end - start, device=tokens.device) + first
        rows = slice(end - start - len(chunk.queries), None)
        outputs, result = self._call(rows, most_logits, arguments)
        if self.cache_name:
            slot.private_cache = getattr(result, self.cache_name, None), end
        return outputs

    def logits(self, outputs: Outputs, first: int) -> Tensor:
        """Return a tile of logits. A long text's never exist all at once."""
        if first < len(outputs.logits):
            return outputs.logits[first : first + LOGIT_ROWS]
        # A model may scale or cap what its head gives. So it runs on one token, for which the head
        # is handed these rows.
        hidden = outputs.hidden[None, first : first + LOGIT_ROWS]
        token = torch.zeros(1, 1, dtype=torch.long, device=self._device)
        head = self._model.get_output_embeddings()
        with head.register_forward_pre_hook(lambda _, given: (hidden.to(given[0].device),)):
            logits: Tensor = self._run(input_ids=token, use_cache=False).logits[0]
        return logits.to(self._device)

    def _call(
        self, rows: Tensor | slice, most_logits: int, arguments: dict[str, Any]
    ) -> tuple[Outputs, Any]:
        hidden: list[Tensor] = []

        def select(_: Any, given: tuple[Tensor, ...]) -> tuple[Tensor]:
            states = given[0].flatten(0, -2)
            states = states[rows if isinstance(rows, slice) else rows.to(states.device)]
            hidden.append(states.to(self._device))
            return (states[None, :most_logits],)

        with contextlib.ExitStack() as stack:
            if (head := self._model.get_output_embeddings()) is not None:
                stack.enter_context(head.register_forward_pre_hook(select))
            result = self._run(**arguments)
        logits = result.logits.flatten(0, -2).to(self._device)
        if hidden:
            return Outputs(hidden[0], logits), result
        return Outputs(logits[rows][:, :0], logits[rows]), result

    def _run(self, **arguments: Any) -> Any:
        for module, name, value in self._rope_state:
            setattr(module, name, value)
        return self._model(**arguments, return_dict=True)

    @contextlib.contextmanager
    def _attending(self, implementation: str | None) -> Iterator[None]:
        usual = [config._attn_implementation for config in self._configs]
        try:
            for config, name in zip(self._configs, usual, strict=True):
                config._attn_implementation_internal = implementation or name
            yield
        finally:
            for config, name in zip(self._configs, usual, strict=True):
                config._attn_implementation_internal = name
