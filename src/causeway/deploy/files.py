"""handler.py, and a requirements.txt that installs this very Causeway, which is not on PyPI."""

import importlib.metadata
import json
import logging
import re
from pathlib import Path

from causeway.base.errors import CausewayError
from causeway.deploy.wheel import repack
from causeway.handlers import handler_named

logger = logging.getLogger("causeway")

_DISTRIBUTION = "causeway-lm"
_GUARD = "starlette<1  # FastAPI would bring a newer one, which the runtime cannot start with\n"
_RUNTIME = re.compile(r"cp311-cp311-(many)?linux\w*_x86_64")  # the wheels that it can install


def _git_url(installed: importlib.metadata.Distribution) -> str | None:
    """Where it came from, if an endpoint could go there too: that has no keys, nor our disk."""
    origin = json.loads(installed.read_text("direct_url.json") or "{}")
    source = origin.get("vcs_info", {})
    if source.get("vcs") != "git" or not origin["url"].startswith(("https://", "http://")):
        return None
    inside = f"#subdirectory={origin['subdirectory']}" if "subdirectory" in origin else ""
    return f"git+{origin['url']}@{source['commit_id']}{inside}"


def endpoint_files(handler: str, as_wheel: bool) -> dict[str, bytes]:
    """By name."""
    kind = handler_named(handler).__name__
    alias = "" if kind == "EndpointHandler" else " as EndpointHandler"
    files = {"handler.py": f"from causeway import {kind}{alias}\n".encode()}
    try:
        installed = importlib.metadata.distribution(_DISTRIBUTION)
    except importlib.metadata.PackageNotFoundError:
        raise CausewayError(
            "Causeway is not installed: run `pip install .` in its folder"
        ) from None
    name = f"{_DISTRIBUTION}[math]" if handler == "math" else _DISTRIBUTION
    if not as_wheel and (url := _git_url(installed)):
        return files | {"requirements.txt": f"{name} @ {url}\n{_GUARD}".encode()}
    wheel = repack(installed)
    if not any(map(_RUNTIME.fullmatch, wheel.tags)):
        logger.warning(
            "this wheel is for %s, and Inference Endpoints runs Python 3.11 on x86-64 Linux: "
            "run init on such a machine, or with a Causeway installed from its git URL",
            wheel.tags[0],
        )
    # pip looks for "." beside this file, wherever it is run from.
    requirements = f"--find-links .\n{name}=={wheel.version}\n{_GUARD}"
    return files | {"requirements.txt": requirements.encode(), wheel.name: wheel.content}


def write_files(folder: Path, files: dict[str, bytes], overwrite: bool) -> None:
    """All of them, or none if one would replace something else."""
    paths = {folder / name: content for name, content in files.items()}
    taken = [p.name for p, content in paths.items() if p.exists() and p.read_bytes() != content]
    if taken and not overwrite:
        raise CausewayError(
            f"{folder} already has another {' and '.join(taken)}: "
            "move what you want to keep, or replace it with --overwrite"
        )
    folder.mkdir(parents=True, exist_ok=True)
    for path, content in paths.items():
        path.unlink(missing_ok=True)  # it may be a link into the Hub's cache
        path.write_bytes(content)
