"""A checkpoint's config as a family reads it, noting what is left unread."""

import re
from collections.abc import Mapping
from typing import Any

from causeway.base.errors import LoadError, UnsupportedError, brief

_ACTIVATIONS = {
    "silu": "SILU",
    "swish": "SILU",
    "gelu": "GELU",
    "gelu_new": "GELU_TANH",
    "gelu_fast": "GELU_TANH",
    "gelu_pytorch_tanh": "GELU_TANH",
    "relu": "RELU",
}

# Training tools leave many unrelated keys in config.json. A key with one of these words is taken to
# change the mathematics, so if it is set and no family read it, the checkpoint is declined.
_MATHEMATICAL = re.compile(
    "rope|rotary|alibi|window|att(entio)?n|scal(e|ing)|cap(ping)?$|clip|multiplier|norm|bias"
    "|expert|quantization|activation|layer_types|per_layer|residual|head_dim"
)
_HARMLESS = re.compile(
    "drop|^summary_|^output_|implementation|flash|upcast|initializer|^loss|^_|^guidance_scale"
    "|init_scale|renormalize|sequence_bias|^attn_factor$"
)


class Settings:
    def __init__(self, config: Mapping[str, Any]) -> None:
        self._config = config
        self._defaults: dict[str, Any] = {}
        self._read: set[str] = set()

    def assume(self, **defaults: Any) -> None:
        """Set transformers' defaults for absent keys. An earlier call's default is kept."""
        self._defaults = defaults | self._defaults

    def get(self, key: str) -> Any:
        self._read.add(key)
        return self._config.get(key, self._defaults.get(key))

    def size(self, key: str, otherwise: int | None = None) -> int:
        value = self.get(key)
        value = otherwise if value is None else value
        if not isinstance(value, int) or not 0 < value < 2**31:
            raise LoadError(
                f"{key} in config.json must be a whole number above 0, got {brief(value)}"
            )
        return value

    def number(self, key: str, otherwise: float | None = None) -> float:
        value = self.get(key)
        value = otherwise if value is None else value
        if not isinstance(value, int | float):
            raise LoadError(f"{key} in config.json must be a number, got {brief(value)}")
        return float(value)

    def activation(self, key: str) -> str:
        if self.get(key) not in _ACTIVATIONS:
            raise self.unsupported(key)
        return _ACTIVATIONS[self.get(key)]

    def require(self, key: str, value: object) -> None:
        """Refuse any other value than this."""
        if self.get(key) not in (None, value):
            raise self.unsupported(key)

    def unsupported(self, key: str) -> UnsupportedError:
        return UnsupportedError(f"its config sets {key} to {brief(self.get(key))}")

    def check_all_read(self) -> None:
        for key, value in self._config.items():
            unread = value and key not in self._read
            if unread and _MATHEMATICAL.search(key) and not _HARMLESS.search(key):
                raise self.unsupported(key)
