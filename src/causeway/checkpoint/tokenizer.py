"""A checkpoint's tokenizer.json, with what its companion files add to it."""

from dataclasses import dataclass
from typing import Any

from tokenizers import AddedToken, Tokenizer, pre_tokenizers, processors

from causeway.checkpoint.folder import Folder
from causeway.errors import LoadError, first_line, install_hint

# transformers' classes that let add_bos_token overrule tokenizer.json, with their default for it.
_ADDS_BOS = {
    "LlamaTokenizer": True,
    "CodeLlamaTokenizer": True,
    "GemmaTokenizer": True,
    "CohereTokenizer": True,
    "GPTNeoXTokenizer": False,
}
_SENTENCEPIECE_NAMES = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
_GPT2_NAMES = dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>")
_DEFAULT_NAMES = {"LlamaTokenizer": _SENTENCEPIECE_NAMES, "GPT2Tokenizer": _GPT2_NAMES}
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


@dataclass(frozen=True)
class TokenizerFiles:
    tokenizer: Tokenizer
    named_tokens: dict[str, str]  # "bos_token": "<s>", and so on
    templates: dict[str, str]  # chat templates by name; the usual one is "default"


def read_tokenizer(folder: Folder, model_type: str) -> TokenizerFiles:
    settings = folder.read_json("tokenizer_config.json")
    if "added_tokens_decoder" not in settings:
        settings |= folder.read_json("special_tokens_map.json")
    kind = settings.get("tokenizer_class") or ("GPT2Tokenizer" if model_type == "gpt2" else "")
    kind = kind.removesuffix("Fast")
    tokenizer = _read_file(folder)
    tokenizer.no_truncation()  # both are left over from training
    tokenizer.no_padding()

    named = {k: v for k, v in _DEFAULT_NAMES.get(kind, {}).items() if k not in settings}
    named = {k: v for k, v in named.items() if tokenizer.token_to_id(v) is not None}
    for key, value in settings.items():
        if key.endswith("_token") and isinstance(value, str | dict):
            named[key] = _content(value)
    _add_tokens(tokenizer, settings, named)

    if "add_prefix_space" in settings and isinstance(
        tokenizer.pre_tokenizer, pre_tokenizers.ByteLevel
    ):
        tokenizer.pre_tokenizer.add_prefix_space = bool(settings["add_prefix_space"])
    if kind in _ADDS_BOS or (kind == "TokenizersBackend" and "add_bos_token" in settings):
        bos = named.get("bos_token") if settings.get("add_bos_token", _ADDS_BOS.get(kind)) else None
        eos = named.get("eos_token") if settings.get("add_eos_token") else None
        _frame(tokenizer, bos, eos)
    return TokenizerFiles(tokenizer, named, _read_templates(folder, settings))


def _read_file(folder: Folder) -> Tokenizer:
    if not folder.has("tokenizer.json"):
        return _convert(folder)
    text = folder.read_text("tokenizer.json")
    try:
        return Tokenizer.from_str(text)
    except Exception as error:  # tokenizers raises nothing narrower
        raise LoadError(
            f"cannot read tokenizer.json of {folder.name} ({first_line(error)}): "
            "restore the file, or upgrade the tokenizers package"
        ) from None


def _convert(folder: Folder) -> Tokenizer:
    """Have transformers build a tokenizer from older files, such as vocab.json and merges.txt."""
    problem = f"{folder.name} has no tokenizer.json: save the tokenizer beside the model"
    if not any(any(folder.path.glob(old)) for old in ("vocab.*", "*.model", "*.tiktoken")):
        raise LoadError(problem)
    try:
        from transformers import AutoTokenizer
    except ImportError:
        raise LoadError(f"{problem}, or {install_hint('torch')}") from None
    try:
        converted = AutoTokenizer.from_pretrained(folder.path, trust_remote_code=False)
        return Tokenizer.from_str(converted.backend_tokenizer.to_str())
    except Exception as error:
        raise LoadError(f"{problem} (converting it failed: {first_line(error)})") from error


def _content(token: str | dict[str, Any]) -> str:
    return token if isinstance(token, str) else str(token["content"])


def _add_tokens(tokenizer: Tokenizer, settings: dict[str, Any], named: dict[str, str]) -> None:
    added = {token.content: token for token in tokenizer.get_added_tokens_decoder().values()}
    special = list(named.values())
    for key in ("additional_special_tokens", "extra_special_tokens"):
        listed = settings.get(key) or []
        special += map(_content, listed.values() if isinstance(listed, dict) else listed)

    wanted = dict(added)
    for _, entry in sorted(
        settings.get("added_tokens_decoder", {}).items(), key=lambda e: int(e[0])
    ):
        flags = {flag: entry[flag] for flag in _FLAGS if flag in entry}
        wanted[entry["content"]] = AddedToken(entry["content"], **flags)
    for content in filter(None, special):
        like = wanted.get(content) or AddedToken(content, normalized=False)
        flags = {flag: getattr(like, flag) for flag in _FLAGS} | {"special": True}
        wanted[content] = AddedToken(content, **flags)
    if changed := [token for key, token in wanted.items() if repr(token) != repr(added.get(key))]:
        tokenizer.add_tokens(changed)


def _frame(tokenizer: Tokenizer, bos: str | None, eos: str | None) -> None:
    """Have `tokenizer` put these, and only these, around a text."""
    tokenizer.post_processor = processors.TemplateProcessing(
        single=[piece for piece in (bos, "$A", eos) if piece],
        special_tokens=[(token, tokenizer.token_to_id(token)) for token in {bos, eos} if token],
    )


def _read_templates(folder: Folder, settings: dict[str, Any]) -> dict[str, str]:
    if folder.has("chat_template.jinja"):
        return {"default": folder.read_text("chat_template.jinja")}
    found = settings.get("chat_template") or folder.read_json("chat_template.json").get(
        "chat_template"
    )
    if isinstance(found, list):
        return {entry["name"]: entry["template"] for entry in found}
    return {"default": found} if isinstance(found, str) else found or {}
