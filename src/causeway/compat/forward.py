"""A forward pass, as a request that scores its prompts: tensors in and out."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import fields as fields_of
from typing import Any

import torch
from torch.utils._pytree import tree_map_only
from transformers.modeling_outputs import CausalLMOutputWithPast, SequenceClassifierOutputWithPast

from causeway.base.errors import RequestError, must_be
from causeway.compat.backing import Backing
from causeway.compat.fallback import Fallback, LazyCache, NeedsTransformers
from causeway.service.images import Picture
from causeway.service.parameters import Parameters
from causeway.service.request import Request
from causeway.tasks.heads import run_head
from causeway.text.messages import Image
from causeway.text.prompts import TokensWithImages

_IGNORED_LABEL = -100
_CACHE = (
    "cache" if "cache" in {f.name for f in fields_of(CausalLMOutputWithPast)} else "past_key_values"
)
_NOT_OF_IMAGES = ("inputs_embeds", "position_ids", "negative_prompt_ids", "cache_position")


def unpadded(
    backing: Backing, ids: Any, mask: Any, others: dict[str, Any]
) -> tuple[list[tuple[int, ...]], torch.Tensor]:
    """Return each row's own tokens, and the mask of them.

    `others` are the model's other inputs. The engine takes a processor's, and no more.
    """
    others = {k: v for k, v in others.items() if v is not None and v is not False}
    has_images = "pixel_values" in others
    for name, value in others.items():
        is_of_images = has_images and isinstance(value, torch.Tensor | list)
        is_plain_text = name.endswith("token_type_ids") and not value.any()
        if not (is_plain_text or (is_of_images and name not in _NOT_OF_IMAGES)):
            raise NeedsTransformers(name)
    if not isinstance(ids, torch.Tensor) or ids.dim() != 2 or not ids.numel():
        raise must_be("input_ids", "a tensor of shape [batch, length]", ids)
    kept = (torch.ones_like(ids) if mask is None else mask).bool().cpu()
    if kept.dim() > 2:
        raise NeedsTransformers("a mask for each pair of tokens")
    if kept.shape != ids.shape:
        raise must_be("attention_mask", f"of shape {list(ids.shape)}", list(kept.shape))
    rows = [tuple(row[own].tolist()) for row, own in zip(ids.cpu(), kept, strict=True)]
    if not has_images:
        return rows, kept
    service, adapter = backing.current()
    inputs = others | {"input_ids": ids, "attention_mask": kept.long()}
    try:
        features = service.images.run_tower(inputs, service.versions.find(adapter))
    except RequestError:
        raise NeedsTransformers("this model's pixel_values") from None
    images = ([Image(None, "pixel_values", Picture((), "", features=one))] for one in features)
    return list(map(TokensWithImages.of, rows, images)), kept


class HiddenStates(Sequence[Any]):
    """The engine gives the last layer's. transformers computes the others if they are read."""

    def __init__(self, backing: Backing, last: torch.Tensor, every: Callable[[], Any]) -> None:
        self._count = getattr(backing.config.get_text_config(), "num_hidden_layers", 0) + 1
        self._last = last
        self._every = functools.cache(every)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        return self._last if index in (-1, len(self) - 1) else self._every()[index]

    @classmethod
    def __torch_function__(cls, func: Any, _: Any, given: Any = (), named: Any = None) -> Any:
        return func(*tree_map_only(cls, tuple, given), **(named or {}))


def classify(backing: Backing, ids: Any, mask: Any, others: dict[str, Any]) -> Any:
    rows, _ = unpadded(backing, ids, mask, others)
    service, adapter = backing.current()
    padding = backing.config.get_text_config().pad_token_id  # a handler may have set it
    for n, row in enumerate(rows):
        end = max((at for at, token in enumerate(row, 1) if token != padding), default=1)
        rows[n] = TokensWithImages.of(row[:end], getattr(row, "images", ()))
    found = service.complete(run_head(service, rows, Parameters(adapter_id=adapter)))
    logits: Any = torch.from_numpy(found.logits).to(ids.device)
    return SequenceClassifierOutputWithPast(logits=logits)


def run(
    backing: Backing,
    fallback: Fallback,
    ids: Any,
    mask: Any,
    labels: torch.Tensor | None,
    others: dict[str, Any],
) -> Any:
    others = dict(others)
    hidden = others.pop("output_hidden_states", None)
    hidden = getattr(backing.config, "output_hidden_states", False) if hidden is None else hidden
    kept = others.pop("logits_to_keep", 0)
    again = functools.partial(fallback.call, input_ids=ids, attention_mask=mask, **others)
    rows, mask = unpadded(backing, ids, mask, others)
    service, adapter = backing.current()
    scored = Parameters(max_new_tokens=0, decoder_input_details=True, adapter_id=adapter)
    request = Request(rows, scored, keep_logits=True, keep_hidden=bool(hidden))
    completions = [one.raise_error() for one in service.prepare(request).completions()]

    def padded(name: str) -> torch.Tensor:
        arrays = [getattr(one, name) for one in completions]
        found = torch.zeros(*mask.shape, arrays[0].shape[1])
        for row, array in enumerate(arrays):
            found[row, mask[row]] = torch.from_numpy(array)
        return found.to(ids.device)

    logits = padded("logits")
    fields: dict[str, Any] = {
        "logits": logits[:, -kept:] if isinstance(kept, int) else logits[:, kept],
        _CACHE: LazyCache(lambda: again(_CACHE, "__call__", use_cache=True)[_CACHE]),
    }
    if labels is not None:
        predicted = logits[:, :-1].flatten(0, 1)
        wanted = labels[:, 1:].flatten().to(logits.device)
        fields["loss"] = torch.nn.functional.cross_entropy(
            predicted, wanted, ignore_index=_IGNORED_LABEL
        )
    if hidden:
        fields["hidden_states"] = HiddenStates(
            backing,
            padded("hidden"),
            lambda: again("an inner layer", "__call__", output_hidden_states=True).hidden_states,
        )
    return CausalLMOutputWithPast(**fields)
