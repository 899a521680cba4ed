"""The memory that a transformers model needs, from a copy of it that has no weights."""

from typing import Any

import torch

from causeway.base.errors import UnsupportedError
from causeway.base.options import Options
from causeway.checkpoint.checkpoint import Checkpoint
from causeway.checkpoint.config import context_length
from causeway.checkpoint.formats.quantized import check_readable
from causeway.models.program import WeightSizes
from causeway.runners.base import BLOCK
from causeway.runners.cpu.kernels import load_kernels
from causeway.runners.cpu.loading import weight_sizes
from causeway.runners.plan import Needs
from causeway.runners.torch.devices import choose_dtype

_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
_UNSTATED_CONTEXT = 8192  # of a model that has no limit, such as Mamba or BLOOM
_UNSTATED_KEY_WIDTHS = 32 * 1024
_WIDENED_SHARE = 0.8  # of the free memory, that weights which were saved smaller may take


def has_cpu_kernels(device: str) -> bool:
    try:
        return device == "cpu" and bool(load_kernels())
    except UnsupportedError:
        return False


def is_exact(checkpoint: Checkpoint, options: Options) -> bool:
    """Whether the CPU's kernels round nothing. By default a float32 checkpoint gets that."""
    config = checkpoint.config
    is_rounded = options.quantize or checkpoint.four_bit or config.get("quantization_config")
    is_whole = not is_rounded and config.get("torch_dtype") in (None, "float32")
    return options.dtype == "float32" or (options.dtype == "auto" and is_whole)


def _key_widths(config: Any) -> int:
    """Estimate the width of a token's keys over all layers. Loading measures it."""

    def width(layer: Any) -> int:
        heads = layer.num_attention_heads
        size = getattr(layer, "head_dim", None) or layer.hidden_size // heads
        return int((getattr(layer, "num_key_value_heads", None) or heads) * size)

    try:
        layers = getattr(config, "per_layer_config", None) or [config] * config.num_hidden_layers
        return max(1, sum(map(width, layers)))
    except Exception:  # architectures spell their sizes in many ways, and this is only a guess
        return _UNSTATED_KEY_WIDTHS


def _weight_bytes(model: Any, sizes: WeightSizes) -> int:
    head = model.get_output_embeddings()
    tables = [m.weight for m in model.modules() if isinstance(m, torch.nn.Embedding) or m is head]

    def size(name: str, weight: torch.Tensor) -> float:
        if any(weight is table for table in tables):
            return sizes.tables
        return sizes.experts if "expert" in name else sizes.matrices

    return int(sum(size(name, one) * one.numel() for name, one in model.named_parameters()))


def _bits(settings: dict[str, Any]) -> int:
    """Return the bits of a weight that a quantisation library keeps as it was saved."""
    groups = (settings.get("config_groups") or {}).values()
    stated = ((group.get("weights") or {}).get("num_bits") for group in groups)
    is_byte = settings.get("load_in_8bit") or "fp8" in str(settings.get("quant_method"))
    return int(settings.get("bits") or next(filter(None, stated), 8 if is_byte else 4))


def estimate_needs(
    model: Any, checkpoint: Checkpoint, options: Options, device: str, free: int
) -> Needs:
    """Also decide who reads the weights: we, or transformers with a quantisation library."""
    size = choose_dtype(options.dtype, device, checkpoint.config.get("torch_dtype")).itemsize
    cached = size
    if has_cpu_kernels(device):
        sizes, cached = weight_sizes(checkpoint, options), 4 if is_exact(checkpoint, options) else 2
    else:
        sizes = WeightSizes.of(size, options.quantize, checkpoint.four_bit * (size < 4))
    weight_bytes = _weight_bytes(model, sizes)
    by_library = device == "cuda" and torch.cuda.device_count() > 1
    if settings := checkpoint.config.get("quantization_config"):
        try:
            check_readable(settings)
            by_library |= weight_bytes > _WIDENED_SHARE * free and _bits(settings) == 8
        except UnsupportedError:
            by_library = True
        if by_library:
            saved = _bits(settings) / 8
            weight_bytes = _weight_bytes(model, WeightSizes(size, saved, saved))
    text = model.config.get_text_config()
    stated = next((getattr(text, key) for key in _CONTEXT_KEYS if getattr(text, key, 0)), 0)
    context = options.max_context or _UNSTATED_CONTEXT
    return Needs(
        weight_bytes,
        2 * _key_widths(text) * BLOCK * cached,
        context_length(checkpoint.config, stated) if stated > 0 else context,
        by_library=by_library,
    )
