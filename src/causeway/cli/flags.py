"""Flags made from the fields of a validated value, so that each option is declared once."""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Annotated, Any, get_args

import typer

from causeway.base.options import Options
from causeway.base.validation import Value
from causeway.service.parameters import Parameters

Command = Callable[..., None]
Given = dict[str, Any]
Model = Annotated[str, typer.Argument(metavar="MODEL", help="A model's folder, or its Hub id.")]
System = Annotated[
    str | None, typer.Option(metavar="TEXT", help="A system prompt. A text becomes a user's turn.")
]

_REPEATED = ("stop_sequences", "adapters", "cors_origin", "allowed_host", "image_hosts")


def _flag(kind: type[Value], name: str, spelling: str, panel: str) -> inspect.Parameter:
    """Values stay strings, so that a flag is checked just as an argument or a variable is."""
    field = kind.model_fields[name]
    is_switch = bool in (field.annotation, *get_args(field.annotation))
    value: Any = bool if is_switch else list[str] if name in _REPEATED else str
    flag = spelling.replace("_", "-")
    option = typer.Option(
        f"--{flag}/--no-{flag}" if field.default is True else f"--{flag}",
        help=field.description,
        rich_help_panel=panel,
        metavar=None if value is bool else "VALUE",
        show_default=False,
    )
    annotation = Annotated[value | None, option]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def flags(
    argument: str, kind: type[Value], panel: str, names: Iterable[str] = (), **spelling: str
) -> Callable[[Command], Command]:
    """Replace a command's `argument` by a flag for each field. It gets those that were given."""
    fields = [*(names or kind.model_fields)]

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def collect(**values: Any) -> None:
            given = {name: values.pop(name) for name in fields}
            command(**values, **{argument: {k: v for k, v in given.items() if v not in (None, [])}})

        own = [p for p in inspect.signature(command).parameters.values() if p.name != argument]
        added = [_flag(kind, name, spelling.get(name, name), panel) for name in fields]
        collect.__signature__ = inspect.Signature(own + added)  # type: ignore[attr-defined]
        collect.__annotations__ = {p.name: p.annotation for p in own + added}
        return collect

    return decorate


engine_flags = flags("options", Options, "Engine", adapters="adapter", image_hosts="image-host")
_FILTERS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
sampling_flags = flags(
    "parameters",
    Parameters,
    "Sampling",
    ["max_new_tokens", *_FILTERS, "seed", "stop_sequences"],
    stop_sequences="stop",
)
