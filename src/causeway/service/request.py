"""The one value that every dialect's request is parsed into."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from causeway.service.parameters import Parameters
from causeway.text.grammars import Grammar
from causeway.text.prompts import Prompt, Trim, images_of
from causeway.text.stops import Strip


@dataclass(frozen=True)
class Request:
    prompts: Sequence[Prompt]
    parameters: Parameters = field(default_factory=Parameters)
    defaults: Parameters = field(default_factory=Parameters)  # the dialect's
    trim: Trim = "nothing"
    strip: Strip = "none"
    keep_stop: bool = False  # leave in the text the stop string that ended it
    stops_in_thoughts: bool = True  # otherwise stop strings are for a reasoning model's answer
    score_from: tuple[int, ...] | None = None  # for each prompt, the first token to score
    first_sample: int = 0  # the index of each prompt's first reply, which keys its randomness
    seeds: tuple[int, ...] | None = None  # for each prompt, in place of the parameters' one
    grammar: Grammar | None = None  # in place of the parameters' own
    markers: tuple[str, ...] = ()  # special tokens to leave in the text
    # Of each position that predicts a scored token, and of the last.
    keep_logits: bool = False
    keep_hidden: bool = False
    is_of_job: bool = False  # it comes from a file, and not from one client among many

    @property
    def samples(self) -> int:
        """The number of replies to each prompt."""
        return self.parameters.num_return_sequences or 1

    @property
    def costly_part(self) -> str:
        """What may take long to prepare, however short the request is. Empty if nothing may."""
        if any(map(images_of, self.prompts)):
            return "images"
        given = (self.grammar, self.parameters.response_format, self.parameters.grammar)
        return "a grammar" if any(given) else ""

    def overriding(self, **parameters: Any) -> "Request":
        return replace(self, parameters=Parameters(**self.parameters.given() | parameters))
