"""Token ids and rendered templates. transformers 4.51.3 is the oracle: see docs/architecture.md."""

import importlib.metadata

import pytest

from causeway.checkpoint.folder import Folder
from causeway.text.detokenizer import decode
from causeway.text.template import ChatTemplate
from causeway.text.vocabulary import Vocabulary
from testbed import tokenizers
from tests.support import DISTILGPT2, SMOLLM2

TEXTS = [
    "The cat sat on the mat.",
    "  leading and  double spaces \n\n\ttabs ",
    "In 1872, 12345.678 dollars: 5² ½",
    "🦙 龘 한국어 café",
    "<s>inner</s> <|end|> <|im_end|><|endoftext|> <tool> x",
]
CHAT = [
    {"role": "system", "content": "Be <brief> & naïve."},
    {"role": "user", "content": "Hi 🦙"},
    {"role": "assistant", "content": " Hello "},
    {"role": "user", "content": "Bye"},
]
DEMANDING = """
{{- bos_token }}
{% for m in messages %}
    {% if m.role == 'tool' %}{{ raise_exception('no tools') }}{% endif %}
    {% if m.role == 'assistant' %}
        {% generation %}{{ m.content | trim }}{{ eos_token }}{% endgeneration %}
    {% else %}
{{ m | tojson }} {{ m | tojson(indent=2, sort_keys=true) }}
    {% endif %}
    {% if loop.last %}{% break %}{% endif %}
    and
{% endfor %}
{{ strftime_now('%Y') | length }} {{ mood }} {{ tools is none }} {{ add_generation_prompt }}
"""
LLAMA = {"tokenizer_class": "LlamaTokenizer", "unk_token": "<unk>"}
TOOL = {"300": {"content": "<tool>", "special": False, "normalized": False, "rstrip": True}}
TINY = {
    "byte-level": (tokenizers.byte_level, {}),
    "byte-level with BOS": (lambda: tokenizers.byte_level(bos=True), {"add_bos_token": False}),
    "added token": (tokenizers.byte_level, {"added_tokens_decoder": TOOL}),
    "named token": (tokenizers.byte_level, {"additional_special_tokens": ["<tool>"]}),
    "prefix space": (tokenizers.byte_level, {"add_prefix_space": True}),
    "sentencepiece": (tokenizers.sentencepiece, LLAMA),
    "without BOS": (tokenizers.sentencepiece, LLAMA | {"add_bos_token": False}),
    "with EOS": (tokenizers.sentencepiece, LLAMA | {"add_eos_token": True}),
    "demanding template": (tokenizers.byte_level, {"chat_template": DEMANDING}),
    "named templates": (
        tokenizers.byte_level,
        {
            "chat_template": [
                {"name": "rag", "template": "x"},
                {"name": "default", "template": DEMANDING},
            ]
        },
    ),
}


def read(folder):
    files = tokenizers.read(folder, "gpt2" if folder == DISTILGPT2 else "llama")
    return Vocabulary(files), ChatTemplate(files, None)


@pytest.mark.parametrize("name", [*TINY, SMOLLM2, DISTILGPT2])
def test_ids_and_templates_equal_transformers(name, tmp_path):
    transformers = pytest.importorskip("transformers")
    if importlib.metadata.version("transformers") != "4.51.3":
        pytest.skip("`make test-installs` runs this under transformers 4.51.3")
    folder = tokenizers.save(TINY[name][0](), tmp_path, **TINY[name][1]) if name in TINY else name
    (vocabulary, template), theirs = (
        read(folder),
        transformers.AutoTokenizer.from_pretrained(folder),
    )
    assert [vocabulary.encode(text) for text in TEXTS] == theirs(TEXTS).input_ids
    assert vocabulary.eos == theirs.eos_token_id
    assert template.exists == bool(theirs.chat_template)
    if template.exists:
        options = {"add_generation_prompt": True, "mood": "calm"}
        text = template.render(CHAT, {"mood": "calm"})
        assert text == theirs.apply_chat_template(CHAT, tokenize=False, **options)
        assert vocabulary.encode(text, framed=False) == theirs.apply_chat_template(CHAT, **options)


def test_padding_and_truncation_from_training_are_switched_off(tmp_path):
    tokenizer = tokenizers.byte_level()
    expected = list(map(read(tokenizers.save(tokenizer, tmp_path))[0].encode, TEXTS))
    tokenizer["truncation"] = {
        "max_length": 4,
        "strategy": "LongestFirst",
        "stride": 0,
        "direction": "Right",
    }
    padding = {"pad_id": 0, "pad_type_id": 0, "pad_token": "<unk>", "direction": "Right"}
    tokenizer["padding"] = padding | {"strategy": {"Fixed": 64}, "pad_to_multiple_of": None}
    vocabulary, _ = read(tokenizers.save(tokenizer, tmp_path, tokenizer_class="TokenizersBackend"))
    assert [vocabulary.encode(text) for text in TEXTS] == expected


def test_a_template_file_wins_over_the_config(tmp_path):
    tokenizers.save(tokenizers.byte_level(), tmp_path)
    (tmp_path / "chat_template.jinja").write_text("{{ messages | join(attribute='content') }}!")
    assert read(tmp_path)[1].render(CHAT, {}) == "".join(m["content"] for m in CHAT) + "!"


def test_a_template_cannot_leave_its_sandbox(tmp_path):
    escape = "{{ messages.__class__.__base__.__subclasses__() }}"
    _, template = read(tokenizers.save(tokenizers.byte_level(), tmp_path, chat_template=escape))
    with pytest.raises(ValueError, match="unsafe"):
        template.render(CHAT, {})


def test_the_config_may_add_tokens_and_overrule_bos(tmp_path):
    settings = {"added_tokens_decoder": TOOL, "additional_special_tokens": ["<more>"]}
    vocabulary, _ = read(tokenizers.save(tokenizers.byte_level(), tmp_path, **settings, **LLAMA))
    assert vocabulary.encode("<tool> <more>") == [1, 300, 301]
    assert vocabulary.special & {300, 301} == {301}


def test_smollm2_splits_digits():
    vocabulary, _ = read(SMOLLM2)
    assert [vocabulary.text_of(token) for token in vocabulary.encode("In  18")] == [
        "In",
        "  ",
        "1",
        "8",
    ]


def test_older_files_load_through_transformers(tmp_path):
    pytest.importorskip("transformers")
    whole = Folder.find(DISTILGPT2).path
    for name in ("config.json", "vocab.json", "merges.txt"):
        (tmp_path / name).symlink_to(whole / name)
    (old, _), (new, _) = read(tmp_path), read(DISTILGPT2)
    assert list(map(old.encode, TEXTS)) == list(map(new.encode, TEXTS))
    assert decode(old, old.encode(TEXTS[3])) == TEXTS[3]


def test_split_special_tokens_under_either_api_of_tokenizers(tmp_path):
    tokenizers.save(tokenizers.byte_level(), tmp_path, split_special_tokens=True)
    assert len(tokenizers.read(tmp_path).codec.encode("<|end|>")) > 1
