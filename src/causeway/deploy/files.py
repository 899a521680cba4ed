"""A requirements.txt that installs this very Causeway, which is not on PyPI."""

import importlib.metadata
import itertools
import json
import logging
import re
from collections.abc import Sequence
from pathlib import Path

from causeway.base.errors import CausewayError
from causeway.deploy.wheel import repack

logger = logging.getLogger("causeway")

_DISTRIBUTION = "causeway-lm"
# The runtime's older releases need Starlette below 1.0, and its newer ones 1.0.1 or later.
_GUARD = "fastapi==0.133.1  # it takes whichever Starlette the runtime has\n"
_OURS = re.compile(r"\s*(causeway[-_]lm\b(?!-)|--find-links \.$|fastapi.*# it takes)", re.I)
_RUNTIME = re.compile(r"cp311-cp311-(many)?linux\w*_x86_64")  # the wheels that it can install


def _git_url(installed: importlib.metadata.Distribution) -> str | None:
    """Where it came from, if an endpoint could go there too: that has no keys, nor our disk."""
    origin = json.loads(installed.read_text("direct_url.json") or "{}")
    source = origin.get("vcs_info", {})
    if source.get("vcs") != "git" or not origin["url"].startswith(("https://", "http://")):
        return None
    inside = f"#subdirectory={origin['subdirectory']}" if "subdirectory" in origin else ""
    return f"git+{origin['url']}@{source['commit_id']}{inside}"


def requirement_files(
    existing: bytes, extras: Sequence[str], packages: Sequence[str], as_wheel: bool
) -> dict[str, bytes]:
    """By name. The lines of an `existing` requirements.txt stay, except an earlier run's."""
    try:
        lines = existing.decode(json.detect_encoding(existing)).splitlines()
    except UnicodeError:
        raise CausewayError("requirements.txt is not UTF-8: save it as that") from None
    kept = [line for line in lines if not _OURS.match(line)]
    kept += [name for name in packages if not any(line.startswith(name) for line in kept)]
    theirs = "".join(f"{line}\n" for line in kept)
    try:
        installed = importlib.metadata.distribution(_DISTRIBUTION)
    except importlib.metadata.PackageNotFoundError:
        raise CausewayError(
            "Causeway is not installed: run `pip install .` in its folder"
        ) from None
    name = f"{_DISTRIBUTION}[{','.join(extras)}]" if extras else _DISTRIBUTION
    if not as_wheel and (url := _git_url(installed)):
        return {"requirements.txt": f"{theirs}{name} @ {url}\n{_GUARD}".encode()}
    wheel = repack(installed)
    if not any(map(_RUNTIME.fullmatch, wheel.tags)):
        logger.warning(
            "this wheel is for %s, and Inference Endpoints runs Python 3.11 on x86-64 Linux: "
            "run init on such a machine, or with a Causeway installed from its git URL",
            wheel.tags[0],
        )
    # pip looks for "." beside this file, wherever it is run from.
    requirements = f"{theirs}--find-links .\n{name}=={wheel.version}\n{_GUARD}"
    return {"requirements.txt": requirements.encode(), wheel.name: wheel.content}


def write_file(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)  # it may be a link into the Hub's cache
    path.write_bytes(content)


def set_aside(path: Path) -> Path:
    """Renames it to a name that is free."""
    names = (path.with_name(f"{path.name}.{n}.bak") for n in itertools.count(1))
    return path.rename(next(name for name in names if not name.exists()))
