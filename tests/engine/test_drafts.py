"""Draft models save steps, and change no bit of a reply."""

import threading

import numpy as np
import pytest

from causeway import LLM, LoadError
from testbed import tiny, tokenizers
from tests.support import SMOLLM2, eventually, python, watch_steps

LONG = {"max_new_tokens": 70, "eos_token_id": [], "details": True}
PARAMETERS = [
    {"temperature": 0},
    {"temperature": 0.7, "top_k": 5, "seed": 1, "n": 2},
    {"temperature": 0.5, "seed": 2, "repetition_penalty": 1.2, "frequency_penalty": 0.3},
    {"temperature": 0, "no_repeat_ngram_size": 2, "logit_bias": {299: 1}, "stop": "e"},
]


@pytest.fixture(autouse=True)
def cheap_drafts(monkeypatch, untimed):
    """A tiny model's steps are all overhead, so these are given the costs of a large one's."""
    monkeypatch.setattr("causeway.runners.plan.Plan.draft_cost", 0.05)
    monkeypatch.setattr("causeway.runners.cpu.loading._STEP_OVERHEAD_ROWS", {})
    monkeypatch.setattr("causeway.runners.cpu.loading._USUAL_STEP_OVERHEAD_ROWS", 20)


def prompts(*lengths):
    return [np.random.default_rng(n).integers(4, 300, n).tolist() for n in lengths]


def counting(llm):
    watch_steps(llm, (steps := []).append)
    return llm, steps


def draft_rows(llm):
    runner, rows = llm._service.runner.draft.runner(), []
    launch = runner.launch
    runner.launch = lambda chunks: (rows.extend(len(c.tokens) for c in chunks), launch(chunks))[1]
    return rows


@pytest.mark.parametrize("parameters", PARAMETERS)
@pytest.mark.parametrize("draft", ["self", "a checkpoint"])
def test_a_reply_is_the_same_bits_in_fewer_steps(tiny_folder, draft, parameters):
    plain, plain_steps = counting(LLM(tiny_folder, speculate=False))
    drafted, steps = counting(
        LLM(tiny_folder, draft_model="self" if draft == "self" else tiny_folder)
    )
    for some in (prompts(70), prompts(70, 3)):  # the second time, with the first's blocks cached
        found, expected = (llm.generate(some, **LONG, **parameters) for llm in (drafted, plain))
        assert [reply.tokens for reply in found] == [reply.tokens for reply in expected]
    assert len(steps) < len(plain_steps) * (0.9 if draft == "self" else 0.5)


@pytest.mark.slow
def test_a_real_model_drafts_for_itself():
    question = [{"role": "user", "content": "Why is the sky blue?"}]
    asked = {"max_new_tokens": 30, "temperature": 0.7, "seed": 5, "details": True}
    drafted, steps = counting(LLM(SMOLLM2, draft_model="self"))
    assert drafted.chat(question, **asked).tokens == LLM(SMOLLM2).chat(question, **asked).tokens
    assert len(steps) < 22


@pytest.mark.parametrize("draft", ["self", "a checkpoint"])
def test_preemption_changes_nothing(tiny_folder, draft):
    draft_model = "self" if draft == "self" else tiny_folder
    memory = 5 * 16384 * (1 if draft == "self" else 2)  # five blocks
    llm = LLM(tiny_folder, draft_model=draft_model, kv_cache_memory=memory)
    found, expected = (one.generate(prompts(40, 41, 42), **LONG) for one in (llm, LLM(tiny_folder)))
    assert [reply.tokens for reply in found] == [reply.tokens for reply in expected]
    assert llm._service.engines.schedulers[0].preemptions > 0


def test_a_draft_reads_a_cached_prompt_only_once(tiny_folder):
    llm = LLM(tiny_folder, draft_model=tiny_folder)
    rows = draft_rows(llm)
    for longest in (200, 200 - 192):
        rows.clear()
        llm.generate(prompts(200), max_new_tokens=9, eos_token_id=[])
        assert longest <= max(rows) <= longest + 1


def test_a_draft_that_guesses_wrongly_is_given_up(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("causeway.runners.plan.Plan.draft_cost", 0.3)
    stranger = tiny.random_model(tmp_path, seed=1, spare_rows=30, max_position_embeddings=500)
    llm = LLM(tiny_folder, draft_model=stranger)
    rows, asked = draft_rows(llm), LONG | {"max_new_tokens": 600, "temperature": 1, "seed": 1}
    assert llm.generate("Hi", **asked).tokens == LLM(tiny_folder).generate("Hi", **asked).tokens
    assert 0 < len(rows) < 40


def test_under_load_the_draft_does_not_run(tiny_folder, monkeypatch):
    monkeypatch.setattr("causeway.runners.cpu.loading._USUAL_STEP_OVERHEAD_ROWS", 4)
    monkeypatch.setattr("causeway.runners.plan.Plan.draft_cost", 0.35)
    llm = LLM(tiny_folder, draft_model="self")
    rows = draft_rows(llm)
    llm.generate(prompts(*range(2, 18)), max_new_tokens=5, eos_token_id=[])
    assert not rows
    llm.generate(prompts(2), max_new_tokens=5, eos_token_id=[])
    assert rows


def test_a_draft_that_fails_costs_no_reply(tiny_folder, caplog):
    llm = LLM(tiny_folder, draft_model="self")
    llm._service.runner.draft.runner().launch = lambda chunks: 1 / 0
    assert llm.generate("Hi", **LONG).tokens == LLM(tiny_folder).generate("Hi", **LONG).tokens
    assert caplog.text.count("the draft model failed") == 1


def test_by_default_a_large_model_makes_its_draft_without_delaying_a_reply(
    tiny_folder, monkeypatch
):
    from causeway.runners.cpu.packing import Packer

    assert LLM(tiny_folder)._service.runner.draft is None
    monkeypatch.setattr("causeway.runners.cpu.loading._SELF_DRAFT_WEIGHTS", 0)
    for declined in ({"draft_model": "none"}, {"speculate": False}, {"quantize": "int8"}):
        assert LLM(tiny_folder, **declined)._service.runner.draft is None
    llm, steps = counting(LLM(tiny_folder, dtype="float32"))
    allowed, pack = threading.Event(), Packer.pack
    monkeypatch.setattr(Packer, "pack", lambda *a, **k: allowed.wait(60) and pack(*a, **k))
    first = llm.generate("Hi", **LONG)
    undrafted = len(steps)
    allowed.set()
    eventually(llm._service.runner.draft.runner)
    assert llm.generate("Hi", **LONG).tokens == first.tokens
    assert len(steps) - undrafted < undrafted


def test_no_default_draft_is_made_where_memory_is_short(tiny_folder, monkeypatch):
    monkeypatch.setattr("causeway.runners.cpu.loading._SELF_DRAFT_WEIGHTS", 0)
    monkeypatch.setattr("causeway.runners.plan.Plan.spare", lambda plan: 2**20 + 1000)
    assert LLM(tiny_folder, kv_cache_memory="1MiB")._service.runner.draft is None


def test_the_interpreter_exits_while_a_draft_is_being_made():
    script = f"""
import causeway, causeway.runners.cpu.loading as loading
loading._SELF_DRAFT_WEIGHTS = 0
print(causeway.LLM({SMOLLM2!r})._service.runner.draft.runner())
"""
    result = python("-c", script)
    assert (result.returncode, result.stdout, result.stderr) == (0, "None\n", "")


def test_a_draft_that_cannot_be_used_is_refused(tiny_folder, tmp_path):
    foreign = tiny.random_model(tmp_path, tokenizers.sentencepiece())
    for options, message in [
        ({"draft_model": foreign}, "another tokenizer"),
        ({"draft_model": "self", "speculate": False}, "speculation, which is off"),
        ({"draft_model": "self", "runner": "torch"}, "draft_model is for the native runner"),
    ]:
        with pytest.raises(LoadError, match=message):
            LLM(tiny_folder, **options)
