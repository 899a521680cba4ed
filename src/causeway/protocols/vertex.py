"""Vertex AI's prediction route: instances in, predictions out."""

import os

from causeway.base.errors import RequestError, must_be
from causeway.protocols import tgi
from causeway.protocols.base import Context, Incoming, Json, Parallel, Protocol, Route, Whole
from causeway.protocols.limits import Limits
from causeway.protocols.openai.chat import ChatCall
from causeway.protocols.shapes import TEXT, Shape, WrittenParameters
from causeway.service.exchange import Exchange
from causeway.service.inputs import is_list_of


class _Body(Shape):
    instances: list[tgi.Body | tgi.ChatBody]
    parameters: WrittenParameters | None = None


class _Reply(Shape):
    predictions: list[str]


def _predict_one(context: Context, instance: Json) -> Exchange[str]:
    if "messages" in instance:
        own = instance.pop("parameters", None) or {}
        if not isinstance(own, dict):
            raise must_be("parameters", "an object", own)
        instance.pop("@requestFormat", None)  # Vertex's own mark of a chat
        call = ChatCall(instance | own, context.model)
        request = call.request
        extras = tgi.Extras(stream=call.streams)
    else:
        request, extras = tgi.parse(instance)
    if extras.stream or request.samples > 1 or request.parameters.wants_details:
        raise RequestError("a prediction is one text: leave out stream, n and details")
    return (yield from tgi.best_first(request, extras.best_of))[0].text


def read_instances(body: Json, limits: Limits) -> tuple[list[Json], Json]:
    """Those, and the parameters that they share."""
    instances = body.get("instances")
    shared = body.get("parameters") or {}
    if not isinstance(instances, list) or not is_list_of(instances, dict):
        raise must_be("instances", "a non-empty list of objects", instances)
    if not isinstance(shared, dict):
        raise must_be("parameters", "an object", shared)
    limits.check("the number of instances", len(instances), "max_prompts")
    return instances, shared


def predict(context: Context, incoming: Incoming) -> Parallel:
    """The body's own `parameters` apply to every instance that does not set them."""
    instances, shared = read_instances(incoming.body, context.limits)
    parts = [_predict_one(context, shared | instance) for instance in instances]
    return Parallel(parts, lambda texts: Whole({"predictions": texts}))


def health_paths() -> list[str]:
    return [path] if (path := os.environ.get("AIP_HEALTH_ROUTE")) else []


def protocol() -> Protocol:
    path = os.environ.get("AIP_PREDICT_ROUTE") or "/vertex"
    route = Route(path, predict, _Body, _Reply, example={"instances": [TEXT]})
    return Protocol("Vertex AI", [route], tgi.error_format, tgi.Error)
