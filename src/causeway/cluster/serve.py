"""The server as a Ray Serve application: replicas of one engine each, behind Ray's proxy."""

import asyncio
from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI
from pydantic import Field
from ray import serve

from causeway.base.errors import LoadError, unknown
from causeway.base.options import Options, read_options, read_settings
from causeway.base.validation import Integer, Value, option
from causeway.cluster import shares
from causeway.handlers.loading import handler_loader
from causeway.server.app import create_app
from causeway.server.settings import Settings, read_server_settings

__all__ = ["application"]

# Ray's default router fills the replica on the proxy's own node before it tries another.
_IN_TURN = "ray.serve.experimental.round_robin_router.RoundRobinRouter"
_BY_SESSION = "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter"


class Plan(Value):
    model: str = Field(title="a folder or a Hub id")
    handler: str = option("standard", allowed="a handler's name, or a handler.py")
    min_replicas: Integer = option(1, ge=0)
    max_replicas: Integer = option(8, ge=1)
    target_requests: Integer = option(16, ge=1)
    affinity: bool = False


class Replica:
    async def __init__(  # type: ignore[misc]
        self, model: str, handler: str, options: Mapping[str, Any], settings: Mapping[str, Any]
    ) -> None:
        load = handler_loader(handler)
        fitted = shares.within_share(options)
        loaded = await asyncio.to_thread(load, model, fitted)
        self._app = create_app(loaded, read_server_settings(settings))

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._app

    async def check_health(self) -> None:
        """Ray replaces a replica whose engine has died or is stuck."""
        self._app.state.backend.check_health()


def application(args: Mapping[str, Any]) -> serve.Application:
    """Ray Serve's builder. `args` are a `Plan`'s fields, engine options and server settings."""
    if found := sorted(args.keys() & {"host", "port"}):
        raise LoadError(f"{found[0]} is for Ray's proxy: set it in Serve's http_options instead")
    known = Plan.model_fields | Options.model_fields | Settings.model_fields
    if stray := sorted(args.keys() - known.keys()):
        raise LoadError(unknown("argument", stray[0], known))

    def given(kind: type[Value]) -> dict[str, Any]:
        return {name: args[name] for name in kind.model_fields if name in args}

    plan = read_settings(Plan, given(Plan))
    options = read_options(given(Options))
    settings = read_server_settings(given(Settings))
    if settings.adapter_folder:
        raise LoadError(
            "a load would reach only one of Ray's replicas: "
            "leave out adapter_folder, and name adapters at the start"
        )
    if plan.min_replicas > plan.max_replicas:
        raise LoadError(f"min_replicas is above max_replicas ({plan.max_replicas}): raise that too")
    handler_loader(plan.handler)

    deployment = serve.deployment(
        serve.ingress()(Replica),
        name="Causeway",
        ray_actor_options=shares.wanted_share(options),
        autoscaling_config={
            "min_replicas": plan.min_replicas,
            "max_replicas": plan.max_replicas,
            "target_ongoing_requests": plan.target_requests,
            "upscale_delay_s": 5,  # an engine starts in seconds, so a false alarm costs little
        },
        # The rest wait at the proxy, where a new replica can take them.
        max_ongoing_requests=4 * plan.target_requests,
        max_queued_requests=settings.max_queue,
        request_router_config={"request_router_class": _BY_SESSION if plan.affinity else _IN_TURN},
    )
    return deployment.bind(
        shares.from_anywhere(plan.model),
        shares.from_anywhere(plan.handler) if plan.handler.endswith(".py") else plan.handler,
        shares.for_workers(options),
        settings.model_dump(exclude_unset=True),
    )
