"""Weights saved by bitsandbytes, in MXFP4 or in FP8, as the values that they stand for."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from causeway.base.errors import UnsupportedError, brief
from causeway.checkpoint import four_bit
from causeway.checkpoint.folder import Folder
from causeway.checkpoint.formats import read_tensors
from causeway.checkpoint.tensors import Tensor, convert

_FP8_METHODS = ("fp8", "fbgemm_fp8")
_DTYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}
_STATES = (".quant_state.bitsandbytes__nf4", ".quant_state.bitsandbytes__fp4")
# Parts of a weight, and scales for rounding activations, which the native runners do not round.
_COMPANIONS = (
    *(".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map", *_STATES),
    *(".SCB", ".weight_format", ".weight_scale", ".weight_scale_inv", "_proj_scales"),
    *(".input_scale", ".input_scale_ub", ".activation_scale", ".k_scale", ".v_scale", ".kv_scale"),
)


def _e4m3() -> NDArray[np.float32]:
    """Each byte's value: a sign, four bits of exponent with a bias of 7, and three of mantissa."""
    exponent, mantissa = np.divmod(np.arange(128), 8)
    values = (mantissa / 8 + (exponent > 0)) * 2.0 ** (exponent.clip(1) - 7)
    values[-1] = np.nan
    return np.concatenate([values, -values]).astype(np.float32)


_E4M3 = _e4m3()


def check_readable(settings: Any) -> None:
    """`settings` is config.json's `quantization_config`."""
    method = settings.get("quant_method") if isinstance(settings, dict) else settings
    is_bitsandbytes = method == "bitsandbytes" or (
        method is None and (settings.get("load_in_4bit") or settings.get("load_in_8bit"))
    )
    is_fp8 = method in _FP8_METHODS or (
        method == "compressed-tensors" and settings.get("format") == "float-quantized"
    )
    if not (is_bitsandbytes or is_fp8 or method == "mxfp4") or settings.get("transform_config"):
        raise UnsupportedError(f"its quantization_config is for {brief(method)}")


def four_bit_kinds(settings: Mapping[str, Any] | None) -> str:
    """Return the kinds of weights that a `quantization_config` puts in 4 bits."""
    if settings and settings.get("load_in_4bit"):
        return "matrices and experts"
    return "experts" if settings and settings.get("quant_method") == "mxfp4" else ""


@dataclass(frozen=True)
class Nibbles(Tensor):
    """Two codes to a byte, the high half first. Each run of `block` weights has a scale."""

    packed: Tensor
    codes: Tensor
    scales: Tensor
    block: int
    nested: tuple[Tensor, Tensor, int, float] | None  # the scales' own codes, scales, block, offset

    def read(self, start: int = 0, stop: int | None = None) -> NDArray[Any]:
        first, end = (row * self.shape[1] for row in (start, self.clipped(stop)))
        per_row = 1 if self.packed.dtype == "U8" else self.packed.read(0, 1).nbytes
        low = first // (2 * per_row)
        high = -(-end // (2 * per_row))
        data = self.packed.read(low, high).reshape(-1).view(np.uint8)
        if self.dtype in four_bit.TABLES:
            data = data[first // 2 - per_row * low :][: (end - first) // 2]
            scales = self._scales(first // self.block, -(-end // self.block))
            scales = scales.repeat(self.block // four_bit.GROUP)
            scales = scales[first % self.block // four_bit.GROUP :][: len(data) // 16]
            swapped = (data >> 4 | data << 4).view(np.uint8)
            return four_bit.records(swapped, scales.reshape(-1, self.shape[1] // 32))
        codes = self.codes.floats()
        pairs = np.stack([codes.repeat(16), np.tile(codes, 16)], 1)
        values = pairs[data].reshape(-1)[first - 2 * per_row * low :][: end - first]
        scales = self._scales(first // self.block, -(-end // self.block)).repeat(self.block)
        values *= scales[first % self.block :][: end - first]
        return convert(values.reshape(-1, self.shape[1]), "F32", self.dtype)

    def _scales(self, first: int, end: int) -> NDArray[np.float32]:
        stored = self.scales.read(first, end)
        if self.nested is None:
            return stored
        codes, scales, block, offset = self.nested
        found = codes.floats()[stored] * scales.floats()[np.arange(first, end) // block]
        return np.asarray(found + np.float32(offset), np.float32)


def nibbles_dtype(kind: str, shape: tuple[int, ...], widened: str, exact: bool) -> str:
    """bitsandbytes' weights stay in 4 bits, if their rows are whole groups."""
    return widened if exact or shape[1] % four_bit.GROUP else kind.upper()


@dataclass(frozen=True)
class _Microscaled(Tensor):
    """MXFP4: blocks [rows, groups, 16], and for each group a power of two, plus 127."""

    blocks: Tensor
    exponents: Tensor

    def read(self, start: int = 0, stop: int | None = None) -> NDArray[Any]:
        exponents = self.exponents.read(start, stop).astype(np.int32) - 127
        return four_bit.records(self.blocks.read(start, stop), np.ldexp(np.float32(1), exponents))


@dataclass(frozen=True)
class _MicroscaledExperts(Tensor):
    """As transformers has them: [experts, inputs, outputs], though the file has them transposed."""

    blocks: Tensor
    exponents: Tensor

    def read(self, start: int = 0, stop: int | None = None) -> NDArray[Any]:
        return np.stack([expert.read() for expert in self.unbind()[start:stop]])

    def unbind(self) -> list[Tensor]:
        parts = zip(self.blocks.unbind(), self.exponents.unbind(), strict=True)
        return [_Microscaled("MXFP4", self.shape[:0:-1], *part).transposed() for part in parts]


@dataclass(frozen=True)
class _Scaled(Tensor):
    """A byte for each weight, and a scale for each block of them."""

    source: Tensor
    scales: Tensor
    block: tuple[int, int] | None  # if not that which the scales' shape implies

    def read(self, start: int = 0, stop: int | None = None) -> NDArray[Any]:
        stored = self.source.read(start, stop)
        values = stored / np.float32(127) if self.source.dtype == "I8" else _E4M3[stored]
        scales = self.scales.floats()
        scales = scales.reshape(len(scales), -1)
        implied = (-(-size // count) for size, count in zip(self.shape, scales.shape, strict=True))
        height, width = self.block or implied
        rows = scales[np.arange(start, start + len(values)) // height]
        return convert(values * rows.repeat(width, 1)[:, : self.shape[1]], "F32", self.dtype)


def is_of_bitsandbytes(tensor: Tensor | None) -> bool:
    return isinstance(tensor, Nibbles) or (
        isinstance(tensor, _Scaled) and tensor.source.dtype == "I8"
    )


def _nibbles(tensors: Mapping[str, Tensor], name: str, state: Tensor, exact: bool) -> Tensor:
    described = json.loads(state.read().tobytes())
    nested = None
    if "nested_offset" in described:
        parts = (tensors[f"{name}.nested_quant_map"], tensors[f"{name}.nested_absmax"])
        nested = (*parts, described["nested_blocksize"], described["nested_offset"])
    shape = tuple(described["shape"])
    return Nibbles(
        nibbles_dtype(described["quant_type"], shape, _DTYPES[described["dtype"]], exact),
        shape,
        *(tensors[name], tensors[f"{name}.quant_map"], tensors[f"{name}.absmax"]),
        described["blocksize"],
        nested,
    )


def _block(settings: Mapping[str, Any]) -> tuple[int, int] | None:
    groups = (settings.get("config_groups") or {}).values()
    sizes = ((group.get("weights") or {}).get("block_structure") for group in groups)
    size = settings.get("weight_block_size") or next(filter(None, sizes), None)
    return (size[0], size[1]) if size else None


def dequantized(
    tensors: Mapping[str, Tensor], settings: Mapping[str, Any], dtype: str, exact: bool
) -> dict[str, Tensor]:
    """8-bit weights are widened to `dtype`, and so are bitsandbytes' 4-bit ones if `exact`."""
    found = {}
    for name, tensor in tensors.items():
        module = name.removesuffix("weight")
        state = next((tensors[name + end] for end in _STATES if name + end in tensors), None)
        names = (f"{module}SCB", f"{name}_scale_inv", f"{name}_scale")
        scales = next((tensors[one] for one in names if one in tensors), None)
        if state:
            found[name] = _nibbles(tensors, name, state, exact)
        elif name.endswith("_blocks") and len(tensor.shape) == 4:
            experts, outputs, groups, _ = tensor.shape
            shape = (experts, groups * four_bit.GROUP, outputs)
            name = name.removesuffix("_blocks")
            found[name] = _MicroscaledExperts("F32", shape, tensor, tensors[f"{name}_scales"])
        elif scales and tensor.dtype in ("I8", "F8_E4M3") and len(tensor.shape) == 2:
            found[name] = _Scaled(dtype, tensor.shape, tensor, scales, _block(settings))
        elif not name.endswith(_COMPANIONS):
            found[name] = tensor
    return found


def read_weights(folder: Folder, config: Mapping[str, Any], exact: bool) -> Mapping[str, Tensor]:
    """Return a checkpoint's tensors, with any quantised weight as one tensor."""
    tensors = read_tensors(folder)
    if not (settings := config.get("quantization_config")):
        return tensors
    check_readable(settings)
    dtype = "F32" if exact else _DTYPES.get(str(config.get("torch_dtype")), "BF16")
    return dequantized(tensors, settings, dtype, exact)
