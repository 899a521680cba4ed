"""The errors that Causeway raises on purpose. Each message names a cause and a fix."""

import difflib
import reprlib
from collections.abc import Iterable

REMOTE_CODE_HINT = (
    "if you have read and trust it, set trust_remote_code=True or HF_TRUST_REMOTE_CODE=1"
)

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 80


class CausewayError(Exception):
    """Something that the user can put right."""


class RequestError(CausewayError, ValueError):
    """A request that cannot be served as it is written."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class PromptTooLongError(RequestError):
    """A prompt that leaves no room in the context."""


class LoadError(CausewayError):
    """A model that cannot be loaded, or options that it cannot be loaded with."""


class UnsupportedError(LoadError):
    """A sound checkpoint that one runner cannot serve. The message is the reason alone."""


class DeviceLostError(CausewayError):
    """A fault after which a device runs nothing more in this process."""


def brief(value: object) -> str:
    """A user's value, escaped and cut short enough for a message."""
    return _brief.repr(value)


def must_be(field: str, allowed: str, value: object) -> RequestError:
    return RequestError(f"{field} must be {allowed}, got {brief(value)}", field)


def unknown(kind: str, name: object, known: Iterable[str]) -> str:
    """A message about a name that is not known, which suggests one only if it is spelt alike."""
    nearest = difflib.get_close_matches(str(name)[:80], list(known), n=1, cutoff=0.75)
    fix = f"; did you mean {nearest[0]!r}?" if nearest else ": correct it, or leave it out."
    return f"unknown {kind} {brief(name)}{fix}"


def first_line(error: BaseException) -> str:
    """Another library's error, fit to stand inside one of ours."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0]


def install_hint(extra: str) -> str:
    return f"run `pip install '.[{extra}]'` in Causeway's source folder"
