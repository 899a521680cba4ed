"""config.json, in the spelling of either transformers 4 or 5."""

from collections.abc import Mapping
from typing import Any

from causeway.base.errors import LoadError, brief
from causeway.checkpoint.folder import GGUF, Folder

FULL = "full_attention"
SLIDING = "sliding_attention"


def read_config(folder: Folder, overrides: Mapping[str, Any] | None = None) -> dict[str, Any]:
    if not folder.has("config.json"):
        raise LoadError(_why_no_config(folder))
    return in_old_spelling({**folder.read_json("config.json"), **(overrides or {})})


def _why_no_config(folder: Folder) -> str:
    saved = [path.parent for path in folder.path.glob("checkpoint-*/*config.json")]
    if names := sorted({path.name for path in saved}, key=lambda name: (len(name), name)):
        return (
            f"{folder.name} is a Trainer's output folder, with {', '.join(names[-5:])}: "
            f"give one of those, such as {folder.path / names[-1]}"
        )
    if any(folder.path.glob("*.gguf")) or (folder.on_hub and "gguf" in folder.name.lower()):
        return f"{folder.name} is {GGUF}"
    return f"{folder.name} has no config.json: give a folder that `save_pretrained` wrote"


def in_old_spelling(config: Mapping[str, Any]) -> dict[str, Any]:
    """Rewrite what transformers 5 names differently. Both versions read the result."""
    old = {
        key: in_old_spelling(value) if key == "text_config" and value else value
        for key, value in config.items()
    }
    if old.get("dtype"):
        old["torch_dtype"] = old.pop("dtype")
    rope = old.pop("rope_parameters", None)
    if not rope:
        return old
    if not isinstance(rope, dict):
        raise LoadError(f"rope_parameters in config.json must be an object, got {brief(rope)}")
    if FULL in rope or SLIDING in rope:
        local = {"rope_type": "default", **(rope.get(SLIDING) or {})}
        theta = local.pop("rope_theta", None)
        if old.get("model_type") != "gemma3_text" or local != {"rope_type": "default"}:
            return {**old, "rope_parameters": rope}  # transformers 4 has no keys for this
        if theta:
            old["rope_local_base_freq"] = theta
        rope = rope.get(FULL) or {}
    scaling = dict(rope)
    for key in ("rope_theta", "partial_rotary_factor"):
        if key in scaling:
            old[key] = scaling.pop(key)
    if (
        scaling.get("rope_type", scaling.get("type", "default")) != "default"
        or "mrope_section" in scaling
    ):
        old["rope_scaling"] = old.get("rope_scaling") or scaling
    elif old.get("model_type") == "gpt_oss":  # whose default is YaRN
        old.setdefault("rope_scaling", None)
    return old


def _rope_scaling(config: Mapping[str, Any]) -> tuple[str, Mapping[str, Any]]:
    scaling = (config.get("text_config") or config).get("rope_scaling") or {}
    return str(scaling.get("rope_type", scaling.get("type"))), scaling


def _original_length(config: Mapping[str, Any]) -> int | None:
    """Return the context before RoPE scaling. A top-level key overrules the scaling's own."""
    key = "original_max_position_embeddings"
    return (config.get("text_config") or config).get(key) or _rope_scaling(config)[1].get(key)


def context_length(config: Mapping[str, Any], stated: int) -> int:
    """Scaling is often added to a config by hand, leaving `max_position_embeddings` as it was."""
    kind, scaling = _rope_scaling(config)
    if kind not in ("yarn", "dynamic"):
        return stated
    original = _original_length(config) or stated
    return max(stated, int(original * (scaling.get("factor") or 1)))


def static_rope_length(config: Mapping[str, Any]) -> int | None:
    """Past this length, dynamic and LongRoPE scaling change every position's frequencies."""
    kind, _ = _rope_scaling(config)
    text = config.get("text_config") or config
    if kind not in ("dynamic", "longrope", "su"):
        return None
    original = None if kind == "dynamic" else _original_length(config)
    return int(original or text.get("max_position_embeddings", 2048))
