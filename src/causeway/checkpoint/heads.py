"""The trained head of a classifier or a reward model: a matrix over the last hidden state."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from causeway.base.errors import LoadError
from causeway.checkpoint.checkpoint import Checkpoint
from causeway.checkpoint.formats.quantized import read_weights
from causeway.checkpoint.names import SCORE, refuse_unused, short_name
from causeway.checkpoint.pooling import Floats

Activation = Literal["softmax", "sigmoid", "none"]


@dataclass(frozen=True)
class Head:
    weight: Floats  # [labels, width]
    bias: Floats | float
    labels: list[str]
    activation: Activation
    padding: int | None  # a token that is passed over at the end of a text

    @classmethod
    def read(cls, checkpoint: Checkpoint, adapter_number: int) -> "Head | None":
        """Return the head that answers under an adapter: its own, or else the base's."""
        adapter = checkpoint.adapters.get(adapter_number)
        if not (checkpoint.is_classifier or (adapter and adapter.is_classifier)):
            return None
        config, name = dict(checkpoint.config), (adapter or checkpoint).folder.name
        stored = read_weights(checkpoint.base, config, True) if checkpoint.is_classifier else {}
        tensors = {short_name(key): tensor for key, tensor in stored.items()}
        if adapter:
            tensors |= adapter.head_tensors()
            config |= adapter.folder.read_json("config.json")
        own = {k.removeprefix(SCORE): v.floats() for k, v in tensors.items() if k.startswith(SCORE)}
        if "weight" not in own:
            raise LoadError(f"{name} is a classifier with no score.weight: save it with its head")
        weight, bias = own.pop("weight"), own.pop("bias", 0.0)
        if adapter and "lora_A.weight" in own:
            down, up = own.pop("lora_A.weight"), own.pop("lora_B.weight")
            weight = weight + up @ down * adapter.scale("score", len(down))
        refuse_unused(name, (SCORE + key for key in own))
        named = {int(key): str(label) for key, label in (config.get("id2label") or {}).items()}
        named = named if len(named) == len(weight) else {}
        labels = [named.get(n, f"LABEL_{n}") for n in range(len(weight))]
        problem = config.get("problem_type")
        activation: Activation = "softmax"
        if problem == "regression":
            activation = "none"
        elif problem == "multi_label_classification" or len(labels) == 1:
            activation = "sigmoid"
        padding = (config.get("text_config") or config).get("pad_token_id")
        return cls(weight, bias, labels, activation, padding)

    def logits(self, hidden: Floats) -> Floats:
        return np.asarray(hidden @ self.weight.T + self.bias, np.float32)

    def scores(self, logits: Floats, activation: Activation | None = None) -> list[float]:
        x = logits.astype(np.float64)
        match activation or self.activation:
            case "softmax":
                x = np.exp(x - np.logaddexp.reduce(x))
            case "sigmoid":
                x = np.exp(-np.logaddexp(0, -x))
        return list(x.tolist())
