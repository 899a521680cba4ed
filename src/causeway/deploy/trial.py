"""Trying a repository's handler, and learning from that what an endpoint will need."""

import contextlib
import gc
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from causeway.base import jsonio
from causeway.deploy import runtime
from causeway.handlers.loading import call, handler_loader
from causeway.handlers.math import MathHandler
from causeway.service.service import Service

# What an endpoint's own hardware decides, and so need not be set there.
_LOCAL_VARIABLES = {"CAUSEWAY_THREADS", "CAUSEWAY_DEVICE", "CAUSEWAY_ISA"}


@dataclass(frozen=True)
class Trial:
    reply: Any
    extras: list[str]
    packages: list[str]  # that no extra brings
    warnings: list[str]


def try_handler(folder: Path, model: str, payload: Any) -> Trial:
    sys.dont_write_bytecode = True  # the folder is about to be uploaded
    earlier = _services()
    with contextlib.redirect_stdout(sys.stderr):
        handler = handler_loader(str(folder / "handler.py"))(model, {})
        reply = call(lambda body: jsonio.plain(handler(body)), payload)
    services = [service for service in _services() if service not in earlier]
    on_torch = [s for s in services if s.runner.description.startswith("torch")]
    used = {
        "math": isinstance(handler, MathHandler),
        "torch": bool(on_torch) or "causeway.compat.model" in sys.modules,
    }
    warnings = [warning for service in services for warning in _obstacles(service, folder)]
    if not services:
        warnings.append(
            "handler.py does not use Causeway yet: import AutoModelForCausalLM, PeftModel and "
            "pipeline from causeway, and check the result with `causeway compare`"
        )
    if variables := sorted({v for v in os.environ if v.startswith("CAUSEWAY_")} - _LOCAL_VARIABLES):
        warnings.append(f"the trial had {', '.join(variables)} set: set the same on the endpoint")
    for service in services if used["torch"] else ():
        uses_tokenizer = "causeway.compat.model" in sys.modules
        warnings += runtime.obstacles(service.checkpoint, uses_tokenizer)
    packages = ["bitsandbytes"] * any(service.options.quantize for service in on_torch)
    return Trial(reply, [extra for extra in used if used[extra]], packages, warnings)


def _services() -> list[Service]:
    """Wherever a handler keeps its models."""
    return [one for one in gc.get_objects() if type(one) is Service and hasattr(one, "engines")]


def _obstacles(service: Service, folder: Path) -> Iterator[str]:
    checkpoint = service.checkpoint
    parts = {"the base model" if checkpoint.adapters else "the model": checkpoint.base}
    parts |= {f"adapter {n + 1}": one.folder for n, one in enumerate(checkpoint.adapters.values())}
    parts |= {"the draft model": checkpoint.draft.base} if checkpoint.draft else {}
    for name, part in parts.items():
        if not part.on_hub and not part.path.resolve().is_relative_to(folder.resolve()):
            yield (
                f"{name} is the local folder {part.name}, which an endpoint will not have: "
                "name it by its Hub id, or move it into the repository and name it from there"
            )
    if checkpoint.has_own_code and service.runner.description.startswith("torch"):
        yield "the model runs code of its own: set HF_TRUST_REMOTE_CODE=1 on the endpoint"
