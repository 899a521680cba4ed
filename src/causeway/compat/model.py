"""The object that stands in for a transformers model."""

import functools
import logging
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
import transformers

from causeway.base.errors import RequestError
from causeway.checkpoint.formats import read_tensors
from causeway.compat import forward
from causeway.compat.backing import Backing
from causeway.compat.fallback import Fallback, NeedsTransformers
from causeway.compat.generation import generate
from causeway.compat.peft import AdapterMethods
from causeway.runners.discovery import find_gpu
from causeway.service.service import Service

logger = logging.getLogger("causeway")


def place(device: Any) -> str:
    """A handler that names a GPU runs on what there is."""
    name = ("cpu" if device < 0 else f"cuda:{device}") if isinstance(device, int) else str(device)
    if name != "cpu" and not find_gpu():
        logger.warning("there is no %s here, so the model runs on the CPU", name)
        return "cpu"
    return name


class Model(AdapterMethods, torch.nn.Module):
    """A torch module only so that `torch.compile` and `transformers.pipeline` take it."""

    main_input_name = "input_ids"
    training = False
    hf_device_map: dict[str, int | str]  # set if it was loaded with a device_map
    _return_dict = True
    _classifies = False

    def __init__(self, backing: Backing, generation_config: Any) -> None:
        super().__init__()
        self.training = False
        self._backing = backing
        self._fallback = Fallback(backing)
        self.config = backing.config
        self.generation_config = generation_config
        self.name_or_path = self._service.name

    @property
    def generation_config(self) -> Any:
        return self._backing.generation_config

    @generation_config.setter
    def generation_config(self, config: Any) -> None:
        self._backing.generation_config = config

    def follow_head(self) -> None:
        """Give the config the labels of the head that now answers."""
        service, adapter = self._backing.current()
        if (head := service.head(adapter)) and len(head.labels) != self.config.num_labels:
            self.config.id2label = dict(enumerate(head.labels))
            self.config.label2id = {label: n for n, label in enumerate(head.labels)}

    @property
    def _service(self) -> Service:
        return self._backing.current()[0]

    @property
    def device(self) -> torch.device:
        return getattr(self._service.runner, "device", torch.device("cpu"))

    @property
    def dtype(self) -> torch.dtype:
        state = self._backing.state
        asked = state.options.dtype
        named = state.checkpoint.config.get("torch_dtype") if asked == "auto" else asked
        return getattr(self._service.runner, "dtype", None) or getattr(torch, named or "float32")  # type: ignore[no-any-return]

    def eval(self) -> "Model":
        return self

    def train(self, mode: bool = True) -> "Model":
        if mode:
            raise RequestError("the engine cannot train: use transformers for that")
        return self

    def to(self, *targets: Any, **named: Any) -> "Model":
        """Another device or dtype loads the weights again. Quantised ones keep their format."""
        state = self._backing.state
        changes = {}
        for target in (*targets, *named.values()):
            if isinstance(target, torch.dtype):
                if target != self.dtype and not state.options.quantize:
                    changes["dtype"] = str(target).removeprefix("torch.")
            elif target is not None and not isinstance(target, bool):
                device = torch.device(place(target))
                if device.type != self.device.type or device.index not in (None, self.device.index):
                    changes["device"] = str(device)
        options = state.options.model_validate(dict(state.options) | changes)
        self._backing.apply(replace(state, options=options) if changes else state)
        return self

    def cuda(self, device: Any = None) -> "Model":
        return self.to("cuda" if device is None else device)

    def cpu(self) -> "Model":
        return self.to("cpu")

    def half(self) -> "Model":
        return self.to(torch.float16)

    def bfloat16(self) -> "Model":
        return self.to(torch.bfloat16)

    def float(self) -> "Model":
        return self.to(torch.float32)

    def num_parameters(self, only_trainable: bool = False) -> int:
        tensors = read_tensors(self._backing.state.checkpoint.base).values()
        return 0 if only_trainable else sum(math.prod(tensor.shape) for tensor in tensors)

    def get_memory_footprint(self) -> int:
        return sum(loaded.size for loaded in self._service.loaded_weights)

    def named_parameters(self, *_: Any, **__: Any) -> Iterator[tuple[str, torch.nn.Parameter]]:
        """One stand-in, which has the model's device, dtype and size but none of its values."""
        if self._fallback.has_taken_over:
            yield from self._take_over("").named_parameters()
            return
        value = torch.full((), math.nan, dtype=self.dtype, device=self.device)
        yield "weights", torch.nn.Parameter(value.expand(self._size), requires_grad=False)

    def named_buffers(self, *_: Any, **__: Any) -> Iterator[tuple[str, torch.Tensor]]:
        return iter(())

    @functools.cached_property
    def _size(self) -> int:
        return self.num_parameters()

    def get_input_embeddings(self) -> torch.nn.Embedding:
        """Return one that has the right shape, and looks tokens up in the fallback's."""
        text = self.config.get_text_config()
        table: Any = torch.nn.Embedding(text.vocab_size, text.hidden_size, device="meta")
        own = self._fallback.call
        table.forward = lambda ids: own("inputs_embeds", "get_input_embeddings")(ids).detach()
        return table  # type: ignore[no-any-return]

    def resize_token_embeddings(
        self, new_num_tokens: int | None = None, pad_to_multiple_of: int | None = None, **_: Any
    ) -> torch.nn.Embedding:
        """It takes effect at the next use, as an adapter with its own embeddings often follows."""
        text = self.config.get_text_config()
        rows = new_num_tokens or text.vocab_size
        rows += -rows % (pad_to_multiple_of or 1)
        if rows != text.vocab_size:
            text.vocab_size = rows
            state = self._backing.state
            self._backing.state = replace(
                state, checkpoint=state.checkpoint.edited(vocabulary=rows)
            )
        return self.get_input_embeddings()

    def can_generate(self) -> bool:
        return not self._classifies

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def generate(
        self, inputs: torch.Tensor | None = None, generation_config: Any = None, **arguments: Any
    ) -> Any:
        given = arguments.pop("input_ids", None)
        ids = given if inputs is None else inputs
        try:
            self._check_in_charge()
            return generate(self._backing, self._fallback, ids, generation_config, arguments)
        except NeedsTransformers as lack:
            return self._fallback.call(str(lack), "generate", ids, generation_config, **arguments)

    def _check_in_charge(self) -> None:
        if self._fallback.has_taken_over:
            raise NeedsTransformers

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(
        self,
        input_ids: torch.Tensor | None = None,
        attention_mask: torch.Tensor | None = None,
        labels: torch.Tensor | None = None,
        return_dict: bool | None = None,
        use_cache: bool | None = None,
        **others: Any,
    ) -> Any:
        """Logits [batch, length, vocabulary] in float32, which are zero where a row is padded."""
        backing, fallback = self._backing, self._fallback
        try:
            self._check_in_charge()
            if self._classifies and labels is None:
                output = forward.classify(backing, input_ids, attention_mask, others)
            elif self._classifies:
                raise NeedsTransformers("labels")
            else:
                output = forward.run(backing, fallback, input_ids, attention_mask, labels, others)
        except NeedsTransformers as lack:
            if self._classifies:
                raise RequestError(
                    f"a classifier on the engine gives only logits, and cannot take {lack}: "
                    "import its class from transformers"
                ) from None
            others |= {"attention_mask": attention_mask, "labels": labels, "use_cache": use_cache}
            output = fallback.call(str(lack), "__call__", input_ids, **others, return_dict=True)
        as_dict = self._return_dict if return_dict is None else return_dict
        return output if as_dict else output.to_tuple()

    forward = __call__

    compute_transition_scores = transformers.GenerationMixin.compute_transition_scores

    def _do_nothing(self, *_: Any, **__: Any) -> None:
        """For calls that concern only training, or that the engine has no need of."""

    tie_weights = gradient_checkpointing_disable = gradient_checkpointing_enable = _do_nothing
    enable_input_require_grads = merge_adapter = _do_nothing

    def _take_over(self, reason: str) -> Any:
        """From now on transformers' model answers, and its layers are this one's."""
        theirs = self._fallback.take_over(reason)
        vars(self)["_modules"] = theirs._modules
        return theirs

    def named_modules(self, *given: Any, **named: Any) -> Any:
        return self._take_over("the layers").named_modules(*given, **named)

    def state_dict(self, *given: Any, **named: Any) -> Any:
        return self._take_over("state_dict").state_dict(*given, **named)

    def load_state_dict(self, *given: Any, **named: Any) -> Any:
        return self._take_over("load_state_dict").load_state_dict(*given, **named)

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, torch.nn.Module | torch.nn.Parameter) or name == "peft_config":
            setattr(self._take_over(name), name, value)
        else:
            super().__setattr__(name, value)

    def __getattr__(self, name: str) -> Any:
        """Whatever else transformers' model has comes from the fallback."""
        fallback = vars(self).get("_fallback")
        if fallback and fallback.has_taken_over:
            return getattr(self._take_over(name), name)
        if not fallback or name.startswith("_") or not hasattr(fallback.empty, name):
            raise AttributeError(f"the model has no {name}")
        value = getattr(fallback.empty, name)
        if isinstance(value, torch.nn.Module | torch.Tensor):
            return getattr(self._take_over(name), name)
        if not callable(value):
            return value
        if hasattr(transformers.PreTrainedModel, name):  # it may change the model
            return lambda *given, **named: getattr(self._take_over(name), name)(*given, **named)
        return functools.partial(fallback.call, name, name)
