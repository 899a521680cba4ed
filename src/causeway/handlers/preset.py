"""A handler's own system prompt and default parameters, which a payload may overrule."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from causeway.base.errors import LoadError, RequestError, must_be
from causeway.base.options import variable_for
from causeway.base.validation import Value
from causeway.handlers.payload import shared_parameters
from causeway.service.parameters import ALIASES, Parameters
from causeway.text.prompts import Chat, Prompt


@dataclass(frozen=True)
class Preset:
    system: str | None = None
    parameters: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def take(cls, settings: dict[str, Any], extras: type[Value]) -> "Preset":
        """Takes its keys out of `settings`. The environment fills in the rest."""
        names = [*Parameters.model_fields, *extras.model_fields, *ALIASES]
        system = settings.pop("system", None)
        if system is None:
            system = os.environ.get(variable_for("system"))
        given = {name: settings.pop(name) for name in names if name in settings}
        variables = {name: text for name in names if (text := os.environ.get(variable_for(name)))}
        try:
            if not isinstance(system, str | None):
                raise must_be("system", "a string", system)
            checked = shared_parameters(given, extras)
        except RequestError as error:
            raise LoadError(str(error)) from None
        try:
            return cls(system or None, shared_parameters(variables, extras) | checked)
        except RequestError as error:
            raise LoadError(f"in {variable_for(error.field or '*')}, {error}") from None

    def instruct(self, prompt: Prompt) -> Prompt:
        """Under a system prompt, a text is a user's turn. A chat's own system message stands."""
        if not self.system:
            return prompt
        if isinstance(prompt, tuple):
            raise RequestError("token ids cannot take this handler's system prompt: send text")
        chat = Chat.of_text(prompt) if isinstance(prompt, str) else prompt
        instructed = chat.with_system(self.system)
        return chat if instructed is chat else replace(instructed, as_sent=prompt)
