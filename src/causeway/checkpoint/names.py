"""The names of a text model's tensors, whatever it was saved inside."""

import re
from collections.abc import Iterable

from causeway.base.errors import LoadError

# Left by torch.compile, DistributedDataParallel, FSDP and activation checkpointing.
LEFTOVERS = (
    r"^((module|_orig_mod)\.)+|(?<=\.)_(orig_mod|fsdp_wrapped_module|checkpoint_wrapped_module)\."
    r"|(?<=language_model\.)(language_model\.)+"  # and by some releases of transformers
)
# Those of a language-model head, and of multimodal wrappers before and after transformers 4.52.
_PREFIXES = re.compile(r"^((model|transformer|language_model|text_model|pretrained_model)\.)+")
_OTHER_MEDIA = re.compile(
    r"(vision_(tower|model|encoder)|visual|audio_tower|multi_modal_projector|connector"
    r"|embed_(vision|audio))\.|image_newline"
)
# Buffers that a model derives from its config, the layers that predict further tokens for
# speculative decoding, and the value head of reinforcement learning.
_WITHOUT_EFFECT = re.compile(
    r"(inv_freq|(cos|sin)_cached|position_ids|\.(attn|attention)\.(masked_)?bias)$"
    r"|^(mtp|mtp_layers|v_head|value_head)\."
)
SCORE = "score."  # the head of a causal model's `...ForSequenceClassification`
_TRAINED_HEADS = re.compile(r"(score|classifier|classification_head|qa_outputs)\.")


def short_name(name: str) -> str:
    return _PREFIXES.sub("", re.sub(LEFTOVERS, "", name))


def is_of_text(name: str) -> bool:
    """Return False for a multimodal wrapper's image and audio tensors."""
    return not _OTHER_MEDIA.match(short_name(name))


def refuse_unused(owner: str, names: Iterable[str]) -> None:
    """Raise if any of these tensors, which the model does not read, could change a reply."""
    short = {short_name(name) for name in names if is_of_text(name)}
    unused = sorted(name for name in short if not _WITHOUT_EFFECT.search(name))
    if head := next(filter(_TRAINED_HEADS.match, unused), None):
        raise LoadError(
            f"{owner} has a trained head ({head}), but Causeway runs only that of a causal "
            "model's ...ForSequenceClassification: put that class in the architectures of "
            "config.json, or serve it with transformers"
        )
    if unused:
        raise LoadError(
            f"{owner} has tensors that its model would leave unused, such as {unused[0]} "
            f"({len(unused)} in all): check that its config belongs to these weights"
        )
