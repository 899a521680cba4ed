"""`causeway serve`: the HTTP server."""

from typing import Annotated

import typer

from causeway.cli.flags import Given, engine_flags, flags
from causeway.handlers import HANDLERS, handler_named
from causeway.options import read_settings
from causeway.server.settings import Settings, platform_model


@engine_flags
@flags("settings", Settings, "Server")
def serve(
    model: Annotated[
        str | None,
        typer.Argument(metavar="[MODEL]", help="A folder or Hub id. Default: the platform's."),
    ] = None,
    handler: Annotated[
        str,
        typer.Option(
            envvar="CAUSEWAY_HANDLER", help=f"What answers POST /: {', '.join(HANDLERS)}."
        ),
    ] = "standard",
    *,
    settings: Given,
    options: Given,
) -> None:
    """Serve a model to clients of Inference Endpoints, TGI, OpenAI, SageMaker and Vertex AI."""
    from causeway.server import app, listening  # FastAPI is slow to import

    checked, kind = read_settings(Settings, settings), handler_named(handler)
    if model is None:
        model, revision = platform_model()
        options.setdefault("revision", revision)
    with listening.bind(checked) as listener:
        listening.serve(app.create_app(kind(model, **options), checked), listener)
