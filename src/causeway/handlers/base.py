"""What the public handlers share: a loaded model, and a dialect to call it in."""

import os
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

from causeway.base.errors import LoadError, unknown
from causeway.base.options import Options
from causeway.handlers.dialect import Dialect
from causeway.handlers.preset import Preset
from causeway.llm import LLM, service_of
from causeway.service.cost import AS_OBJECTS
from causeway.service.parameters import Parameters
from causeway.service.service import Service


class Handler:
    """Built once from a folder, a Hub id or an `LLM`; then called with each payload.

    Users subclass handlers, so these have no public names that theirs could collide with.
    """

    _dialect_type: ClassVar[type[Dialect]]

    def __init__(self, path: str | os.PathLike[str] | LLM = "", **engine_options: Any) -> None:
        """Keywords are engine options, `system`, and defaults for a payload's parameters."""
        preset = self._load(path, engine_options)
        self._dialect = self._dialect_type(self._service, preset)

    def _load(self, path: str | os.PathLike[str] | LLM, settings: dict[str, Any]) -> Preset:
        preset = Preset.take(settings, self._dialect_type.extras)
        if stray := [name for name in settings if name not in Options.model_fields]:
            known = [*Options.model_fields, *Parameters.model_fields, "system"]
            raise LoadError(unknown("option", stray[0], known))
        if isinstance(path, LLM) and settings:
            raise LoadError("this LLM is loaded already: give engine options to LLM(...) instead")
        self.llm = path if isinstance(path, LLM) else LLM(path, **settings)
        self._service = service_of(self.llm)
        return preset

    def __call__(self, data: Mapping[str, Any]) -> Any:
        return self._service.complete(self._dialect.exchange(data), AS_OBJECTS)


class Deployment(NamedTuple):
    """All that a transport needs of a handler, to drive it without blocking."""

    service: Service
    dialect: Dialect


def deployment_of(handler: object) -> Deployment | None:
    """None for a user's own handler, or one whose `__call__` they have replaced."""
    if isinstance(handler, Handler) and type(handler).__call__ is Handler.__call__:
        return Deployment(handler._service, handler._dialect)
    return None


def dialect_of(kind: type[Handler]) -> type[Dialect]:
    return kind._dialect_type
