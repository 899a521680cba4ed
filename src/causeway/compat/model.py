"""The object that stands in for a transformers model."""

import functools
import logging
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NoReturn

import torch

from causeway.base.errors import RequestError
from causeway.checkpoint.formats import read_tensors
from causeway.compat import forward
from causeway.compat.backing import Backing
from causeway.compat.generation import generate
from causeway.compat.peft import AdapterMethods
from causeway.runners.discovery import find_gpu
from causeway.service.service import Service

logger = logging.getLogger("causeway")

_NO_LAYERS = (
    "for layers or training use transformers, and for adapters import PeftModel from causeway"
)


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

    def __init__(self, backing: Backing, generation_config: Any) -> None:
        super().__init__()
        self.training = False
        self._backing = backing
        self.config = backing.config
        self.generation_config = generation_config
        self.name_or_path = self._service.name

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
        return getattr(self._service.runner, "dtype", getattr(torch, named or "float32"))  # type: ignore[no-any-return]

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
        value = torch.full((), math.nan, dtype=self.dtype, device=self.device)
        yield "weights", torch.nn.Parameter(value.expand(self._size), requires_grad=False)

    def named_buffers(self, *_: Any, **__: Any) -> Iterator[tuple[str, torch.Tensor]]:
        return iter(())

    @functools.cached_property
    def _size(self) -> int:
        return self.num_parameters()

    def get_input_embeddings(self) -> torch.nn.Embedding:
        """Its shape alone."""
        text = self.config.get_text_config()
        return torch.nn.Embedding(text.vocab_size, text.hidden_size, device="meta")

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
        return True

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def generate(
        self, inputs: torch.Tensor | None = None, generation_config: Any = None, **arguments: Any
    ) -> Any:
        given = arguments.pop("input_ids", None)
        ids = given if inputs is None else inputs
        return generate(self._backing, ids, self.generation_config, generation_config, arguments)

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
        output = forward.run(self._backing, input_ids, attention_mask, labels, others)
        as_dict = self._return_dict if return_dict is None else return_dict
        return output if as_dict else output.to_tuple()

    forward = __call__

    def compute_transition_scores(
        self, sequences: torch.Tensor, scores: Any, normalize_logits: bool = False
    ) -> torch.Tensor:
        """Each new token's score, from `generate`'s: [batch, new tokens]."""
        steps = torch.stack(scores, 1)
        steps = steps.log_softmax(2) if normalize_logits else steps
        return steps.gather(2, sequences[:, -len(scores) :, None])[:, :, 0]

    def _do_nothing(self, *_: Any, **__: Any) -> None:
        """For calls that concern only training, or that the engine has no need of."""

    tie_weights = gradient_checkpointing_disable = gradient_checkpointing_enable = _do_nothing
    enable_input_require_grads = merge_adapter = _do_nothing

    def _refuse_layers(self, *_: Any, **__: Any) -> NoReturn:
        raise RequestError(f"Causeway's model has no layers to go through: {_NO_LAYERS}")

    named_modules = state_dict = load_state_dict = _refuse_layers

    def __getattr__(self, name: str) -> NoReturn:
        instead = _NO_LAYERS
        if "chat" in name:
            instead = (
                "the engine calls no method of a checkpoint's own code, "
                "so give generate the ids from tokenizer.apply_chat_template"
            )
        raise AttributeError(f"Causeway's model has no {name}: {instead}")
