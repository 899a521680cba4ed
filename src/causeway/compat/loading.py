"""`from_pretrained`'s arguments, as engine options."""

import logging
import os
from typing import Any

from causeway.base.errors import LoadError, brief
from causeway.compat.model import Model, place
from causeway.service.service import Service

logger = logging.getLogger("causeway")

# These choose how transformers does its work, and not what comes of it.
_INERT = ("low_cpu_mem_usage", "attn_implementation", "use_cache", "use_safetensors")
_BALANCED = ("auto", "balanced", "sequential", "balanced_low_0")


def _quantize(arguments: dict[str, Any]) -> str | None:
    config = arguments.pop("quantization_config", None)
    settings = config.to_dict() if hasattr(config, "to_dict") else config or {}
    asked = [
        f"int{bits}"
        for bits in (8, 4)
        if arguments.pop(f"load_in_{bits}bit", None) or settings.get(f"load_in_{bits}bit")
    ]
    if len(asked) > 1 or (config and not asked and "load_in_8bit" not in settings):
        raise LoadError("quantization_config must ask for one of load_in_8bit and load_in_4bit")
    if asked:
        logger.warning(
            "quantising with Causeway's own %s format, in place of bitsandbytes'", asked[0]
        )
    return asked[0] if asked else None


def _device(device_map: Any) -> str:
    if isinstance(device_map, dict):
        if len(set(device_map.values())) != 1:
            raise LoadError(f"device_map must be 'auto' or one device, got {brief(device_map)}")
        device_map = next(iter(device_map.values()))
    return "auto" if device_map in _BALANCED else place(device_map)


def load(path: str | os.PathLike[str], arguments: dict[str, Any]) -> Model:
    options = {name: value for name, value in arguments.items() if name not in _INERT}
    dtype = options.pop("torch_dtype", None) or options.pop("dtype", None)
    if quantize := _quantize(options):
        options["quantize"] = quantize  # a dtype beside it is bitsandbytes' for the rest
    elif dtype:
        options["dtype"] = str(dtype).removeprefix("torch.")
    if (device_map := options.pop("device_map", None)) is not None:
        options["device"] = _device(device_map)
    if token := options.pop("use_auth_token", None) or options.pop("token", None):
        options["token"] = None if token is True else token  # True means the one that is stored
    if os.path.isdir(path):
        options.pop("revision", None)  # as transformers has it, a folder is of any revision
    return_dict = options.pop("return_dict", True)

    return Model(Service.load(path, options), return_dict is not False)
