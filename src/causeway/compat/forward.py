"""A forward pass, as a request that scores its prompts: tensors in and out."""

from typing import Any

import torch
from transformers.modeling_outputs import CausalLMOutputWithPast

from causeway.base.errors import RequestError, must_be
from causeway.compat.backing import Backing
from causeway.service.parameters import Parameters
from causeway.service.request import Request

_IGNORED_LABEL = -100
_INSTEAD = {
    "inputs_embeds": "give input_ids",
    "past_key_values": "give the whole text, whose prefix the engine has cached",
    "position_ids": "leave it out: positions count the tokens that the mask keeps",
    "adapter_names": "call set_adapter, and then generate for that adapter's rows",
    "prefix_allowed_tokens_fn": "use a logits_processor",
    "assistant_model": "leave it out: the engine speculates by itself",
}
REFUSED = (*_INSTEAD, "output_attentions", "negative_prompt_ids", "token_type_ids")


def unpadded(
    ids: Any, mask: Any, others: dict[str, Any]
) -> tuple[tuple[tuple[int, ...], ...], torch.Tensor]:
    """Each row's own tokens, and the mask of them. Any of `others` that is set is refused."""
    for name, value in others.items():
        if (
            value is not None
            and value is not False
            and not (name == "token_type_ids" and not value.any())
        ):
            instead = _INSTEAD.get(name, "use transformers for this call")
            raise RequestError(f"the engine cannot take {name}: {instead}", name)
    if not isinstance(ids, torch.Tensor) or ids.dim() != 2 or not ids.numel():
        raise must_be("input_ids", "a tensor of shape [batch, length]", ids)
    mask = (torch.ones_like(ids) if mask is None else mask).bool().cpu()
    if mask.shape != ids.shape:
        raise must_be("attention_mask", f"of shape {list(ids.shape)}", list(mask.shape))
    return tuple(tuple(row[kept].tolist()) for row, kept in zip(ids.cpu(), mask, strict=True)), mask


class LastLayer(tuple[Any, ...]):
    """`hidden_states`: a place for each layer, of which only the last can be read."""

    def __getitem__(self, index: Any) -> Any:
        if index not in (-1, len(self) - 1):
            raise RequestError(
                "the engine keeps only the last layer's hidden states: "
                "read hidden_states[-1], or use transformers for the others"
            )
        return super().__getitem__(-1)

    def __iter__(self) -> Any:
        return (self[index] for index in range(len(self)))


def last_layer(backing: Backing, states: torch.Tensor) -> LastLayer:
    layers = getattr(backing.config.get_text_config(), "num_hidden_layers", 0)
    return LastLayer([*[None] * layers, states])


def run(
    backing: Backing, ids: Any, mask: Any, labels: torch.Tensor | None, others: dict[str, Any]
) -> Any:
    hidden = others.pop("output_hidden_states", None)
    hidden = getattr(backing.config, "output_hidden_states", False) if hidden is None else hidden
    kept = others.pop("logits_to_keep", 0)
    rows, mask = unpadded(ids, mask, others)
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
        "logits": logits[:, -kept:] if isinstance(kept, int) else logits[:, kept]
    }
    if labels is not None:
        predicted = logits[:, :-1].flatten(0, 1)
        wanted = labels[:, 1:].flatten().to(logits.device)
        fields["loss"] = torch.nn.functional.cross_entropy(
            predicted, wanted, ignore_index=_IGNORED_LABEL
        )
    if hidden:
        fields["hidden_states"] = last_layer(backing, padded("hidden"))
    return CausalLMOutputWithPast(**fields)
