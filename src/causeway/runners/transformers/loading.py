"""Loading a checkpoint through transformers."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

import accelerate
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from causeway.base.errors import REMOTE_CODE_HINT, LoadError, UnsupportedError, brief, first_line
from causeway.base.options import Options
from causeway.checkpoint.checkpoint import Checkpoint
from causeway.checkpoint.config import context_length
from causeway.checkpoint.folder import Folder
from causeway.checkpoint.formats import read_tensors
from causeway.checkpoint.formats.shards import ShardTensor, unchanged
from causeway.checkpoint.names import LEFTOVERS, refuse_unused
from causeway.checkpoint.tensors import RAW
from causeway.runners.base import BLOCK
from causeway.runners.plan import Needs
from causeway.runners.torch.devices import choose_dtype
from causeway.runners.torch.stored import from_stored

_IS_V4 = transformers.__version__.startswith("4.")
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
_UNSTATED_CONTEXT = 8192  # of a model that has no limit, such as Mamba or BLOOM
_UNSTATED_KEY_WIDTHS = 32 * 1024


@contextlib.contextmanager
def explained(name: str) -> Iterator[None]:
    """Turn whatever transformers or PEFT raise into one line."""
    try:
        yield
    except LoadError:
        raise
    except Exception as error:
        fix = (
            "use a larger device"
            if isinstance(error, torch.OutOfMemoryError)
            else "check its files"
        )
        raise LoadError(f"cannot load {name} ({first_line(error)}): {fix}") from error


def load_config(checkpoint: Checkpoint, options: Options) -> Any:
    name = checkpoint.folder.name
    kind = checkpoint.config.get("model_type")
    trusted = options.trust_remote_code and checkpoint.has_own_code
    if trusted:
        checkpoint.base.fetch("*.py")
    elif kind not in transformers.CONFIG_MAPPING:
        if checkpoint.has_own_code:
            raise LoadError(f"{name} needs code of its own to run: {REMOTE_CODE_HINT}")
        raise LoadError(
            f"the architecture of {name}, {brief(kind)}, is unknown to transformers "
            f"{transformers.__version__}: check model_type in config.json, or upgrade transformers"
        )
    with explained(name):
        config = AutoConfig.from_pretrained(checkpoint.base.path, trust_remote_code=trusted)
        if _IS_V4:  # it would silently pass over transformers 5's spelling
            if "rope_parameters" in checkpoint.config:
                raise LoadError(f"the RoPE settings of {name} need transformers 5: upgrade it")
            config = type(config).from_dict(dict(checkpoint.config))
            config.name_or_path = checkpoint.base.path
        elif edits := checkpoint.edits.config:
            config = type(config).from_dict(checkpoint.base.read_json("config.json") | edits)
            config.name_or_path = checkpoint.base.path
    return config


def _model_class(config: Any) -> Any:
    """Some multimodal wrappers, such as Mistral 3's, are not listed as causal language models."""
    is_listed = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    is_wrapper = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return AutoModelForImageTextToText if is_wrapper and not is_listed else AutoModelForCausalLM


def _built_from(config: Any) -> Any:
    """The text part, for a wrapper such as Llama 4's whose causal model is only that part.

    Transformers 4 picks it out in `from_pretrained`, but not in `from_config`.
    """
    text = config.get_text_config()
    causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    return text if _IS_V4 and getattr(causal, "config_class", None) is type(text) else config


def _arguments(
    checkpoint: Checkpoint, config: Any, options: Options, device: str
) -> dict[str, Any]:
    dtype = choose_dtype(options.dtype, device, checkpoint.config.get("torch_dtype"))
    arguments = {
        "torch_dtype" if _IS_V4 else "dtype": dtype,
        "trust_remote_code": options.trust_remote_code and checkpoint.has_own_code,
    }
    if getattr(config.get_text_config(), "attn_logit_softcapping", None):
        arguments["attn_implementation"] = "eager"  # the default one leaves the cap out
    return arguments


def _without_weights(checkpoint: Checkpoint, config: Any, options: Options, device: str) -> Any:
    with explained(checkpoint.folder.name), accelerate.init_empty_weights():
        arguments = _arguments(checkpoint, config, options, device)
        model = _model_class(config).from_config(_built_from(config), **arguments)
        model.tie_weights()
    return model


def _key_widths(config: Any) -> int:
    """Estimate the width of a token's keys over all layers. Loading measures it where it can."""

    def width(layer: Any) -> int:
        heads = layer.num_attention_heads
        size = getattr(layer, "head_dim", None) or layer.hidden_size // heads
        return int((getattr(layer, "num_key_value_heads", None) or heads) * size)

    try:
        layers = getattr(config, "per_layer_config", None) or [config] * config.num_hidden_layers
        return max(1, sum(map(width, layers)))
    except Exception:  # architectures spell their sizes in many ways, and this is only a guess
        return _UNSTATED_KEY_WIDTHS


def estimate_needs(checkpoint: Checkpoint, options: Options, device: str) -> Needs:
    """The memory that a model needs, from a copy of it that has no weights."""
    config = load_config(checkpoint, options)
    model = _without_weights(checkpoint, config, options, device)
    text = config.get_text_config()
    size = model.dtype.itemsize
    quantization = checkpoint.config.get("quantization_config")
    weight_size = (quantization.get("bits") or 4) / 8 if quantization else size
    weight_size = {"int8": 1, "int4": 0.5, None: weight_size}[options.quantize]
    stated = next((getattr(text, key) for key in _CONTEXT_KEYS if getattr(text, key, 0)), 0)
    return Needs(
        int(model.num_parameters() * weight_size),
        2 * _key_widths(text) * BLOCK * size,
        context_length(checkpoint.config, stated)
        if stated > 0
        else options.max_context or _UNSTATED_CONTEXT,
    )


def _tensors(folder: Folder) -> Mapping[str, ShardTensor]:
    """Reading their headers here explains a damaged file better than transformers does."""
    try:
        return read_tensors(folder)
    except UnsupportedError:
        raise LoadError(
            f"{folder.name} has no model.safetensors or pytorch_model.bin: put its weights in"
        ) from None


def _renamed(tensors: Mapping[str, ShardTensor]) -> dict[str, torch.Tensor] | None:
    """A state dict without training's leftovers in its names, if there are any."""
    if not any(re.search(LEFTOVERS, name) for name in tensors):
        return None
    # Not `key_mapping`: transformers 4 looks for its own prefix before it applies that.
    return {
        re.sub(LEFTOVERS, "", name): from_stored(tensor.read(), tensor.dtype).reshape(tensor.shape)
        for name, tensor in tensors.items()
        if tensor.dtype in RAW
    }


def _bitsandbytes(checkpoint: Checkpoint, options: Options, device: str) -> dict[str, Any]:
    is_asked = options.quantize or checkpoint.edits.bitsandbytes
    if not is_asked or checkpoint.config.get("quantization_config"):
        return {}
    dtype = choose_dtype(options.dtype, device, checkpoint.config.get("torch_dtype"))
    settings = checkpoint.edits.bitsandbytes or {
        f"load_in_{str(options.quantize)[-1]}bit": True,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_compute_dtype": dtype,
    }
    return {"quantization_config": transformers.BitsAndBytesConfig.from_dict(settings)}


def load_model(checkpoint: Checkpoint, options: Options, device: str) -> Any:
    name = checkpoint.folder.name
    config = load_config(checkpoint, options)
    tensors = _tensors(checkpoint.base)
    renamed = _renamed(tensors)
    kind = _model_class(config)
    if renamed:  # only the model's own class takes a state dict
        kind = type(_without_weights(checkpoint, config, options, device))
    with unchanged({tensor.shard for tensor in tensors.values()}), explained(name):
        loaded: Any = kind.from_pretrained(
            None if renamed else checkpoint.base.path,
            config=config,
            device_map="auto" if device == "cuda" else {"": device},
            weights_only=True,
            output_loading_info=True,
            **({"state_dict": renamed} if renamed else {}),
            **_bitsandbytes(checkpoint, options, device),
            **_arguments(checkpoint, config, options, device),
        )
    model, report = loaded
    if missing := sorted(report["missing_keys"]):  # transformers has filled them with noise
        raise LoadError(
            f"{name} has no tensor {missing[0]} ({len(missing)} are missing): check that "
            "config.json belongs to these weights, and that they are of a causal language model"
        )
    # Some versions of transformers also list the parts of a quantised weight, which they did read.
    known = {key.removesuffix(".weight") for key in model.state_dict()}
    is_quantized = getattr(model, "is_quantized", False)
    unexpected = report["unexpected_keys"]
    refuse_unused(
        name, (k for k in unexpected if not (is_quantized and k.partition(".weight")[0] in known))
    )
    return model.eval()
