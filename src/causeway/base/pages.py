"""Reports as single pages of HTML. Each template extends page.html."""

from pathlib import Path
from typing import Any

import jinja2

from causeway.base.errors import CausewayError


def render(template: Path, **values: Any) -> str:
    loader = jinja2.FileSystemLoader([template.parent, Path(__file__).parent])
    environment = jinja2.Environment(loader=loader, autoescape=True)
    return environment.get_template(template.name).render(values)


def check_writable(output: Path, mark: str, kind: str) -> None:
    """Refuse to replace any file but an earlier page, which has `mark` near its top."""
    if not output.parent.is_dir():
        raise CausewayError(
            f"there is no folder {output.parent}: make it, or choose another --output"
        )
    if output.exists() and mark.encode() not in output.read_bytes()[:200]:
        raise CausewayError(f"{output} exists, and is not {kind}: choose another --output")
