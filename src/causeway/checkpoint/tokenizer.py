"""A checkpoint's tokenizer.json, with what its companion files add to it.

tokenizers 1.0 has another API than the 0.x that transformers needs. Only this file knows of both.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from tokenizers import AddedToken, Tokenizer

from causeway.base.errors import REMOTE_CODE_HINT, LoadError, first_line, install_hint
from causeway.checkpoint.folder import Folder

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
_TEMPLATES = "additional_chat_templates"
_SPLITS = "split_special_tokens"  # a special token in a text is tokenised as ordinary text
_LONG_TEXT = 10_000  # characters


@dataclass(frozen=True)
class Codec:
    """As much of a tokenizer as Causeway uses."""

    encode: Callable[[str], list[int]]  # adds nothing around the text
    decode: Callable[[list[int]], str]
    piece_of: Callable[[int], str | bytes | None]
    id_of: Callable[[str], int | None]
    added: dict[int, bool]  # each added token, and whether it is special
    decoders: frozenset[str]  # the types of the decoder's steps, if they are known
    opening: list[int]  # what goes before a text, such as BOS
    closing: list[int]
    pair: Callable[[str, str], list[int]]  # two texts, with all that goes around them


@dataclass(frozen=True)
class TokenizerFiles:
    codec: Codec
    named_tokens: dict[str, str]  # "bos_token": "<s>", and so on
    templates: dict[str, str]  # chat templates by name; the usual one is "default"


def read_tokenizer(folder: Folder, model_type: str, trusted: bool = False) -> TokenizerFiles:
    settings = folder.read_json("tokenizer_config.json")
    templates = _read_templates(folder, settings)
    own_code = "AutoTokenizer" in (settings.get("auto_map") or ())
    if not folder.has("tokenizer.json") or (own_code and trusted):
        return TokenizerFiles(*_through_transformers(folder, own_code, trusted), templates)

    if "added_tokens_decoder" not in settings:
        settings |= folder.read_json("special_tokens_map.json")
    kind = settings.get("tokenizer_class") or ("GPT2Tokenizer" if model_type == "gpt2" else "")
    kind = kind.removesuffix("Fast")
    for key in ("extra_special_tokens", "model_specific_special_tokens"):
        if isinstance(settings.get(key), dict):  # a family's own, such as image_token
            settings = settings[key] | settings
    named = {
        key: _content(value)
        for key, value in (_DEFAULT_NAMES.get(kind, {}) | settings).items()
        if key.endswith("_token") and isinstance(value, str | dict)
    }
    text = folder.read_text("tokenizer.json")
    try:
        codec = _from_file(text, settings, named)
    except Exception as error:  # tokenizers raises nothing narrower
        raise LoadError(
            f"cannot read tokenizer.json of {folder.name} ({first_line(error)}): "
            "restore the file, or upgrade the tokenizers package"
        ) from error

    def frame(name: str, default: bool | None) -> list[int]:
        wanted = settings.get(f"add_{name}", default) and name in named
        token = codec.id_of(named[name]) if wanted else None
        return [] if token is None else [token]

    # transformers 5, which writes `backend`, saves the two settings in tokenizer.json alone.
    is_stated = "add_bos_token" in settings or "add_eos_token" in settings
    if (kind in _ADDS_BOS and (is_stated or "backend" not in settings)) or (
        kind == "TokenizersBackend" and "add_bos_token" in settings
    ):
        opening = frame("bos_token", _ADDS_BOS.get(kind))
        closing = frame("eos_token", False)
        encode = codec.encode

        def pair(*texts: str) -> list[int]:
            return [token for text in texts for token in (*opening, *encode(text), *closing)]

        codec = replace(codec, opening=opening, closing=closing, pair=pair)
    return TokenizerFiles(codec, named, templates)


def _from_file(text: str, settings: dict[str, Any], named: dict[str, str]) -> Codec:
    if settings.get("add_prefix_space"):
        described = json.loads(text)
        if (described.get("pre_tokenizer") or {}).get("type") == "ByteLevel":
            described["pre_tokenizer"]["add_prefix_space"] = True
            text = json.dumps(described)
    tokenizer: Any = Tokenizer.from_str(text)
    if hasattr(tokenizer, "compile"):
        tokenizer.truncation = tokenizer.padding = None  # both are left over from training
        ready = tokenizer.compile()
        added = ready.added_tokens
    else:
        tokenizer.no_truncation()
        tokenizer.no_padding()
        ready = tokenizer
        added = tokenizer.get_added_tokens_decoder()
    if changed := _tokens_to_add(added, settings, named):
        tokenizer.add_tokens(changed)
        return _from_file(tokenizer.to_str(), {_SPLITS: settings.get(_SPLITS)}, {})
    flags = {"add_special_tokens": False}
    if settings.get(_SPLITS) and ready is tokenizer:
        tokenizer.encode_special_tokens = True
    elif settings.get(_SPLITS):
        flags["encode_special_tokens"] = True

    def encode(text: str) -> list[int]:
        if len(text) < _LONG_TEXT:
            return list(ready.encode(text, **flags).ids)
        # Only the batch call lets other threads run meanwhile.
        return list(ready.encode_batch([text], **flags)[0].ids)

    return Codec(
        encode,
        ready.decode,
        ready.id_to_token,
        ready.token_to_id,
        {token: entry.special for token, entry in added.items()},
        _decoder_types(tokenizer.decoder),
        *_frame(ready.encode("a").ids, encode("a")),
        pair=lambda first, second: list(ready.encode(first, second).ids),
    )


def _through_transformers(
    folder: Folder, own_code: bool, trusted: bool
) -> tuple[Codec, dict[str, str]]:
    """For older files, such as vocab.json with merges.txt, and for a checkpoint's own code."""
    problem = (
        f"{folder.name} has no tokenizer.json: save the tokenizer beside the model, "
        "or name its folder or Hub id with the tokenizer option"
    )
    if own_code and not trusted:
        raise LoadError(f"{folder.name} has a tokenizer in its own code: {REMOTE_CODE_HINT}")
    if not own_code and not any(any(folder.path.glob(old)) for old in ("vocab.*", "*.model")):
        raise LoadError(problem)
    try:
        from transformers import AutoTokenizer
    except ImportError:
        raise LoadError(f"{problem}, or {install_hint('torch')}") from None
    if own_code:
        folder.fetch("*.py")
    try:
        loaded: Any = AutoTokenizer.from_pretrained(folder.path, trust_remote_code=own_code)
    except Exception as error:
        raise LoadError(
            f"cannot load the tokenizer of {folder.name}: {first_line(error)}"
        ) from error
    backend = getattr(loaded, "backend_tokenizer", None)
    size = len(loaded)
    added = {token: entry.special for token, entry in loaded.added_tokens_decoder.items()}
    codec = Codec(
        lambda text: loaded.encode(text, add_special_tokens=False),
        lambda ids: loaded.decode(ids, clean_up_tokenization_spaces=False),
        lambda token: loaded.convert_ids_to_tokens(token) if token < size else None,
        loaded.convert_tokens_to_ids,
        added | dict.fromkeys(loaded.all_special_ids, True),
        frozenset({"ByteLevel"})
        if hasattr(loaded, "byte_decoder")
        else _decoder_types(backend and backend.decoder),
        *_frame(loaded.encode("a"), loaded.encode("a", add_special_tokens=False)),
        pair=lambda first, second: loaded.encode(first, second),
    )
    return codec, {k: str(v) for k, v in loaded.special_tokens_map.items() if k.endswith("_token")}


def _decoder_types(decoder: Any) -> frozenset[str]:
    if decoder is None:
        return frozenset()
    described = json.loads(decoder.__getstate__())
    return frozenset(step["type"] for step in described.get("decoders", [described]))


def _frame(framed: list[int], bare: list[int]) -> tuple[list[int], list[int]]:
    """What a tokenizer put before and after a text."""
    start = next((at for at in range(len(framed)) if framed[at : at + len(bare)] == bare), 0)
    return framed[:start], framed[start + len(bare) :]


def _content(token: str | dict[str, Any]) -> str:
    return token if isinstance(token, str) else str(token["content"])


def _tokens_to_add(
    added: dict[int, AddedToken], settings: dict[str, Any], named: dict[str, str]
) -> list[AddedToken]:
    """Those that tokenizer_config.json has and tokenizer.json lacks, or has with other flags."""
    present = {t.content: {flag: getattr(t, flag) for flag in _FLAGS} for t in added.values()}
    plain = dict.fromkeys(_FLAGS, False)
    wanted = dict(present)
    entries = settings.get("added_tokens_decoder") or {}
    for entry in (entries[key] for key in sorted(entries, key=int)):
        usual = plain | {"normalized": not entry.get("special")}
        wanted[entry["content"]] = {flag: entry.get(flag, usual[flag]) for flag in _FLAGS}
    special = list(named.values())
    for key in ("additional_special_tokens", "extra_special_tokens"):
        listed = settings.get(key) or []
        special += map(_content, listed.values() if isinstance(listed, dict) else listed)
    for content in filter(None, special):
        wanted[content] = wanted.get(content, plain) | {"special": True}
    return [AddedToken(key, **flags) for key, flags in wanted.items() if flags != present.get(key)]


def _read_templates(folder: Folder, settings: dict[str, Any]) -> dict[str, str]:
    if folder.has("chat_template.jinja"):
        folder.fetch_folder(_TEMPLATES)
        others = sorted(folder.path.glob(f"{_TEMPLATES}/*.jinja"))
        named = {path.stem: folder.read_text(f"{_TEMPLATES}/{path.name}") for path in others}
        return named | {"default": folder.read_text("chat_template.jinja")}
    name = "chat_template"
    found = settings.get(name) or folder.read_json(f"{name}.json").get(name)
    if isinstance(found, list):
        return {entry["name"]: entry["template"] for entry in found}
    if not isinstance(found, str):
        return found or {}
    of_processor = folder.read_json(f"{name}.json").get(name) or found
    return {"default": found} | ({"images": of_processor} if of_processor != found else {})
