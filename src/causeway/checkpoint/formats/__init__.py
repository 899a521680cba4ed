"""The formats that weights are stored in. Each yields named tensors, so no runner knows of any."""

from collections.abc import Callable

from causeway.base.errors import UnsupportedError
from causeway.checkpoint.folder import Folder
from causeway.checkpoint.formats import pickled, safetensors
from causeway.checkpoint.formats.shards import ShardTensor

# Each takes a folder and its files' stem, and returns None if they are not in its format.
Format = Callable[[Folder, str], dict[str, ShardTensor] | None]
FORMATS: list[Format] = [safetensors.read, pickled.read]


def read_tensors(folder: Folder, stem: str = "model") -> dict[str, ShardTensor]:
    for read in FORMATS:
        if (tensors := read(folder, stem)) is not None:
            return tensors
    raise UnsupportedError(f"it has no {stem}.safetensors")
