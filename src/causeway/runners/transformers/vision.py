"""A checkpoint's own vision tower, from transformers.

Its multimodal wrapper runs up to the call of its text model. What that call is given says where the
images lie, how they are positioned and what they attend to, whatever the architecture.
"""

import contextlib
import hashlib
import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from causeway.base.errors import LoadError, UnsupportedError
from causeway.checkpoint.config import FULL, SLIDING
from causeway.runners.spans import Span
from causeway.runners.transformers import openmp
from causeway.runners.transformers.apart import Apart
from causeway.runners.transformers.forward import text_model

_READ = ("inputs_embeds", "position_ids", "attention_mask", "cache_position")


@dataclass(frozen=True)
class Features:
    """All that one prompt's images become."""

    spans: list[Span]
    placeholders: frozenset[int]  # the tokens that they take the place of
    stand_ins: list[int]  # the token that the text model looks up for each of those

    @property
    def size(self) -> int:
        return sum(span.embeddings.nbytes for span in self.spans)


class _Reached(BaseException):
    """Stops the wrapper, and carries the arguments of its text model."""


class Tower:
    """For one thread at a time."""

    def __init__(self, apart: Apart) -> None:
        if missing := apart.loaded.missing:
            raise LoadError(f"its checkpoint has no tensor {missing[0]}")
        self._apart = apart
        self._model = apart.loaded.model
        text = text_model(self._model)
        self._accepted = inspect.signature(text.forward).parameters
        self._looked_up = torch.empty(0)
        self._check: Callable[[], None] = lambda: None
        for name, child in list(text.named_children()):
            if isinstance(child, nn.ModuleList):
                setattr(text, name, nn.ModuleList())
        for table in (one for one in text.modules() if isinstance(one, nn.Embedding)):
            self._blank(table)
        self._model.set_output_embeddings(None)
        apart.pack()
        text.register_forward_pre_hook(_stop, with_kwargs=True)
        for module in self._model.modules():
            module.register_forward_pre_hook(lambda *_: self._check())

    def _blank(self, table: Any) -> None:
        """Make text embed as NaN, so that whatever is finite came from an image."""
        kernels = self._apart.loaded.kernels
        blank = torch.full((), math.nan, dtype=kernels.dtype, device=kernels.device)
        shape = table.weight.shape
        del table.weight
        table.weight = blank.expand(shape)

        def look_up(ids: Tensor) -> Tensor:
            self._looked_up = ids
            return blank.repeat(*ids.shape, shape[1])

        table.forward = look_up

    def encode(self, inputs: Mapping[str, Any], check: Callable[[], None]) -> list[Features]:
        """Take a processor's output. `check` is called before each module, and may raise."""
        kernels = self._apart.loaded.kernels
        self._check = check
        moved = {
            name: x.to(kernels.device, kernels.dtype if x.is_floating_point() else None)
            if isinstance(x, Tensor)
            else x
            for name, x in inputs.items()
        }
        with torch.inference_mode():
            try:
                with kernels.for_towers():
                    self._model(**moved, use_cache=False)
            except _Reached as reached:
                given = reached.args[0]
            finally:
                openmp.dismiss_workers()
            with contextlib.suppress(KeyError, UnboundLocalError):
                return self._read(given, moved["input_ids"], moved.get("attention_mask"))
        raise UnsupportedError("it does not give its text model embeddings")

    def _read(self, given: dict[str, Any], ids: Tensor, mask: Tensor | None) -> list[Features]:
        x = given["inputs_embeds"]
        is_image = x.isfinite().all(2)
        if not is_image.any():
            raise UnsupportedError("its images are not finite, or do not take the place of tokens")
        names, added = self._additions(given, is_image)
        embeddings = torch.cat([x[is_image], *added], 1).float().cpu().numpy()
        found = []
        for row, own in enumerate(np.split(embeddings, is_image.sum(1).cumsum(0).tolist()[:-1])):
            kept = torch.ones_like(is_image[row]) if mask is None else mask[row].bool()
            spans = list(_spans(given, row, kept, is_image[row], own, names))
            tokens, stand_ins = (one[row, is_image[row]].tolist() for one in (ids, self._looked_up))
            found.append(Features(spans, frozenset(tokens), stand_ins))
        return found

    def _additions(
        self, given: dict[str, Any], is_image: Tensor
    ) -> tuple[tuple[str, ...], list[Tensor]]:
        """Find the features that some models add to their first layers, as Qwen3-VL does."""
        masks, lists = [], []
        for name in given.keys() & self._accepted.keys() - set(_READ):
            value = given[name]
            if isinstance(value, list | tuple) and len(value) > 0:
                lists.append(name)
            elif isinstance(value, Tensor) and value.dtype == torch.bool and value.equal(is_image):
                masks.append(name)
            elif isinstance(value, Tensor) and not value.isnan().all():
                raise UnsupportedError(f"its text model takes {name}")
        if len(lists) != len(masks) or len(lists) > 1:
            raise UnsupportedError(f"its text model takes {min(lists + masks)}")
        return (*masks, *lists), list(given[lists[0]]) if lists else []


def _stop(_: Any, given: Any, named: dict[str, Any]) -> None:
    raise _Reached(named)


def _spans(
    given: dict[str, Any],
    row: int,
    kept: Tensor,
    is_image: Tensor,
    embeddings: Any,
    additions: tuple[str, ...],
) -> Iterator[Span]:
    """Yield the spans of one row of the batch. `kept` marks its tokens that are not padding."""
    columns = kept.nonzero()[:, 0].tolist()
    positions = np.tile(np.arange(len(columns))[:, None], 3)
    if (parts := given.get("position_ids")) is not None and parts.ndim == 3:
        positions = parts[-3:, row, kept].T.cpu().numpy()
    edges = np.flatnonzero(np.diff(is_image[kept].cpu().numpy(), prepend=False, append=False))
    masks = given.get("attention_mask")
    masks = [masks.get(kind) if isinstance(masks, dict) else masks for kind in (FULL, SLIDING)]
    for start, end in edges.reshape(-1, 2).tolist():
        first = positions[start - 1, 0] + 1 if start else 0
        following = positions[end, 0] if end < len(columns) else positions[start:end].max() + 1
        query, last = columns[start], columns[end - 1]
        if end < len(columns) and any(_sees(mask, row, query, columns[end]) for mask in masks):
            raise UnsupportedError("its images attend to the text after them")
        full, sliding = (last > query and _sees(mask, row, query, last) for mask in masks)
        own, embeddings = np.split(embeddings, [end - start])
        relative = (positions[start:end] - first).astype(np.int32)
        digest = hashlib.sha256(own.tobytes() + relative.tobytes()).digest()
        shift = int(following - first) - len(own)
        yield Span(start, own, digest, relative, shift, (full, sliding), additions)


def _sees(mask: Any, row: int, query: int, key: int) -> bool:
    if not isinstance(mask, Tensor) or mask.ndim != 4:
        return False
    entry = mask[row, 0, query, key]
    return bool(entry if mask.dtype == torch.bool else entry == 0)
