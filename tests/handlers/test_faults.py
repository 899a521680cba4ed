"""The faults of hand-written handlers, one test to each."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from causeway import (
    ChatHandler,
    CompletionHandler,
    EndpointHandler,
    LikelihoodHandler,
    LoadError,
    MathHandler,
    PlainHandler,
)
from causeway.handlers import HANDLERS
from testbed import tiny, tokenizers
from testbed.tokenizers import BOS, END, EOS

HI = [{"role": "user", "content": "Hi"}]


def test_the_callers_temperature_wins(tiny_folder, params_of):
    payload = {"inputs": "x", "parameters": {"temperature": 0.2}}
    assert params_of(PlainHandler(tiny_folder), payload)[1].sampling.temperature == 0.2


def test_parameters_and_top_level_keys_are_both_read(tiny_folder, params_of):
    payload = {"inputs": "x", "top_k": 3, "parameters": {"top_p": 0.5}}
    sampling = params_of(MathHandler(tiny_folder), payload)[1].sampling
    assert (sampling.top_k, sampling.top_p) == (3, 0.5)


def test_it_runs_without_a_gpu(scripted, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert PlainHandler(scripted("Fine", "</s>"))({"inputs": "Go"}) == {"generated_text": "Fine"}


@pytest.mark.parametrize("special", [True, False])
def test_the_end_tokens_text_is_removed(scripted, special):
    folder = scripted("Four", "</s>" if special else "<stop>", eos_token_id=301)
    assert MathHandler(folder)({"inputs": "2+2"})["answer"] == "Four"


def test_a_long_chat_loses_its_oldest_turns_whole(tiny_folder, params_of):
    turns = [{"role": r, "content": f"{n}" * 9} for n in range(9) for r in ("user", "assistant")]
    messages = [{"role": "system", "content": "S"}, *turns, {"role": "user", "content": "Why?"}]
    handler = ChatHandler(tiny_folder, max_context=160)
    assert params_of(handler, {"messages": messages})[0] == (
        "<s>[system]S<|end|>[user]888888888<|end|>[assistant]888888888<|end|>"
        "[user]Why?<|end|>[assistant]"
    )
    assert "[user]666" in params_of(handler, {"messages": messages, "max_tokens": 10})[0]


def test_one_huge_turn_keeps_both_ends_and_its_template(tiny_folder, params_of):
    messages = [
        {"role": "system", "content": "S"},
        {"role": "user", "content": "Say:" + "#" * 500 + "Why?"},
    ]
    prompt, params = params_of(ChatHandler(tiny_folder, max_context=200), {"messages": messages})
    assert prompt.startswith("<s>[system]S<|end|>[user]Say:##")
    assert prompt.endswith("#Why?<|end|>[assistant]")
    assert params.max_new_tokens in (100, 101)  # both ends are cut alike


def test_a_long_text_is_cut_from_the_left(tmp_path, params_of):
    folder = tiny.random_model(tmp_path, tokenizers.byte_level(bos=True))
    payload = {"inputs": "#" * 500 + "?", "max_tokens": 10}
    assert (
        params_of(CompletionHandler(folder, max_context=64), payload)[0] == "<s>" + "#" * 52 + "?"
    )


@pytest.mark.parametrize("inputs", [HI, "Hi", "<s>Hi"])
def test_a_prompt_has_one_bos(tmp_path, params_of, inputs):
    handler = ChatHandler(tiny.random_model(tmp_path, tokenizers.byte_level(bos=True)))
    assert params_of(handler, {"inputs": inputs})[0].count("<s>") == 1


def test_generation_ends_at_the_earliest_stop(scripted):
    handler = CompletionHandler(scripted("one", " two; three.", " four"))
    (reply,) = handler({"inputs": "Go", "stop": [".", ";"], "details": True})
    assert (reply["generated_text"], reply["details"]["generated_tokens"]) == ("one two", 2)


@pytest.mark.parametrize(("limit", "reason"), [(1, "length"), (2, "stop")])
def test_an_end_token_at_the_limit_is_a_stop(scripted, limit, reason):
    handler = CompletionHandler(scripted("one", "</s>"))
    assert handler({"inputs": "Go", "max_tokens": limit})[0]["finish_reason"] == reason


@pytest.mark.parametrize("end", ["</s>", "<|end|>", "<s>"])
def test_every_files_end_token_ends_a_reply(scripted, end):
    folder = scripted("one", end, "two", eos_token_id=END)
    tiny.edit_json(folder / "generation_config.json", eos_token_id=[0, BOS])
    assert ChatHandler(folder)({"inputs": HI}) == [{"generated_text": "one"}]


def test_a_prompt_that_does_not_survive_decoding_is_not_echoed(scripted):
    reply = PlainHandler(scripted("one", "</s>"))({"inputs": "<s>Go <|end|> on!"})
    assert reply == {"generated_text": "one"}


def test_sentencepiece_keeps_its_leading_space(scripted):
    handler = EndpointHandler(scripted("▁world", "</s>", tokenizer=tokenizers.sentencepiece()))
    assert handler({"inputs": "Hello"})[0]["generated_text"] == " world"
    assert handler({"inputs": HI})[0]["generated_text"] == "world"


def test_temperature_zero_is_greedy(tiny_folder):
    handler, payload = PlainHandler(tiny_folder), {"inputs": "x", "max_tokens": 20}
    assert handler({**payload, "temperature": 0}) == handler({**payload, "top_k": 1})


@pytest.mark.parametrize("handler", HANDLERS.values())
def test_the_payload_is_untouched(tiny_folder, handler):
    payload = {"inputs": copy.deepcopy(HI), "parameters": {"max_tokens": 2, "stop": ["a"]}}
    before = copy.deepcopy(payload)
    handler(tiny_folder)(payload)
    assert payload == before


def test_an_end_token_is_scored_though_it_is_also_the_pad(tmp_path):
    handler = LikelihoodHandler(tiny.random_model(tmp_path, pad_token_id=EOS))
    logits, likelihood = handler({"inputs": [5, EOS]})
    expected = logits[0, 0, EOS] - np.log(np.exp(logits[0, 0]).sum())
    assert likelihood[0] == pytest.approx(expected, abs=1e-4)


def test_likelihoods_are_not_rounded_to_bfloat16(tiny_folder):
    _, likelihood = LikelihoodHandler(tiny_folder, dtype="bfloat16")({"inputs": "the cat sat"})
    assert (likelihood.view(np.uint32) & 0xFFFF).all()


def test_each_request_owns_its_random_stream(tiny_folder):
    handler = PlainHandler(tiny_folder)
    payloads = [{"inputs": "x", "seed": seed, "max_tokens": 12} for seed in range(8)]
    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(handler, payloads)) == list(map(handler, payloads))


def test_remote_code_does_not_run_unasked(tmp_path):
    code = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    folder = tiny.random_model(tmp_path, model_type="own", auto_map=code)
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(
        LoadError, match=r"trust_remote_code=True|needs the torch runner|native runner cannot"
    ):
        EndpointHandler(folder)
    assert not (tmp_path / "ran").exists()
