"""Tiny tokenizers of both common kinds, trained on the spot, as the contents of tokenizer.json."""

import json
import re
from collections import Counter
from itertools import pairwise

from causeway.checkpoint.folder import Folder
from causeway.checkpoint.tokenizer import read_tokenizer

SPECIAL = ["<unk>", "<s>", "</s>", "<|end|>"]
BOS, EOS, END = 1, 2, 3
CORPUS = [
    "The cat sat on the mat. What is the answer?\n",
    "Hello world, hello there: one, two, three, 123 and 45.",
    "the quick brown fox jumps over the lazy dog; café naïve",
] * 3
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]


def spell_bytes(text):
    """In byte-level BPE's alphabet."""
    data = text if isinstance(text, bytes) else text.encode()
    return "".join(chr(256 + _UNPRINTABLE.index(b) if b in _UNPRINTABLE else b) for b in data)


def _train(alphabet, words, size, bos, **parts):
    pieces, merges, words = [*SPECIAL, *alphabet], [], [" ".join(word) for word in words]
    while len(pieces) < size:
        pairs = Counter(pair for word in words for pair in pairwise(word.split(" ")))
        merges.append(merge := " ".join(pairs.most_common(1)[0][0]))
        pieces.append(joined := merge.replace(" ", ""))
        words = [re.sub(rf"(?<!\S){re.escape(merge)}(?!\S)", joined, word) for word in words]
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    text = {"Sequence": {"id": "A", "type_id": 0}}
    opening = {
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}, text],
        "pair": [text, {"Sequence": {"id": "B", "type_id": 1}}],
        "special_tokens": {"<s>": {"id": "<s>", "ids": [BOS], "tokens": ["<s>"]}},
    }
    model = {"type": "BPE", "vocab": {piece: i for i, piece in enumerate(pieces)}, "merges": merges}
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": i, "content": t, "special": True, **flags} for i, t in enumerate(SPECIAL)
        ],
        "post_processor": opening if bos else None,
        "model": model | {"byte_fallback": "<0x00>" in pieces},
        **parts,
    }


def byte_level(bos=False):
    words = map(spell_bytes, re.findall(r" ?\w+", " ".join(CORPUS)))
    step = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": False,
        "use_regex": True,
    }
    alphabet = spell_bytes(bytes(range(256)))
    return _train(alphabet, words, 300, bos, pre_tokenizer=dict(step), decoder=step)


def sentencepiece():
    """As Llama 2's: spaces become "▁", one opens the text, and unknown characters become bytes."""
    words = ["▁" + word for word in " ".join(CORPUS).split()]
    alphabet = [*(f"<0x{byte:02X}>" for byte in range(256)), *sorted(set("".join(words)))]

    def swap(old, new):
        return {"type": "Replace", "pattern": {"String": old}, "content": new}

    normalizers = [{"type": "Prepend", "prepend": "▁"}, swap(" ", "▁")]
    strip = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
    decoders = [swap("▁", " "), {"type": "ByteFallback"}, {"type": "Fuse"}, strip]
    return _train(
        alphabet,
        words,
        330,
        bos=True,
        normalizer={"type": "Sequence", "normalizers": normalizers},
        decoder={"type": "Sequence", "decoders": decoders},
    )


def read(folder, model_type="llama"):
    return read_tokenizer(Folder.find(folder), model_type)


def save(tokenizer, folder, **settings):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    usual = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    usual["tokenizer_class"] = "PreTrainedTokenizerFast"
    (folder / "tokenizer_config.json").write_text(json.dumps(usual | settings))
    return folder
