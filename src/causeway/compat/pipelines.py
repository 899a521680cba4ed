"""transformers' own pipelines over the engine. The inputs of one call share its batches."""

import functools
import os
import pkgutil
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import transformers
from transformers.pipelines import check_task

from causeway.base.errors import LoadError
from causeway.compat.generation import SEED, draw_seed
from causeway.compat.loading import is_served, load
from causeway.compat.model import Model

_TASKS = ("text-generation", "text-classification", "image-text-to-text")
_LOADING = (
    *("torch_dtype", "dtype", "device_map", "trust_remote_code", "revision", "token"),
    *("use_auth_token", "config"),
)
_AT_ONCE = 64
_IS_V4 = transformers.__version__.startswith("4.")


class _OnTheEngine:
    def check_model_type(self, *_: Any) -> None:
        """The model stands in for whichever class the task wants."""

    def _sanitize_parameters(self, **given: Any) -> Any:
        given.pop("padding", None)  # each input is tokenised alone
        if stop := given.pop("stop_sequence", None):  # transformers would stop at any of its tokens
            others = given.get("stop_strings") or []
            given["stop_strings"] = [stop, *([others] if isinstance(others, str) else others)]
        return super()._sanitize_parameters(**given)  # type: ignore[misc]

    def get_iterator(
        self: Any, inputs: Iterable[Any], _: int, __: int, before: Any, during: Any, after: Any
    ) -> Iterator[Any]:
        """Takes no batch size or workers, as the engine makes its own batches."""

        def forward(prepared: Any, seed: int) -> Any:
            SEED.set(seed)
            return self.forward(prepared, **during)

        has_state = during.keys() & {"streamer", "stopping_criteria", "logits_processor"}
        running: deque[Future[Any]] = deque()
        with ThreadPoolExecutor(1 if has_state else _AT_ONCE) as threads:
            for item in inputs:
                running.append(
                    threads.submit(forward, self.preprocess(item, **before), draw_seed())
                )
                if len(running) >= _AT_ONCE:
                    yield self.postprocess(running.popleft().result(), **after)
            for future in running:
                yield self.postprocess(future.result(), **after)


@functools.cache
def _class_for(task: str) -> type:
    theirs = check_task(task)[1]["impl"]
    theirs = pkgutil.resolve_name(theirs) if isinstance(theirs, str) else theirs
    return type(theirs.__name__, (_OnTheEngine, theirs), {})


def make_pipeline(task: str | None, model: Any, given: dict[str, Any]) -> Any:
    arguments = dict(given)
    loading = {name: arguments.pop(name) for name in _LOADING if name in arguments}
    loading |= arguments.pop("model_kwargs", None) or {}
    device = arguments.pop("device", None)
    model = getattr(model, "_orig_mod", model)  # inside what `torch.compile` returned
    name = check_task(task or "text-generation")[0]
    classifies = name == "text-classification"
    is_path = isinstance(model, str | os.PathLike)
    if is_path and name in _TASKS and is_served(model, loading, classifies):
        placed = loading if device is None else {"device_map": device, **loading}
        model = load(model, placed, classifies)
    elif not isinstance(model, Model):
        theirs: Any = transformers.pipeline
        return theirs(task, model, **given)
    elif stray := loading.keys() - set(_LOADING):
        raise LoadError(f"the model is loaded already: give {min(stray)} to from_pretrained")
    elif device is not None:
        model.to(device)
    service = model._service
    kind, reader = "tokenizer", transformers.AutoTokenizer
    if name == "image-text-to-text":
        kind, reader = "processor", transformers.AutoProcessor  # type: ignore[assignment]
    if isinstance(arguments.get(kind), str | os.PathLike | None):
        arguments[kind] = reader.from_pretrained(
            arguments.get(kind) or service.checkpoint.tokenizer_folder.path,
            trust_remote_code=service.options.trust_remote_code,
        )
    for unused in ("use_fast", "framework"):
        arguments.pop(unused, None)
    if _IS_V4:
        arguments["framework"] = "pt"
    if not hasattr(model, "hf_device_map"):
        arguments["device"] = model.device
    return _class_for(name)(model=model, task=name, **arguments)
