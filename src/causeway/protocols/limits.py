"""The limits on one request and on the queue. Some protocols report them."""

from typing import Any

from causeway.base.errors import RequestError
from causeway.base.validation import Integer, Value, option
from causeway.protocols.refusals import over_limit


def limit(default: int, description: str) -> Any:
    return option(default, f"{description} Default: {default}.", ge=1)


class Limits(Value):
    max_prompts: Integer = limit(256, "Most prompts in a request.")
    max_n: Integer = limit(64, "Most replies to a prompt.")
    max_stop_strings: Integer = limit(64, "Most stop strings in a request.")
    max_queue: Integer = limit(1024, "Most sequences that may wait for the engine.")

    def check(self, what: str, found: int, setting: str) -> None:
        if found > (most := getattr(self, setting)):
            raise RequestError(over_limit(what, found, most, setting))
