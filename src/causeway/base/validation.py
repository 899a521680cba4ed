"""Frozen, validated values whose errors read as sentences."""

from collections.abc import Mapping
from types import UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ByteSize, ConfigDict, Field, ValidationError
from pydantic.fields import FieldInfo

from causeway.base.errors import RequestError, must_be, unknown

_NOUNS = {bool: "true or false", str: "a string", list: "a list", dict: "an object"}
_NOUNS |= {int: "a whole number", float: "a number", ByteSize: "a size such as 512MB or 2GiB"}
_SPANS = {
    "ge": ", {ge} or more",
    "ge le": " from {ge} to {le}",
    "gt le": " above {gt} and at most {le}",
}


def _no_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("a boolean is not a number")
    return value


Integer = Annotated[int, BeforeValidator(_no_boolean)]
Number = Annotated[float, BeforeValidator(_no_boolean)]


def option(default: Any, description: str | None = None, allowed: str = "", **bounds: Any) -> Any:
    """Declare a field. `allowed` completes "<field> must be ...", if its type says too little."""
    return Field(default=default, description=description, title=allowed or None, **bounds)


def _allowed(field: FieldInfo) -> str:
    """Describe a field's values, from its type and its bounds."""
    kind: Any = field.annotation
    while get_origin(kind) in (Annotated, Union, UnionType):
        kind = get_args(kind)[0]
    if get_origin(kind) is Literal:
        return " or ".join(", ".join(get_args(kind)).rsplit(", ", 1))
    bounds = {
        name: f"{getattr(bound, name):f}".rstrip("0").rstrip(".")
        for bound in field.metadata
        for name in ("gt", "ge", "le")
        if hasattr(bound, name)
    }
    noun = _NOUNS.get(get_origin(kind) or kind, "valid")
    if kind in (int, float) and (span := _SPANS.get(" ".join(bounds))):
        return (noun * (kind is int) + span.format(**bounds)).lstrip(", ")
    return noun


class Value(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


V = TypeVar("V", bound=Value)


def validate(
    kind: type[V], given: Mapping[str, Any], noun: str, spelling: Mapping[str, str] | None = None
) -> V:
    """Build `kind`, where None means unset. `spelling` has the user's own names for fields."""
    try:
        return kind.model_validate({k: v for k, v in given.items() if v is not None})
    except ValidationError as error:
        name = str(error.errors()[0]["loc"][0])
    if name not in kind.model_fields:
        raise RequestError(unknown(noun, name, kind.model_fields), name)
    allowed = kind.model_fields[name].title or _allowed(kind.model_fields[name])
    raise must_be((spelling or {}).get(name, name), allowed, given.get(name))
