"""The handler.py that `init` writes."""

from collections.abc import Mapping
from typing import Any

from causeway.handlers import handler_named


def handler_source(handler: str, model: str | None, settings: Mapping[str, Any]) -> str:
    """One line or, with settings or a model that is not in the repository, a subclass."""
    kind = handler_named(handler).__name__
    if not settings and not model:
        return f"from causeway import {kind}{' as EndpointHandler' * (kind != 'EndpointHandler')}\n"
    arguments = [ascii(model) if model else "path", *(f"{k}={v!r}" for k, v in settings.items())]
    return (
        f"import causeway\n\n\nclass EndpointHandler(causeway.{kind}):\n"
        f"    def __init__(self, path=''):\n        super().__init__({', '.join(arguments)})\n"
    )
