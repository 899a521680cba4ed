"""Reading JSON as people send it, and writing replies that hold arrays."""

import json
from typing import Any

import orjson

from causeway.base.errors import RequestError, first_line


def loads(data: bytes | str, what: str, too_deep: str | None = None) -> Any:
    """Accepts a byte-order mark, UTF-16 and UTF-32."""
    try:
        return json.loads(data)
    except RecursionError:
        raise RequestError(too_deep or f"{what} is nested too deeply") from None
    except ValueError as error:
        raise RequestError(f"{what} is not valid JSON: {first_line(error)}") from None


def _as_list(value: Any) -> Any:
    if hasattr(value, "tolist"):  # a torch tensor, or an array that is not contiguous
        return value.tolist()
    raise TypeError(f"{type(value).__name__} cannot be written as JSON")


def dumps(value: object) -> bytes:
    return orjson.dumps(value, _as_list, orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS)


def plain(value: object) -> Any:
    """As a client would get it: lists for tuples, arrays and tensors."""
    return orjson.loads(dumps(value))
