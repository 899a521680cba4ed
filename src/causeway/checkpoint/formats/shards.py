"""The files that hold weights: one, or the shards that an index lists."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from causeway.base.errors import LoadError
from causeway.base.files import Version, version_of
from causeway.checkpoint.folder import Folder
from causeway.checkpoint.tensors import Tensor


@dataclass(frozen=True)
class Shard:
    path: Path
    version: Version  # when loading began


@dataclass(frozen=True)
class ShardTensor(Tensor):
    shard: Shard


def shards_of(folder: Folder, whole: str) -> list[Shard]:
    """The file named `whole`, or else those of its index. Empty if the folder has neither."""
    listed = sorted(set(folder.read_json(f"{whole}.index.json").get("weight_map", {}).values()))
    names = listed if listed and not folder.has(whole) else [whole]
    folder.fetch(*names)
    if not listed and not folder.has(whole):
        return []
    for name in names:
        if not folder.has(name):
            raise LoadError(f"{folder.name} lacks the shard {name}: download or copy it again")
    return [Shard(folder.path / name, version_of(folder.path / name)) for name in names]


@contextmanager
def unchanged(shards: Collection[Shard]) -> Iterator[None]:
    """Guards a read, so that old and new weights are never mixed."""
    _check(shards)  # reading a mapped file that was cut would end the process
    try:
        yield
    finally:
        _check(shards)


def _check(shards: Collection[Shard]) -> None:
    for shard in shards:
        if version_of(shard.path) != shard.version:
            raise LoadError(
                f"{shard.path} changed while it was being loaded: "
                "wait until it is written, and load the model again"
            )
