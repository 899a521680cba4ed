"""A handler's own system prompt and defaults."""

import json

import pytest

from causeway import ChatHandler, EndpointHandler, LikelihoodHandler, LoadError, MathHandler
from tests.support import command

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
SETTINGS = {"max_new_tokens": 5, "temperature": 0.9, "seed": 4, "details": True}


def test_keywords_a_subclass_and_variables_agree(tiny_folder, monkeypatch):
    class Own(EndpointHandler):
        def __init__(self, path=""):
            super().__init__(path, system="Be brief.", **SETTINGS)

    expected = EndpointHandler(tiny_folder)({"inputs": CHAT, **SETTINGS})
    assert expected != EndpointHandler(tiny_folder)({"inputs": CHAT[1:], **SETTINGS})
    assert Own(tiny_folder)({"inputs": "Hi"}) == Own(tiny_folder)({"inputs": CHAT[1:]}) == expected
    for name, value in {"system": "Be brief.", **SETTINGS}.items():
        monkeypatch.setenv(f"CAUSEWAY_{name.upper()}", str(value))
    assert EndpointHandler(tiny_folder)({"inputs": "Hi"}) == expected


@pytest.mark.parametrize(
    "payload",
    [
        {"inputs": CHAT, "max_tokens": 2},
        {"inputs": CHAT, "max_length": 90, "top_p": 0.9, "seed": 1},
    ],
)
def test_a_payload_overrules_them(tiny_llm, payload):
    own = EndpointHandler(tiny_llm, system="Other.", max_new_tokens=1, do_sample=False)
    assert own(payload) == EndpointHandler(tiny_llm)(payload)


def test_a_handlers_own_parameters_have_defaults_too(tiny_llm):
    assert LikelihoodHandler(tiny_llm, return_logits=False)({"inputs": "Hi there"})[0] is None
    assert "votes" in MathHandler(tiny_llm, samples=2, max_new_tokens=2)({"inputs": "1 + 1"})


def test_mistakes_show_at_load(tiny_llm, monkeypatch):
    with pytest.raises(LoadError, match="top_p must be"):
        ChatHandler(tiny_llm, top_p=2)
    with pytest.raises(LoadError, match="did you mean 'temperature'"):
        ChatHandler(tiny_llm, temprature=1)
    monkeypatch.setenv("CAUSEWAY_TOP_K", "many")
    with pytest.raises(LoadError, match="in CAUSEWAY_TOP_K, top_k must be"):
        ChatHandler(tiny_llm)


@pytest.mark.slow
def test_run_and_batch_take_a_system_prompt(tiny_folder, tiny_llm, tmp_path):
    expected = tiny_llm.chat(CHAT, max_new_tokens=6).text
    flags = ("--system", "Be brief.", "--max-new-tokens", 6)
    ran = command("run", tiny_folder, "Hi", "--handler", "standard", *flags)
    (rows := tmp_path / "rows.txt").write_text("Hi\n")
    command("batch", tiny_folder, "--input", rows, "--output", tmp_path / "out.jsonl", *flags)
    assert json.loads(ran.stdout)[0]["generated_text"] == expected
    assert json.loads((tmp_path / "out.jsonl").read_text())["generated_text"] == expected
