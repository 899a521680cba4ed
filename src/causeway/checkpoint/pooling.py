"""How a checkpoint's sentence-transformers files say that a text becomes an embedding."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from causeway.base.errors import RequestError, brief
from causeway.checkpoint.folder import Folder
from causeway.checkpoint.formats import read_tensors

Floats = NDArray[np.float32]
Layer = Callable[[Floats], Floats]  # from [texts, inputs] to [texts, outputs]

MODULES = "modules.json"
_TRANSFORMER = "sentence_bert_config.json"
# By the ends of the keys that older files switch them on with, in the order they are joined in.
_MODES = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
_ACTIVATIONS: dict[str, Layer] = {
    "Identity": lambda x: x,
    "Tanh": np.tanh,
    "ReLU": lambda x: x.clip(0),
    "Sigmoid": lambda x: (1 + np.tanh(x / 2)) / 2,
    "SiLU": lambda x: x * (1 + np.tanh(x / 2)) / 2,
    "GELU": lambda x: x * (1 + np.vectorize(math.erf, "f")(x / math.sqrt(2))) / 2,
}
# Keys of the Transformer module that must have this value, if they are there.
_REQUIRED = {"transformer_task": "feature-extraction", "module_output_name": "token_embeddings"}
# Keys that are read below, or that concern only speed or `encode_query` and `encode_document`.
_UNDERSTOOD = {
    *("max_seq_length", "do_lower_case", "modality_config", "processing_kwargs"),
    *("unpad_inputs", "query_length", "document_length"),
}


def normalized(vectors: Floats) -> Floats:
    return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12))


@dataclass(frozen=True)
class Pooling:
    """The defaults are for a checkpoint that has no such files."""

    modes: tuple[str, ...] = ("lasttoken",)
    layers: tuple[Layer, ...] = ()  # that follow the pooling, but for a last normalisation
    normalize: bool = False
    dimensions: int | None = None  # that are kept, after the normalisation
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    pools_prompt: bool = True
    lower_case: bool = False
    template_variables: Mapping[str, Any] | None = None  # if a text goes through the chat template
    longest: int | None = None  # tokens, beyond which a text is cut
    keeps_start: bool = False  # of a text that is cut

    @classmethod
    def read(cls, folder: Folder, config: Mapping[str, Any]) -> "Pooling":
        """`config` is the model's config.json."""
        if not folder.has(MODULES):
            return cls()
        listed = folder.read_json(MODULES, list)
        modules = [(module["type"].rpartition(".")[2], module["path"]) for module in listed]
        modules = [module for module in modules if module[0] != "Dropout"]
        if [kind for kind, _ in modules[:2]] != ["Transformer", "Pooling"]:
            raise _unsupported(f"the modules {brief([kind for kind, _ in modules])}")
        is_normalized = modules[-1][0] == "Normalize"
        later = modules[2 : len(modules) - is_normalized]
        pooling = _module_config(folder, modules[1][1])
        named = pooling.get("pooling_mode") or [
            mode for key, mode in _MODES.items() if pooling.get(f"pooling_mode_{key}")
        ]
        modes = (named,) if isinstance(named, str) else tuple(named)
        if not modes or not set(modes) <= set(_MODES.values()):
            raise _unsupported(f"the pooling {brief(modes)}")
        settings = folder.read_json("config_sentence_transformers.json")
        prompts = settings.get("prompts") or {}
        return cls(
            modes,
            tuple(_layer(folder, *module) for module in later),
            is_normalized,
            settings.get("truncate_dim"),
            prompts,
            prompts.get(settings.get("default_prompt_name")) or "",
            pooling.get("include_prompt") is not False,
            **_tokenizing(folder, config.get("text_config") or config),
        )


def _tokenizing(folder: Folder, config: Mapping[str, Any]) -> dict[str, Any]:
    settings = folder.read_json(_TRANSFORMER)
    for key, value in settings.items():
        if value and key not in _UNDERSTOOD and value != _REQUIRED.get(key):
            raise _unsupported(f"{key}={brief(value)} in {_TRANSFORMER}")
    processing = dict(settings.get("processing_kwargs") or {})
    variables = {"add_generation_prompt": False, **processing.pop("chat_template", {})}
    text = dict(processing.pop("text", {}))
    stated = text.pop("max_length", None) or settings.get("max_seq_length")
    if text.keys() - {"padding", "padding_side"} or processing.get("common"):
        raise _unsupported(f"the processing_kwargs in {_TRANSFORMER}")
    tokenizer = folder.read_json("tokenizer_config.json")
    limits = (tokenizer.get("model_max_length"), config.get("max_position_embeddings"))
    return {
        "lower_case": bool(settings.get("do_lower_case")),
        "template_variables": variables
        if "message" in settings.get("modality_config", ())
        else None,
        "longest": stated or min((int(limit) for limit in limits if limit), default=None),
        "keeps_start": tokenizer.get("truncation_side") != "left",
    }


def _module_config(folder: Folder, path: str) -> dict[str, Any]:
    folder.fetch_folder(path)
    if not folder.has(f"{path}/config.json"):
        raise RequestError(f"this checkpoint's embeddings need {path}/config.json: restore it")
    return dict(folder.read_json(f"{path}/config.json"))


def _layer(folder: Folder, kind: str, path: str) -> Layer:
    if kind == "Normalize":
        return normalized
    if kind != "Dense":
        raise _unsupported(f"a {kind} module")
    config = _module_config(folder, path)
    activation = str(config.get("activation_function", "Tanh")).rpartition(".")[2]
    names = {config.get(f"module_{side}_name") for side in ("input", "output")}
    if activation not in _ACTIVATIONS or names - {None, "sentence_embedding"}:
        raise _unsupported(f"the Dense module of {path}")
    stored = read_tensors(replace(folder, path=folder.path / path, commit=None))
    weights = {name: tensor.floats() for name, tensor in stored.items()}

    def dense(x: Floats) -> Floats:
        y = _ACTIVATIONS[activation](x @ weights["linear.weight"].T + weights.get("linear.bias", 0))
        if not config.get("use_residual"):
            return y
        return y + (x @ weights["residual.weight"].T if "residual.weight" in weights else x)

    return dense


def _unsupported(what: str) -> RequestError:
    return RequestError(
        f"this checkpoint's embeddings need {what}, which Causeway lacks: use sentence-transformers"
    )
