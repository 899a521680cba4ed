"""Frozen, validated values whose errors read as sentences."""

from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from causeway.base.errors import RequestError, must_be, unknown


def _no_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("a boolean is not a number")
    return value


Integer = Annotated[int, BeforeValidator(_no_boolean)]
Number = Annotated[float, BeforeValidator(_no_boolean)]


def whole_number(least: int, description: str | None = None, default: int | None = None) -> Any:
    title = f"a whole number, {least} or more"
    return Field(default=default, ge=least, title=title, description=description)


def switch(description: str | None = None, default: bool | None = None) -> Any:
    return Field(default=default, title="true or false", description=description)


class Value(BaseModel):
    """Each field's `title` completes the sentence "<field> must be ..."."""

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
    allowed = kind.model_fields[name].title or "valid"
    raise must_be((spelling or {}).get(name, name), allowed, given.get(name))
