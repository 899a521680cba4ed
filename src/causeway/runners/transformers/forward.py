"""The two ways to run a transformers model: many sequences over the paged cache, or one alone."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch

from causeway.base.errors import UnsupportedError
from causeway.runners.base import Chunk
from causeway.runners.torch.layout import Layout
from causeway.runners.torch.slots import Slots
from causeway.runners.transformers.attention import PagedAttention

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


class Forward:
    """Both ways return logits [outputs, vocabulary], computed only for the rows that need them."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._parameters = inspect.signature(model.forward).parameters
        self.cache_name = next((name for name in _CACHE_NAMES if name in self._parameters), None)
        self.attention: PagedAttention | None = None
        self.hidden: torch.Tensor | None = None  # what the head read, for the last call's logits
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

    def use(self, attention: PagedAttention | None) -> None:
        self.attention = attention
        for module in self._model.modules():
            module.paged_attention = attention

    def paged(self, layout: Layout) -> torch.Tensor:
        assert self.attention is not None
        self.attention.begin(layout)
        with self._paging(self.attention.implementation):
            logits, _ = self._call(
                slice(None) if layout.outputs is None else layout.outputs,
                input_ids=layout.tokens[None],
                position_ids=layout.positions[None],
                use_cache=False,
            )
        if not self.attention.layers_run:
            raise UnsupportedError("it has attention of its own")
        return logits

    def unpaged(self, slots: Slots, chunk: Chunk) -> torch.Tensor:
        """Runs what the sequence's private cache lacks: all of it, if it has none that fits."""
        slot = slots[chunk.slot]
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
        logits, output = self._call(slice(end - start - len(chunk.queries), None), **arguments)
        if self.cache_name:
            slot.private_cache = getattr(output, self.cache_name, None), end
        return logits

    def _call(self, rows: torch.Tensor | slice, **arguments: Any) -> tuple[torch.Tensor, Any]:
        self.hidden = None

        def select(_: Any, inputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor]:
            states = inputs[0][:, rows if isinstance(rows, slice) else rows.to(inputs[0].device)]
            self.hidden = states[0].to(arguments["input_ids"].device)
            return (states,)

        for module, name, value in self._rope_state:
            setattr(module, name, value)
        with contextlib.ExitStack() as stack:
            if (head := self._model.get_output_embeddings()) is not None:
                stack.enter_context(head.register_forward_pre_hook(select))
            output = self._model(**arguments, return_dict=True)
        logits = output.logits[0].to(arguments["input_ids"].device)
        return logits[rows] if self.hidden is None else logits, output

    @contextlib.contextmanager
    def _paging(self, implementation: str) -> Iterator[None]:
        usual = [config._attn_implementation for config in self._configs]
        try:
            for config in self._configs:
                config._attn_implementation_internal = implementation
            yield
        finally:
            for config, name in zip(self._configs, usual, strict=True):
                config._attn_implementation_internal = name
