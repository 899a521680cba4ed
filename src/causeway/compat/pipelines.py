"""The text-generation pipeline's call forms and replies."""

import os
from collections.abc import Mapping
from typing import Any

import torch
from transformers import AutoTokenizer, TextGenerationPipeline

from causeway.base.errors import LoadError, RequestError, brief, must_be
from causeway.compat.loading import load
from causeway.compat.model import Model
from causeway.compat.settings import merge
from causeway.service.inputs import is_list_of

_LOADING = (
    *("torch_dtype", "dtype", "device_map", "trust_remote_code", "revision", "token"),
    *("use_auth_token", "config"),
)
_INERT = (
    "batch_size",
    "num_workers",
    "use_fast",
    "framework",
    "padding",
)  # the engine makes its own batches


def _defaults(config: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The installed transformers' own: under the model's generation config, and over it."""
    usual = getattr(TextGenerationPipeline, "_default_generation_config", None)
    if usual is not None:
        return usual.to_diff_dict(), {}
    return {}, (getattr(config, "task_specific_params", None) or {}).get("text-generation", {})


def make_pipeline(task: str, model: Any, arguments: dict[str, Any]) -> "TextGeneration":
    if task != "text-generation":
        raise LoadError(
            f"task must be 'text-generation', got {brief(task)}: use transformers for it"
        )
    loading = {name: arguments.pop(name) for name in _LOADING if name in arguments}
    loading |= arguments.pop("model_kwargs", None) or {}
    device = arguments.pop("device", None)
    tokenizer = arguments.pop("tokenizer", None)
    model = getattr(model, "_orig_mod", model)  # inside what `torch.compile` returned
    if isinstance(model, str | os.PathLike):
        model = load(model, loading if device is None else {"device_map": device, **loading})
    elif not isinstance(model, Model):
        raise LoadError("model must be a path, or come from causeway.AutoModelForCausalLM")
    elif stray := loading.keys() - set(_LOADING):
        raise LoadError(f"the model is loaded already: give {min(stray)} to from_pretrained")
    elif device is not None:
        model.to(device)
    if tokenizer is None or isinstance(tokenizer, str | os.PathLike):
        service = model._service
        tokenizer = AutoTokenizer.from_pretrained(
            tokenizer or service.checkpoint.tokenizer_folder.path,
            trust_remote_code=service.options.trust_remote_code,
        )
    return TextGeneration(model, tokenizer, arguments)


class TextGeneration:
    task = "text-generation"

    def __init__(self, model: Model, tokenizer: Any, defaults: dict[str, Any]) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.device = model.device
        self._defaults = defaults

    def __call__(self, text_inputs: Any, **arguments: Any) -> list[Any]:
        """A string or a chat gives a list of replies; a list of those gives a list of lists."""
        alone = isinstance(text_inputs, str) or is_list_of(text_inputs, Mapping)
        prompts = [text_inputs] if alone else list(text_inputs)
        given = {k: v for k, v in (self._defaults | arguments).items() if k not in _INERT}
        given |= given.pop("generate_kwargs", None) or {}
        if stop := given.pop("stop_sequence", None):
            others = given.get("stop_strings") or []
            given["stop_strings"] = [stop, *([others] if isinstance(others, str) else others)]
        full = given.pop("return_full_text", True) is not False
        as_ids = given.pop("return_tensors", False)
        decoding = {"skip_special_tokens": given.pop("skip_special_tokens", True)}
        decoding["clean_up_tokenization_spaces"] = given.pop("clean_up_tokenization_spaces", True)
        continues = given.pop("continue_final_message", None)
        prefix = given.pop("prefix", "")
        encoding = {"add_special_tokens": given.pop("add_special_tokens", True)}
        if given.pop("truncation", None):
            encoding |= {"truncation": True, "max_length": given.get("max_length")}
        rows = [self._encode(prompt, prefix, continues, encoding) for prompt in prompts]

        results = []
        for prompt, row, made in zip(prompts, rows, self._generate(rows, given), strict=True):
            skipped = len(self.tokenizer.decode(row, **decoding))
            texts = [self.tokenizer.decode(tokens, **decoding)[skipped:] for tokens in made]
            whole = [_joined(prompt, text, continues) if full else text for text in texts]
            key, values = ("generated_token_ids", made) if as_ids else ("generated_text", whole)
            results.append([{key: value} for value in values])
        return results[0] if alone else results

    def _encode(
        self, prompt: Any, prefix: str, continues: bool | None, encoding: dict[str, Any]
    ) -> list[int]:
        if is_list_of(prompt, Mapping):
            carries_on = _continues(prompt, continues)
            text = self.tokenizer.apply_chat_template(
                prompt,
                tokenize=False,
                add_generation_prompt=not carries_on,
                continue_final_message=carries_on,
            )
            return list(self.tokenizer(text, **encoding | {"add_special_tokens": False}).input_ids)
        if not isinstance(prompt, str):
            raise must_be("each input", "a string or a list of messages", prompt)
        return list(self.tokenizer(prefix + prompt, **encoding).input_ids)

    def _generate(self, rows: list[list[int]], given: dict[str, Any]) -> list[list[list[int]]]:
        """For each prompt, the tokens of each reply with it. All share a batch where they can."""
        if given.get("return_dict_in_generate"):
            raise RequestError("a pipeline returns text: call model.generate for its dictionary")
        usual, for_task = _defaults(self.model.config)
        given = given if given.get("generation_config") else for_task | given
        named = merge(self.model.generation_config, given.get("generation_config"), given).keys()
        if len(rows) > 1 and named & {"max_length", "min_length", "streamer", "stopping_criteria"}:
            return [self._generate([row], given)[0] for row in rows]  # these would see the padding
        unset = usual.keys() - named - ({"max_new_tokens"} if "max_length" in named else set())
        defaults = {name: usual[name] for name in unset}
        width = max(map(len, rows))
        padded = torch.tensor([[-1] * (width - len(row)) + row for row in rows])
        pad = {"pad_token_id": -1} if len(rows) > 1 else {}
        made = self.model.generate(padded, attention_mask=padded >= 0, **defaults | given | pad)
        return [
            [row[row >= 0].tolist() for row in replies]
            for replies in made.view(len(rows), -1, made.shape[1])
        ]


def _continues(chat: Any, asked: bool | None) -> bool:
    return bool(chat[-1]["role"] == "assistant" if asked is None else asked)


def _joined(prompt: Any, text: str, continues: bool | None) -> Any:
    if isinstance(prompt, str):
        return prompt + text
    if _continues(prompt, continues):
        return [*prompt[:-1], {**prompt[-1], "content": prompt[-1]["content"] + text}]
    return [*prompt, {"role": "assistant", "content": text}]
