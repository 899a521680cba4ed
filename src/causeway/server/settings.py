"""The server's settings, and what the hosting platforms imply for those left unset."""

import difflib
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, ByteSize, DirectoryPath, Field

from causeway.base.errors import LoadError
from causeway.base.options import read_settings, split_commas, variable_for
from causeway.base.validation import Integer, Number, option
from causeway.protocols.limits import Limits, limit

# Where a platform mounts the model, and the port that it then calls.
MOUNTS = {"/repository": 5000, "/opt/ml/model": 8080}
_REVISION_VARIABLES = ("HF_REVISION", "HF_MODEL_REVISION", "REVISION")
_KEY = "[!-~]([ -~]*[!-~])?"
_SAGEMAKER = "/opt/ml"
_PORT_VARIABLES = ("AIP_HTTP_PORT", "SAGEMAKER_BIND_TO_PORT", "PORT")


def _unless_link(value: object) -> object:
    """Kubernetes sets CAUSEWAY_PORT to tcp://ADDRESS:PORT beside a service named causeway."""
    return None if str(value).startswith("tcp://") else value


class Settings(Limits):
    host: str = option("127.0.0.1", "Where to listen. Default: 127.0.0.1.", "an address")
    port: Annotated[
        Annotated[Integer, Field(ge=0, le=65_535)] | None, BeforeValidator(_unless_link)
    ] = option(None, "0 takes a free one. Default: the platform's, else 8000.", "from 0 to 65535")
    api_key: str | None = option(
        None,
        "Require this bearer token on every route but health.",
        "a non-empty string",
        min_length=1,
        repr=False,
    )
    cors_origin: Annotated[list[str], BeforeValidator(split_commas)] = option(
        [], "Let this origin's pages call. Repeatable.", "a list of origins"
    )
    allowed_host: Annotated[list[str], BeforeValidator(split_commas)] = option(
        [],
        "On loopback with no key, also answer to this name, as a proxy's. Repeatable.",
        "a list of host names",
    )
    adapter_folder: DirectoryPath | None = option(
        None, "Let clients load and unload the adapters inside this.", "a folder that exists"
    )
    max_body_bytes: ByteSize = option(
        ByteSize(8 * 2**20), "Largest request body. Default: 8MiB.", gt=0
    )
    max_json_depth: Integer = limit(64, "Deepest nesting in a body.")
    handler_threads: Integer = limit(1, "Calls of your own handler.py that may overlap.")
    shutdown_seconds: Integer = limit(25, "After SIGTERM, how long open requests have to finish.")
    unread_seconds: Number = option(
        60,
        "A client that takes none of its reply for this long is dropped. Default: 60.",
        "a number of seconds above 0",
        gt=0,
    )
    stall_seconds: Number = option(
        300,
        "Health fails while one step has taken longer. Default: 300.",
        "a number of seconds above 0",
        gt=0,
    )


def read_server_settings(given: Mapping[str, Any]) -> Settings:
    """Refuse to serve without a key if the environment shows that one was meant."""
    variable = variable_for("api_key")
    key = given.get("api_key")
    key = os.environ.get(variable) if key is None else key
    if key is None and (alike := difflib.get_close_matches(variable, os.environ, 1, 0.9)):
        raise LoadError(f"{alike[0]} is set, but the key's variable is {variable}: rename it")
    if key is not None and not re.fullmatch(_KEY, str(key)):  # the message must not show it
        raise LoadError(
            f"the API key (--api-key or {variable}) is empty, or is not printable ASCII without "
            "white space at its ends: set it right, or unset it to serve with no key"
        )
    return read_settings(Settings, given)


def _mount() -> str | None:
    return next((path for path in MOUNTS if os.path.isdir(path) and os.listdir(path)), None)


def platform_model() -> tuple[str, str | None]:
    """The model that the platform provides, and its revision."""
    folder = os.environ.get("HF_MODEL_DIR")
    if folder and Path(folder).is_dir() and os.listdir(folder):
        return folder, None
    if mount := _mount():
        return mount, None
    if name := os.environ.get("HF_MODEL_ID") or os.environ.get("MODEL_ID") or folder:
        revision = next(filter(None, map(os.environ.get, _REVISION_VARIABLES)), None)
        return name, None if os.path.isdir(name) else revision
    raise LoadError(
        f"no model is named: give MODEL, set HF_MODEL_ID or HF_MODEL_DIR, or mount one at "
        f"{' or '.join(MOUNTS)}"
    )


def chosen_port(settings: Settings) -> int:
    """The one that is set, or else the platform's."""
    if settings.port is not None:
        return settings.port
    for variable in _PORT_VARIABLES:
        if value := os.environ.get(variable):
            if not value.isdecimal() or int(value) > 65_535:
                raise LoadError(f"{variable} must be a port from 0 to 65535, got {value!r}")
            return int(value)
    on_sagemaker = os.path.isdir(_SAGEMAKER) or any(v.startswith("SAGEMAKER_") for v in os.environ)
    return MOUNTS.get(_mount() or "", 8080 if on_sagemaker else 8000)
