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
from causeway.checkpoint.folder import Folder, Hub
from causeway.handlers import handler_named
from causeway.handlers.base import Handler

Called = Callable[[Any], Any]


def is_file(handler: str) -> bool:
    return handler.endswith(".py")


def handler_loader(name: str) -> Callable[[str, Mapping[str, Any]], Called]:
    """Checks the name now, and returns what loads the handler from a model and its settings."""
    if not is_file(name):
        kind = handler_named(name)
        return lambda model, settings: kind(model, **settings)
    if not os.path.isfile(name):
        raise LoadError(f"there is no file {name}: give the path of a handler.py")
    return lambda model, settings: _load_file(Path(name), model, settings)


def folder_for_file(model: str, settings: Mapping[str, Any]) -> Folder:
    """A handler may read any file of its model's, so all are fetched that the runtime fetches."""
    checked = read_options({name: value for name, value in settings.items() if name != "system"})
    folder = Folder.find(model, checked.revision, Hub(checked.token))
    folder.fetch_all()
    return folder


def _load_file(path: Path, model: str, settings: Mapping[str, Any]) -> Called:
    folder = folder_for_file(model, settings)
    for name, value in settings.items():  # the only way into an engine that the file makes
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
        raise LoadError(f"{path} failed as it loaded: {describe(error)}") from error
    system = settings.get("system")
    if system and not (isinstance(handler, Handler) and handler._dialect.preset.system == system):
        raise LoadError(f"{path} writes its own prompt: leave out --system, and edit the file")
    return handler


def describe(error: Exception) -> str:
    """What a user's handler raised."""
    return (
        str(error)
        if isinstance(error, CausewayError)
        else f"{type(error).__name__}: {first_line(error)}"
    )


def call(handler: Called, payload: Any) -> Any:
    """Whatever a user's own code raises becomes an error of one line."""
    try:
        return handler(payload)
    except CausewayError:
        raise
    except Exception as error:
        raise CausewayError(f"the handler raised {describe(error)}") from error
