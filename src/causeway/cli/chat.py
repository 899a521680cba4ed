"""`causeway chat`: a conversation in the terminal."""

import contextlib
import importlib
import sys

from causeway.base.errors import CausewayError
from causeway.cli import terminal
from causeway.cli.flags import Given, Model, System, engine_flags, sampling_flags
from causeway.service.parameters import CHAT_SAMPLING, Parameters, parse_parameters
from causeway.service.request import Request
from causeway.service.service import Service
from causeway.text.prompts import Chat

_DEFAULTS = Parameters(max_new_tokens=1024, **CHAT_SAMPLING)


@engine_flags
@sampling_flags
def chat(
    model: Model,
    system: System = None,
    *,
    parameters: Given,
    options: Given,
) -> None:
    """Talk to a model. /clear starts again, Ctrl-C cuts a reply short, /exit or Ctrl-D leaves."""
    checked = parse_parameters(parameters)
    service = Service.load(model, options)
    opening = [{"role": "system", "content": system}] if system else []
    service.prompter.template.render([*opening, {"role": "user", "content": "?"}], {})  # fail now
    with contextlib.suppress(ImportError):
        importlib.import_module("readline")  # gives input() editing and history
    messages = opening
    while (said := _listen()) != "/exit":
        if said == "/clear":
            messages = opening
        elif said:
            asked = [*messages, {"role": "user", "content": said}]
            request = Request(
                (Chat.parse(asked),), checked, _DEFAULTS, trim="anything", strip="both"
            )
            try:
                reply = terminal.stream(service.prepare(request))
                messages = [*asked, {"role": "assistant", "content": reply.text}]
            except KeyboardInterrupt:
                print()
            except CausewayError as error:
                terminal.note(f"error: {error}")


def _listen() -> str:
    try:
        return input("> " if sys.stdin.isatty() else "").strip()
    except EOFError:
        return "/exit"
