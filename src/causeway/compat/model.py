"""The object that stands in for a transformers model."""

import logging
from typing import Any, NoReturn

import torch
from transformers import GenerationConfig
from transformers.modeling_outputs import CausalLMOutputWithPast

from causeway.base.errors import RequestError
from causeway.compat.generation import generate, unpadded
from causeway.runners.discovery import find_gpu
from causeway.runners.transformers.loading import load_config
from causeway.service.parameters import Parameters
from causeway.service.request import Request
from causeway.service.service import Service

logger = logging.getLogger("causeway")

_IGNORED_LABEL = -100


def place(device: Any) -> str:
    """A handler that names a GPU runs on what there is."""
    name = ("cpu" if device < 0 else f"cuda:{device}") if isinstance(device, int) else str(device)
    if name != "cpu" and not find_gpu():
        logger.warning("there is no %s here, so the model runs on the CPU", name)
        return "cpu"
    return name


class Model:
    training = False

    def __init__(self, service: Service, return_dict: bool) -> None:
        self._service = service
        self._return_dict = return_dict
        checkpoint = service.checkpoint
        options = service.options
        self.name_or_path = service.name
        self.config = load_config(checkpoint, options)
        stored = checkpoint.generation_config()
        self.generation_config: Any = (
            GenerationConfig.from_dict(stored)
            if stored
            else GenerationConfig.from_model_config(self.config)
        )
        self.device: torch.device = getattr(service.runner, "device", torch.device("cpu"))
        named = checkpoint.config.get("torch_dtype") if options.dtype == "auto" else options.dtype
        stored_dtype = getattr(torch, named or "float32")
        self.dtype: torch.dtype = getattr(service.runner, "dtype", stored_dtype)

    def eval(self) -> "Model":
        return self

    def to(self, *targets: Any, **named: Any) -> "Model":
        """The model is placed already. Another device or dtype must be asked for at load."""
        for target in (*targets, *named.values()):
            if isinstance(target, torch.dtype) and target != self.dtype:
                raise RequestError(
                    f"the model is loaded in {self.dtype}: give from_pretrained dtype={target}"
                )
            if (
                not isinstance(target, torch.dtype | bool)
                and torch.device(place(target)).type != self.device.type
            ):
                raise RequestError(
                    f"the model is on {self.device}: give from_pretrained device_map='{target}'"
                )
        return self

    def cuda(self) -> "Model":
        return self.to("cuda")

    def generate(
        self, inputs: torch.Tensor | None = None, generation_config: Any = None, **arguments: Any
    ) -> Any:
        given = arguments.pop("input_ids", None)
        return generate(
            self._service,
            given if inputs is None else inputs,
            self.generation_config,
            generation_config,
            arguments,
        )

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
        rows, mask = unpadded(input_ids, attention_mask, others)
        assert input_ids is not None
        scored = Parameters(max_new_tokens=0, decoder_input_details=True)
        completions = self._service.prepare(Request(rows, scored, keep_logits=True)).completions()
        logits = torch.zeros(*mask.shape, self._service.capacity.vocabulary)
        for row, completion in enumerate(completions):
            logits[row, mask[row]] = torch.from_numpy(completion.raise_error().logits)
        fields: dict[str, Any] = {"logits": (logits := logits.to(input_ids.device))}
        if labels is not None:
            predicted = logits[:, :-1].flatten(0, 1)
            wanted = labels[:, 1:].flatten().to(logits.device)
            fields["loss"] = torch.nn.functional.cross_entropy(
                predicted, wanted, ignore_index=_IGNORED_LABEL
            )
        output = CausalLMOutputWithPast(**fields)
        return (
            output
            if (self._return_dict if return_dict is None else return_dict)
            else output.to_tuple()
        )

    forward = __call__

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"Causeway's model has no {name}, since it is not a torch module: for layers or "
            "training use transformers, and for an adapter give its folder to from_pretrained"
        )
