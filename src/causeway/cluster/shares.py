"""An engine's share of a cluster: what to ask Ray for, and how to keep within what it grants."""

import logging
import os
from collections.abc import Mapping
from typing import Any

import ray

from causeway.base.errors import LoadError
from causeway.base.machine import usable_cores
from causeway.base.options import Options

logger = logging.getLogger("causeway")


def _nodes() -> list[dict[str, float]]:
    """The resources of each that could run an engine."""
    alive = [node for node in ray.nodes() if node["Alive"]] if ray.is_initialized() else []
    return [node["Resources"] for node in alive if node["Resources"].get("CPU", 0) >= 1]


def wanted_share(options: Options) -> dict[str, Any]:
    """A GPU if there are any to use; else `threads` CPUs, by default all of the smallest node's."""
    nodes = _nodes()
    may_use_gpu = options.device == "auto" and options.runner != "native"
    has_gpu = any(node.get("GPU") for node in nodes)
    gpus = int(options.device.startswith("cuda") or (may_use_gpu and has_gpu))
    cpus = options.threads or gpus or int(min((node["CPU"] for node in nodes), default=0))
    if not cpus:
        raise LoadError("no node's size is known yet: set threads to the CPUs for each engine")
    fits = any(node["CPU"] >= cpus and node.get("GPU", 0) >= gpus for node in nodes)
    if ray.is_initialized() and not fits:
        logger.warning(
            "waiting for a node with %d CPUs and %d GPUs: add one, or change threads or device",
            cpus,
            gpus,
        )
    return {"num_cpus": cpus, "num_gpus": gpus}


def how_many(share: Mapping[str, int]) -> int:
    """Of these shares the cluster has room for, when nothing else runs."""
    kind, each = ("GPU", share["num_gpus"]) if share["num_gpus"] else ("CPU", share["num_cpus"])
    return sum(int(node.get(kind, 0)) // each for node in _nodes())


def within_share(options: Mapping[str, Any]) -> dict[str, Any]:
    """On a worker: the options, held to what Ray has granted it. A GPU is all its own."""
    granted = ray.get_runtime_context().get_assigned_resources()
    fitted = {"threads": max(1, min(int(granted.get("CPU", 0)), usable_cores()))}
    on_cpu = not granted.get("GPU") and options.get("device", "auto") == "auto"
    return {"replicas": 1, **options, **fitted, **({"device": "cpu"} if on_cpu else {})}


def from_anywhere(name: Any) -> Any:
    """A path of this machine's in full, since a worker has another working directory."""
    return os.path.abspath(name) if isinstance(name, str) and os.path.exists(name) else name


def for_workers(options: Options) -> dict[str, Any]:
    """The options that were set here, by argument or by variable."""
    chosen = options.model_dump(exclude_unset=True)
    for name in chosen.keys() & {"base_model", "chat_template", "draft_model", "tokenizer"}:
        chosen[name] = from_anywhere(chosen[name])
    if options.adapters:
        chosen["adapters"] = [
            f"{name}={from_anywhere(at)}" for name, at in options.adapters.items()
        ]
    return chosen
