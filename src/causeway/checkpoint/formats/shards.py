"""Finding a file of weights, or the shards that its index lists."""

from pathlib import Path

from causeway.base.errors import LoadError
from causeway.checkpoint.folder import Folder


def files_of(folder: Folder, whole: str) -> list[Path]:
    """Empty if the folder has neither."""
    shards = sorted(set(folder.read_json(f"{whole}.index.json").get("weight_map", {}).values()))
    names = shards if shards and not folder.has(whole) else [whole]
    folder.fetch(*names)
    if not shards and not folder.has(whole):
        return []
    for name in names:
        if not folder.has(name):
            raise LoadError(f"{folder.name} lacks the shard {name}: download or copy it again")
    return [folder.path / name for name in names]
