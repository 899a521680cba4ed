"""Which runner serves a checkpoint."""

from collections.abc import Mapping
from typing import Any

from causeway.checkpoint.folder import Folder
from causeway.errors import LoadError, UnsupportedError
from causeway.options import Options
from causeway.runners.base import Runner
from causeway.runners.native.families import FAMILIES
from causeway.runners.native.runner import NativeRunner


def load_runner(folder: Folder, config: Mapping[str, Any], options: Options) -> Runner:
    try:
        return NativeRunner(folder, config, options)
    except UnsupportedError as reason:
        raise LoadError(
            f"cannot run {folder.name}: {reason}. Use a safetensors checkpoint of one of these "
            f"families: {', '.join(FAMILIES)}"
        ) from None
