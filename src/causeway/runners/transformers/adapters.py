"""Adapters on the torch runner, loaded by PEFT."""

import re
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

import torch

from causeway.base.errors import LoadError, install_hint
from causeway.checkpoint.adapter import Adapter, base_name
from causeway.checkpoint.names import is_of_text, refuse_unused
from causeway.runners.transformers.loading import explained
from causeway.runners.transformers.renaming import under_own_names

try:
    import peft
except ImportError:
    raise LoadError(f"this adapter needs PEFT: {install_hint('torch')}") from None


class Adapters:
    """PEFT runs one adapter at a time. Plain LoRA is applied here, by rows, so they can mix."""

    _peft: Any = None

    def __init__(self, model: Any, adapters: Mapping[int, Adapter]) -> None:
        self._model = model
        self._names: dict[int, str] = {}
        self._hooks: list[Any] = []
        self._spans: list[tuple[str, slice]] = []
        self._active: int | None = None
        self.mix = False
        for number, adapter in adapters.items():
            self.add(number, adapter, alone=list(adapters) == [0])

    def add(self, number: int, adapter: Adapter, alone: bool = False) -> None:
        """If that fails, the model is left as it was."""
        adapter.fetch()
        self._names[number] = f"adapter_{number}"
        try:
            with explained(adapter.folder.name):
                self._load(self._model, adapter, self._names[number], alone)
        except LoadError:
            self.discard(number)
            raise
        self._arrange()

    def discard(self, number: int) -> None:
        name = self._names.pop(number)
        if not self._names:
            self.remove()
        elif name in self._peft.peft_config:
            self._peft.delete_adapter(name)
        self._arrange()

    def _arrange(self) -> None:
        """Decide whether the adapters can share a pass."""
        while self._hooks:
            self._hooks.pop().remove()
        self._active, self.mix = None, False
        if self._peft is None:
            return
        self._peft.eval()
        kinds = (peft.tuners.tuners_utils.BaseTunerLayer, peft.utils.other.AuxiliaryTrainingWrapper)
        layers = {name: one for name, one in self._model.named_modules() if isinstance(one, kinds)}
        is_plain = all(_is_plain(name, layer) for name, layer in layers.items())
        if is_plain and list(self._names) != [0]:
            self.mix = True
            self._peft.base_model.disable_adapter_layers()
            self._hooks = [
                one.register_forward_hook(self._add_low_ranks) for one in layers.values()
            ]
        elif 0 in self._names:
            self.select([(0, 0)])

    def remove(self) -> None:
        """Take them all out of the model again."""
        if self._peft is not None:
            self._peft.base_model.unload()
            vars(self._model).pop("peft_config", None)
        self._peft = None

    def select(self, chunks: Sequence[tuple[int, int]]) -> None:
        """Takes each chunk's adapter and length. Unless adapters `mix`, all have the same one."""
        if self.mix:
            self._spans = []
            first = 0
            for number, run in groupby(chunks, key=lambda chunk: chunk[0]):
                end = first + sum(length for _, length in run)
                self._spans.append((self._names.get(number, ""), slice(first, end)))
                first = end
            # To the last row: an unpaged sequence may have its earlier tokens run again.
            self._spans[-1] = self._spans[-1][0], slice(self._spans[-1][1].start, None)
        elif self._peft is not None and (number := chunks[0][0]) != self._active:
            with torch.inference_mode(False):
                if number in self._names:
                    self._peft.base_model.enable_adapter_layers()
                    self._peft.set_adapter(self._names[number])
                else:
                    self._peft.base_model.disable_adapter_layers()
            self._active = number

    def _add_low_ranks(self, layer: Any, inputs: tuple[torch.Tensor], output: torch.Tensor) -> None:
        for name, rows in self._spans:
            if name in layer.lora_A:
                down = layer.lora_A[name]
                up = layer.lora_B[name]
                change = up(down(inputs[0].flatten(0, -2)[rows].to(down.weight.dtype)))
                output.view(-1, output.shape[-1])[rows] += change * layer.scaling[name]

    def _load(self, model: Any, adapter: Adapter, name: str, alone: bool) -> None:
        with under_own_names(model, adapter) as (path, saved):
            if alone:
                _resize_embeddings(model, saved, adapter.least_vocabulary)
            else:
                _check_leaves_base_alone(model, adapter, saved)
            if self._peft is None:
                self._peft = peft.PeftModel.from_pretrained(model, path, name)
            # Only this way of loading reports the tensors that PEFT found no place for.
            report = self._peft.load_adapter(path, name)
        idle = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
        stray = [base_name(key) for key in report.unexpected_keys]
        has_towers = not all(is_of_text(f"{module}.") for module, _ in model.named_modules())
        stray = [key for key in stray if has_towers or is_of_text(key)]
        stray = [key for key in stray if not any(re.search(one, key) for one in idle)]
        if factors := [key for key in stray if "lora_" in key]:
            raise adapter.misfit(factors[0].replace(f".{name}.", "."))
        refuse_unused(adapter.folder.name, stray)


def _is_plain(name: str, layer: Any) -> bool:
    """True of a LoRA layer that sees every row of the batch, in order."""
    varied = getattr(layer, "lora_variant", None) or any(getattr(layer, "use_dora", {}).values())
    return (
        type(layer) is peft.tuners.lora.Linear
        and not varied
        and any(part.isdigit() for part in name.split("."))  # the head sees only some rows
        and not any(word in name for word in ("expert", "moe"))
    )


def _resize_embeddings(model: Any, saved: Mapping[str, torch.Tensor], least: int) -> None:
    tables = (model.get_input_embeddings(), model.get_output_embeddings())
    names = {f"{name}.weight" for name, module in model.named_modules() if module in tables}
    for key, tensor in saved.items():
        if base_name(key) in names and len(tensor) != len(model.get_input_embeddings().weight):
            model.resize_token_embeddings(len(tensor), mean_resizing=False)
    if least > len(model.get_input_embeddings().weight):
        model.resize_token_embeddings(least)


def _check_leaves_base_alone(
    model: Any, adapter: Adapter, saved: Mapping[str, torch.Tensor]
) -> None:
    """PEFT loads some tensors straight into the base model, which the other adapters share."""
    base = {
        base_name(k).replace(".original_module.", "."): v for k, v in model.state_dict().items()
    }
    own = adapter.config.get("modules_to_save") or []
    if setting := adapter.unshareable_setting():
        raise _cannot_share(adapter, f"may change the base model itself, with {setting}")
    rewrites = adapter.least_vocabulary > len(model.get_input_embeddings().weight)
    for key, tensor in saved.items():
        shared = base.get(base_name(key))
        copied = shared is not None and any(f"{module}." in key for module in own)
        if rewrites or (
            shared is not None
            and (shared.shape != tensor.shape or not (copied or shared.equal(tensor.to(shared))))
        ):
            raise _cannot_share(adapter, f"changes the base model itself, at {key}")


def _cannot_share(adapter: Adapter, reason: str) -> LoadError:
    return LoadError(
        f"the adapter {adapter.folder.name} {reason}, so it cannot share it: "
        "load that adapter as the model, with no others"
    )
