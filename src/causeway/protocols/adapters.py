"""vLLM's routes that load and unload LoRA adapters."""

from pathlib import Path

from causeway.base.errors import LoadError, RequestError, brief
from causeway.base.validation import Value, option, validate
from causeway.protocols.base import AdapterStore, Context, Incoming, Protocol, Route, Whole
from causeway.protocols.openai import calls
from causeway.protocols.refusals import Refusal


class _Unload(Value):
    lora_name: str


class _Load(_Unload):
    lora_path: str = option(..., "A folder inside the server's adapter folder.")
    load_inplace: bool = option(True, "False refuses a name that is loaded already.")


def _store(context: Context) -> tuple[AdapterStore, Path]:
    if context.adapters is None:
        raise Refusal(403, "adapters cannot be changed: start the server with --adapter-folder")
    return context.adapters


def load_adapter(context: Context, incoming: Incoming) -> Whole:
    """Load an adapter, or replace the one of that name. Running requests end on the old one."""
    store, root = _store(context)
    body = validate(_Load, incoming.body, "parameter")
    if body.lora_name in (
        context.model.public_name,
        *context.model.adapters * (not body.load_inplace),
    ):
        raise RequestError(f"{brief(body.lora_name)} is taken: choose another name", "lora_name")
    try:
        folder = (root / body.lora_path).resolve()
        is_inside = folder.is_relative_to(root) and all(
            file.resolve().is_relative_to(root) for file in folder.iterdir()
        )
    except (OSError, ValueError, RuntimeError):
        is_inside = False
    if not is_inside:
        raise RequestError(
            f"{brief(body.lora_path)} is no folder inside the adapter folder: copy it there",
            "lora_path",
        )
    try:
        store.load_adapter(body.lora_name, folder)
    except LoadError as error:
        raise RequestError(str(error).replace(f"{root}/", ""), "lora_path") from None
    return Whole(f"Success: LoRA adapter '{body.lora_name}' added successfully.")


def unload_adapter(context: Context, incoming: Incoming) -> Whole:
    store, _ = _store(context)
    name = validate(_Unload, incoming.body, "parameter").lora_name
    if name not in context.model.adapters:
        raise Refusal(404, f"there is no adapter {brief(name)}: see /v1/models", "lora_name")
    store.unload_adapter(name)
    return Whole(f"Success: LoRA adapter '{name}' removed successfully.")


_ROUTES = [
    Route("/v1/load_lora_adapter", load_adapter, _Load, str),
    Route("/v1/unload_lora_adapter", unload_adapter, _Unload, str),
]
PROTOCOL = Protocol("Adapters", _ROUTES, calls.error_format, calls.Error)
