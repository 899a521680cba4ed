"""What a checkpoint says about generating from it."""

from collections.abc import Mapping
from typing import Any

from causeway.base.errors import LoadError, RequestError
from causeway.checkpoint.checkpoint import Checkpoint
from causeway.service.parameters import (
    ALIASES,
    UNSUPPORTED_DECODING,
    Parameters,
    parse_parameters,
)

_DEFAULTED = (Parameters.model_fields.keys() | UNSUPPORTED_DECODING.keys()) - {
    "eos_token_id",
    "num_return_sequences",
    "seed",
}


class ModelDefaults:
    def __init__(
        self, checkpoint: Checkpoint, overrides: Mapping[str, Any], tokenizer_eos: int | None
    ) -> None:
        config = checkpoint.config
        generation = {**(checkpoint.generation_config() or config), **overrides}
        self.end_tokens = {tokenizer_eos} if tokenizer_eos is not None else set()
        for source in (config, config.get("text_config") or {}, generation):
            named = source.get("eos_token_id")
            listed = named if isinstance(named, list) else [named]
            self.end_tokens |= {token for token in listed if isinstance(token, int)}
        stated = {
            key: value
            for key, value in generation.items()
            if ALIASES.get(key, key) in _DEFAULTED or key in overrides.keys() - {"eos_token_id"}
        }
        try:
            self.parameters = parse_parameters({} if checkpoint.edits.sets_defaults else stated)
        except RequestError as error:
            raise LoadError(
                f"in the generation config of {checkpoint.folder.name}, {error}. Edit that file, "
                f"""or set override_generation_config to '{{"{error.field}": null}}'"""
            ) from None
