"""Loading a checkpoint through transformers."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import accelerate
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.pytorch_utils import Conv1D

from causeway.base.errors import REMOTE_CODE_HINT, LoadError, UnsupportedError, brief, first_line
from causeway.base.options import Options
from causeway.checkpoint import four_bit
from causeway.checkpoint.checkpoint import Checkpoint
from causeway.checkpoint.folder import Folder
from causeway.checkpoint.formats import read_tensors
from causeway.checkpoint.formats.quantized import is_of_bitsandbytes, read_weights
from causeway.checkpoint.formats.shards import ShardTensor, unchanged
from causeway.checkpoint.names import LEFTOVERS, is_of_text, refuse_unused, short_name
from causeway.checkpoint.tensors import STORAGE, Tensor
from causeway.runners.plan import Plan
from causeway.runners.torch.devices import choose_dtype
from causeway.runners.torch.stored import read_whole
from causeway.runners.transformers.cpu import CpuKernels
from causeway.runners.transformers.deferred import Deferred
from causeway.runners.transformers.kernels import Kernels
from causeway.runners.transformers.sizing import has_cpu_kernels, is_exact

_IS_V4 = transformers.__version__.startswith("4.")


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
    """A multimodal wrapper is loaded whole, as that is what its adapters were trained on."""
    is_wrapper = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    has_own = "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    return AutoModelForImageTextToText if is_wrapper and not has_own else AutoModelForCausalLM


def _arguments(
    checkpoint: Checkpoint, config: Any, options: Options, dtype: torch.dtype
) -> dict[str, Any]:
    arguments = {
        "torch_dtype" if _IS_V4 else "dtype": dtype,
        "trust_remote_code": options.trust_remote_code and checkpoint.has_own_code,
    }
    if getattr(config.get_text_config(), "attn_logit_softcapping", None):
        arguments["attn_implementation"] = "eager"  # the default one leaves the cap out
    return arguments


def without_weights(checkpoint: Checkpoint, config: Any, options: Options) -> Any:
    with explained(checkpoint.folder.name), accelerate.init_empty_weights():
        arguments = _arguments(checkpoint, config, options, torch.float32)
        model = _model_class(config).from_config(config, **arguments)
        model.tie_weights()
    return model


@dataclass(frozen=True)
class Loaded:
    model: Any
    kernels: Kernels
    is_ours: bool  # we read its weights and pack them. Otherwise transformers has placed them.
    has_head: bool
    missing: list[str]  # tensors for other media than text, which hold noise


def _files(folder: Folder) -> Mapping[str, ShardTensor]:
    """Reading their headers here explains a damaged file better than transformers does."""
    try:
        return read_tensors(folder)
    except UnsupportedError:
        raise LoadError(
            f"{folder.name} has no model.safetensors or pytorch_model.bin: put its weights in"
        ) from None


def _our_weights(plan: Plan) -> Mapping[str, Tensor] | None:
    """Return the weights as we read them, or None if transformers and its libraries must."""
    checkpoint, options = plan.checkpoint, plan.options
    if plan.needs.by_library:
        return None
    weights = read_weights(checkpoint.base, checkpoint.config, options.dtype == "float32")
    is_raw = (t.dtype in ("I8", "U8", "F8_E4M3") and len(t.shape) > 1 for t in weights.values())
    return None if checkpoint.config.get("quantization_config") and any(is_raw) else weights


def _state_dict(weights: Mapping[str, Tensor], empty: Any) -> dict[str, torch.Tensor]:
    """Leave out of the names what training left in them. Matrices stay in their files."""
    flipped = {short_name(n) for n, module in empty.named_modules() if isinstance(module, Conv1D)}
    state = {}
    for name, tensor in weights.items():
        if is_of_bitsandbytes(tensor) and short_name(name).removesuffix(".weight") in flipped:
            tensor = tensor.transposed()
        is_matrix = len(tensor.shape) > 1 and tensor.dtype in (*STORAGE, *four_bit.TABLES)
        # Not `key_mapping`: transformers 4 looks for its own prefix before it applies that.
        state[re.sub(LEFTOVERS, "", name)] = Deferred(tensor) if is_matrix else read_whole(tensor)
    return state


def _bitsandbytes(checkpoint: Checkpoint, options: Options, dtype: torch.dtype) -> dict[str, Any]:
    """Only a model that is spread over several GPUs is quantised by bitsandbytes."""
    is_asked = options.quantize or checkpoint.edits.bitsandbytes
    if not is_asked or checkpoint.config.get("quantization_config"):
        return {}
    settings = checkpoint.edits.bitsandbytes or {
        "load_in_8bit" if options.quantize == "int8" else "load_in_4bit": True,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_compute_dtype": dtype,
    }
    return {"quantization_config": transformers.BitsAndBytesConfig.from_dict(settings)}


def _kernels(plan: Plan, threads: int, is_ours: bool) -> Kernels:
    checkpoint, options = plan.checkpoint, plan.options
    if is_ours and has_cpu_kernels(plan.device):
        return CpuKernels(options, threads, is_exact(checkpoint, options))
    dtype = choose_dtype(options.dtype, plan.device, checkpoint.config.get("torch_dtype"))
    device = torch.empty(0, device=plan.device).device
    is_rounded = bool(options.quantize or checkpoint.four_bit)
    exact = dtype == torch.float32 and is_ours and not is_rounded
    return Kernels(device, dtype, exact, options.quantize, packs_matrices=is_rounded)


def load_model(plan: Plan, threads: int) -> Loaded:
    checkpoint, options = plan.checkpoint, plan.options
    name = checkpoint.folder.name
    config = load_config(checkpoint, options)
    shards = {tensor.shard for tensor in _files(checkpoint.base).values()}
    weights = _our_weights(plan)
    if checkpoint.is_classifier:  # so that no language-model head is made up
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = True
    kernels = _kernels(plan, threads, weights is not None)
    arguments = _arguments(checkpoint, config, options, kernels.dtype)
    if weights is None:
        kind, path = _model_class(config), checkpoint.base.path
        arguments["device_map"] = "auto" if plan.device == "cuda" else {"": plan.device}
        arguments |= _bitsandbytes(checkpoint, options, kernels.dtype)
    else:  # only the model's own class takes a state dict
        vars(config).pop("quantization_config", None)
        empty = without_weights(checkpoint, config, options)
        kind, path, config = type(empty), None, empty.config
        arguments["state_dict"] = _state_dict(weights, empty)
    with unchanged(shards), explained(name):
        model, report = kind.from_pretrained(
            path, config=config, weights_only=True, output_loading_info=True, **arguments
        )
    missing = sorted(filter(is_of_text, report["missing_keys"]))  # they are filled with noise
    only_embeds = missing == ["lm_head.weight"] and checkpoint.needs_no_head
    if missing and not only_embeds:
        raise LoadError(
            f"{name} has no tensor {missing[0]} ({len(missing)} are missing): check that "
            "config.json belongs to these weights, and that they are of a causal language model"
        )
    # Some versions of transformers also list the parts of a quantised weight, which they did read.
    known = {key.removesuffix(".weight") for key in model.state_dict()}
    is_quantized = getattr(model, "is_quantized", False)
    unexpected = checkpoint.without_own_head(report["unexpected_keys"])
    refuse_unused(
        name, (k for k in unexpected if not (is_quantized and k.partition(".weight")[0] in known))
    )
    if weights is None and not (table := model.get_input_embeddings().weight).is_meta:
        kernels.device = table.device
    has_head = not (only_embeds or checkpoint.is_classifier)
    others = sorted({*report["missing_keys"]} - {*missing})
    return Loaded(model.eval(), kernels, weights is not None, has_head, others)
