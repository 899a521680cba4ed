"""PEFT's config, and the methods that PEFT and transformers give a model for its adapters."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, TypeVar

from causeway.base.errors import LoadError, must_be, unknown
from causeway.checkpoint.adapter import Adapter
from causeway.checkpoint.folder import Folder
from causeway.compat.arguments import drop_inert, find_folder, require_safetensors
from causeway.compat.backing import Backing

M = TypeVar("M", bound="AdapterMethods")

# Handlers repeat these for an adapter. It takes its base's device and precision, as in PEFT.
_OF_THE_BASE = (
    *("device_map", "max_memory", "torch_dtype", "dtype", "trust_remote_code", "config"),
    *("quantization_config", "load_in_4bit", "load_in_8bit", "is_trainable"),
)


class NotAnAdapterError(LoadError, ValueError):
    """Handlers tell a model from an adapter by PEFT's ValueError."""


def read_adapter(folder: Folder) -> Adapter:
    try:
        return Adapter.read(folder)
    except LoadError as error:
        raise NotAnAdapterError(str(error)) from None


class PeftConfig(SimpleNamespace):
    """The keys of adapter_config.json, as attributes."""

    @classmethod
    def from_pretrained(
        cls, pretrained_model_name_or_path: str | os.PathLike[str], **arguments: Any
    ) -> "PeftConfig":
        return cls(**_find_adapter(pretrained_model_name_or_path, arguments).config)

    def to_dict(self) -> dict[str, Any]:
        return dict(vars(self))


def _find_adapter(
    name: str | os.PathLike[str], arguments: dict[str, Any], base: Folder | None = None
) -> Adapter:
    drop_inert(arguments)
    folder = find_folder(name, arguments, base.hub if base else None)
    if arguments.pop("use_safetensors", None):
        require_safetensors(folder, "adapter_model")
    if stray := arguments.keys() - set(_OF_THE_BASE):
        raise LoadError(unknown("argument", min(stray), ["adapter_name", "revision", "subfolder"]))
    return read_adapter(folder)


class AdapterMethods:
    _backing: Backing
    _wrapped = False  # by PeftModel, whose `load_adapter` does not make the new one active

    def load_adapter(
        self, model_id: str | os.PathLike[str], adapter_name: str | None = None, **arguments: Any
    ) -> None:
        state = self._backing.state
        if state.merged:
            raise LoadError(
                "the engine cannot put an adapter on top of a merged one: "
                "merge the first with PEFT, save that model, and load it as the base"
            )
        name = adapter_name or "default"
        adapter = _find_adapter(model_id, arguments, state.checkpoint.base)
        active = state.active if self._wrapped and state.active else name
        self._backing.apply(
            replace(state, adapters=state.adapters | {name: adapter}, active=active)
        )

    def set_adapter(self, adapter_name: str | list[str]) -> None:
        state = self._backing.state
        names = [adapter_name] if isinstance(adapter_name, str) else list(adapter_name)
        if len(names) != 1 or names[0] not in state.adapters:
            loaded = ", ".join(state.adapters) or "none"
            raise must_be("adapter_name", f"one of those loaded ({loaded})", adapter_name)
        self._backing.apply(replace(state, active=names[0]))

    def delete_adapter(self, adapter_name: str | list[str]) -> None:
        """If it was the active one, the first of the others becomes that, as in PEFT."""
        state = self._backing.state
        names = {adapter_name} if isinstance(adapter_name, str) else set(adapter_name)
        if not names <= state.adapters.keys() or (state.merged and state.active in names):
            raise must_be("adapter_name", "a loaded adapter that is not merged", adapter_name)
        kept = {name: one for name, one in state.adapters.items() if name not in names}
        active = state.active if state.active in kept else next(iter(kept), None)
        self._backing.apply(replace(state, adapters=kept, active=active))

    @property
    def active_adapter(self) -> str | None:
        return self._backing.state.active

    @property
    def peft_config(self) -> dict[str, PeftConfig]:
        state = self._backing.state
        if state.merged or not state.adapters:
            raise AttributeError("peft_config")
        return {name: PeftConfig(**adapter.config) for name, adapter in state.adapters.items()}

    def disable_adapters(self) -> None:
        self._backing.apply(replace(self._backing.state, enabled=False))

    def enable_adapters(self) -> None:
        self._backing.apply(replace(self._backing.state, enabled=True))

    @contextlib.contextmanager
    def disable_adapter(self) -> Iterator[None]:
        was_enabled = self._backing.state.enabled
        self.disable_adapters()
        try:
            yield
        finally:
            self._backing.apply(replace(self._backing.state, enabled=was_enabled))

    def merge_and_unload(self: M, *_: Any, **__: Any) -> M:
        """The active adapter stays on for good. Its arguments concern only a real merge."""
        self._backing.apply(replace(self._backing.state, merged=True))
        return self

    def unload(self: M) -> M:
        if not (state := self._backing.state).merged:
            self._backing.apply(replace(state, adapters={}, active=None))
        return self

    def get_base_model(self: M) -> M:
        """As in PEFT, it still has the adapters in it."""
        return self
