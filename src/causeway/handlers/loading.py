"""A handler by its name, or from a user's handler.py as the hosting runtime loads it."""

import importlib.util
import json
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from causeway.base.errors import CausewayError, LoadError, first_line
from causeway.base.options import read_options, variable_for
from causeway.checkpoint.folder import Folder
from causeway.handlers import handler_named

Called = Callable[[Any], Any]


def handler_loader(name: str) -> Callable[[str, Mapping[str, Any]], Called]:
    """Checks the name now, and returns what loads the handler over a model."""
    if not name.endswith(".py"):
        kind = handler_named(name)
        return lambda model, options: kind(model, **options)
    if not os.path.isfile(name):
        raise LoadError(f"there is no file {name}: give the path of a handler.py")
    return lambda model, options: _load_file(Path(name), model, options)


def _load_file(path: Path, model: str, options: Mapping[str, Any]) -> Called:
    checked = read_options(options)
    folder = Folder.find(model, checked.revision, checked.token)
    folder.fetch("*.safetensors")
    for name, value in options.items():  # the only way into an engine that the file makes
        if value is not None and name != "revision":
            text = ",".join(value) if isinstance(value, list) else value
            os.environ[variable_for(name)] = text if isinstance(text, str) else json.dumps(text)
    sys.path.insert(0, str(path.resolve().parent))  # for the modules beside it
    spec = importlib.util.spec_from_file_location("handler", path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules["handler"] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
        if not hasattr(module, "EndpointHandler"):
            raise LoadError(f"{path} has no EndpointHandler: give its class that name")
        handler: Called = module.EndpointHandler(str(folder.path))
    except CausewayError:
        raise
    except Exception as error:
        raise LoadError(
            f"{path} failed as it loaded: {type(error).__name__}: {first_line(error)}"
        ) from error
    return handler
