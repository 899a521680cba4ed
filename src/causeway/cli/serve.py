"""`causeway serve`: the HTTP server."""

from typing import Annotated

import typer

from causeway.base.options import on_every_gpu
from causeway.cli.flags import Given, engine_flags, flags
from causeway.handlers import HANDLERS
from causeway.handlers.loading import handler_loader
from causeway.server.settings import Settings, platform_model, read_server_settings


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
            envvar="CAUSEWAY_HANDLER", help=f"A handler.py, or one of: {', '.join(HANDLERS)}."
        ),
    ] = "standard",
    *,
    settings: Given,
    options: Given,
) -> None:
    """Serve a model to clients of Inference Endpoints, TGI, OpenAI, Anthropic and the clouds."""
    from causeway.server import app, listening, starting  # FastAPI is slow to import

    checked = read_server_settings(settings)
    load = handler_loader(handler)
    if model is None:
        model, revision = platform_model()
        options.setdefault("revision", revision)
    with listening.bind(checked) as listener:
        with starting.not_ready(listener):
            application = app.create_app(load(model, on_every_gpu(options)), checked)
        listening.serve(application, listener, checked.shutdown_seconds)
