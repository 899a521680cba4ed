"""The names of a text model's tensors, whatever it was saved inside."""

import re

# Left by torch.compile, DistributedDataParallel, FSDP and activation checkpointing.
LEFTOVERS = (
    r"^((module|_orig_mod)\.)+|(?<=\.)_(orig_mod|fsdp_wrapped_module|checkpoint_wrapped_module)\."
)
# Those of a language-model head, and of multimodal wrappers before and after transformers 4.52.
_PREFIXES = re.compile(r"^((model|transformer|language_model|text_model)\.)+")
_OTHER_MEDIA = re.compile(
    r"(vision_(tower|model|encoder)|visual|audio_tower|multi_modal_projector|connector)\.|image_newline"
)


def short_name(name: str) -> str:
    return _PREFIXES.sub("", re.sub(LEFTOVERS, "", name))


def is_of_text(name: str) -> bool:
    """False of a wrapper's tensors for images and sound."""
    return not _OTHER_MEDIA.match(short_name(name))
