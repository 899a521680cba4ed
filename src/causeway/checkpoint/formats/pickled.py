"""PyTorch's .bin files, read by torch, which is let run none of their code."""

import importlib.metadata
import importlib.util
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from causeway.base.errors import LoadError, first_line
from causeway.checkpoint.folder import Folder, refuse_lfs_pointer
from causeway.checkpoint.formats.shards import Shard, ShardTensor, shards_of, unchanged
from causeway.checkpoint.tensors import RAW

_DTYPES = {
    "float32": "F32",
    "float16": "F16",
    "bfloat16": "BF16",
    "float64": "F64",
    "int64": "I64",
    "int32": "I32",
    "bool": "BOOL",
    "uint8": "U8",
    "int8": "I8",
    "float8_e4m3fn": "F8_E4M3",
}


@dataclass(frozen=True)
class _Mapped(ShardTensor):
    name: str
    values: Any = field(compare=False)

    def read(self, start: int = 0, stop: int | None = None) -> NDArray[Any]:
        import torch

        rows = self.values.detach().reshape(-1, *self.shape[1:])[start : self.clipped(stop)]
        with unchanged([self.shard]):
            return np.array(rows.contiguous().view(torch.uint8).numpy()).view(RAW[self.dtype])


def check_safe(path: Path) -> None:
    """Refuse a pickle under a torch whose `weights_only` can still run code (CVE-2025-32434)."""
    if not importlib.util.find_spec("torch"):
        return
    version = importlib.metadata.version("torch")
    if tuple(map(int, version.split(".")[:2])) < (2, 6):
        raise LoadError(
            f"{path} is a pickle, which could run code under torch {version}: "
            "save the model as safetensors, or upgrade torch to 2.6 or later"
        )


def _read_shard(shard: Shard) -> dict[str, ShardTensor]:
    import torch

    path = shard.path
    refuse_lfs_pointer(path)
    check_safe(path)
    try:
        saved = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        return {
            name: _Mapped(
                _DTYPES.get(kind := str(one.dtype).removeprefix("torch."), kind),
                tuple(one.shape),
                shard,
                name,
                one,
            )
            for name, one in saved.items()
            if isinstance(one, torch.Tensor)
        }
    except Exception as error:  # pickle's, zipfile's and torch's own
        raise LoadError(
            f"cannot load {path} as tensors alone ({first_line(error)}): "
            "copy it again, or save the model as safetensors"
        ) from None


def read(folder: Folder, stem: str) -> dict[str, ShardTensor] | None:
    if not importlib.util.find_spec("torch"):
        return None
    if not (shards := shards_of(folder, "pytorch_model.bin" if stem == "model" else f"{stem}.bin")):
        return None
    return {name: one for shard in shards for name, one in _read_shard(shard).items()}
