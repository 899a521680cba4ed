"""Models with a recurrent state: snapshots, drafts that are taken back, and failed steps."""

import numpy as np
import pytest

from causeway import LLM
from tests.support import ids, oracle, watch_steps
from tests.support.cases import build_case
from tests.support.gpu import use_gpu_runner

GREEDY = {"temperature": 0, "eos_token_id": [], "details": True}
# As Qwen's does, it opens a thought for the reply, and leaves earlier thoughts out.
FORGETFUL = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content.split('</think>')[-1] }}[end]{% endfor %}"
    "{% if add_generation_prompt %}[assistant]<think>{% endif %}"
)


@pytest.fixture(scope="module", params=["lfm2", "qwen3.5"])
def folder(request, tmp_path_factory):
    return build_case(tmp_path_factory.mktemp("hybrid"), request.param)


@pytest.fixture(params=["cpu", "gpu", "torch"])
def load(request, folder, monkeypatch):
    if request.param == "gpu":
        use_gpu_runner(monkeypatch, "torch")
    monkeypatch.setenv("CAUSEWAY_RUNNER", "torch" if request.param == "torch" else "native")
    return lambda **options: LLM(folder, dtype="float32", **options)


def count_rows(llm):
    rows = []
    watch_steps(llm, lambda chunks: rows.append(sum(len(c.tokens) for c in chunks)))
    return rows


def assert_same(found, expected):
    assert ids(found) == ids(expected)
    scores = ([token.logprob for token in reply.tokens] for reply in (found, expected))
    np.testing.assert_allclose(*scores, atol=1e-4)


def test_a_third_turn_computes_only_the_last_reply_and_the_new_message(load):
    llm, messages, lengths = load(chat_template=FORGETFUL), [], []
    for turn in range(3):
        messages.append({"role": "user", "content": f"Question {turn}. " * 9})
        reply = llm.chat(messages, max_new_tokens=40, **GREEDY)
        lengths.append(reply.prompt_length)
        messages.append({"role": "assistant", "content": "Hm.</think>An answer."})
    assert lengths[1] - 48 <= reply.cached_length <= lengths[1]
    cold = load(chat_template=FORGETFUL).chat(messages[:-1], max_new_tokens=40, **GREEDY)
    assert_same(reply, cold)


def test_a_reply_that_is_sent_back_as_it_was_is_not_computed_again(load):
    llm, prompt = load(), oracle.random_tokens(50)
    text = prompt + ids(llm.generate(prompt, max_new_tokens=90, **GREEDY)) + [5] * 20
    warm = llm.generate(text, max_new_tokens=4, **GREEDY)
    assert warm.cached_length == 128
    assert_same(warm, load().generate(text, max_new_tokens=4, **GREEDY))


def test_a_shared_system_prompt_is_found_once_two_prompts_have_parted_there(load):
    llm, shared = load(), oracle.random_tokens(100)
    prompts = [shared + oracle.random_tokens(90, seed) for seed in (1, 2, 3)]
    replies = [llm.generate(prompt, max_new_tokens=4, **GREEDY) for prompt in prompts]
    assert [reply.cached_length for reply in replies] == [0, 0, 96]
    assert_same(replies[2], load().generate(prompts[2], max_new_tokens=4, **GREEDY))


def test_samples_share_their_prompt(load):
    llm, prompt = load(speculate=False), oracle.random_tokens(215)
    rows = count_rows(llm)
    replies = llm.generate(prompt, n=4, max_new_tokens=2, seed=1, temperature=1, details=True)
    assert sum(rows) <= 215 + 3 * 23 + 4
    for reply in replies:
        scores = llm.score(prompt + ids(reply)).logprobs[-len(reply.tokens) :]
        np.testing.assert_allclose([token.logprob for token in reply.tokens], scores, atol=1e-4)


@pytest.mark.parametrize("device", ["cpu", "gpu"])
@pytest.mark.parametrize("draft_model", ["none", "self"])
def test_drafts_change_no_token(folder, device, draft_model, monkeypatch, untimed):
    if device == "gpu":
        use_gpu_runner(monkeypatch, "torch")
    asked = GREEDY | {"max_new_tokens": 90, "logit_bias": {5: 9, 6: 9, 7: 9}}
    asked |= {"temperature": 1, "seed": 3}
    prompt = [5, 6, 7, 5, 6, 6] * 7
    llm, drafted = LLM(folder, dtype="float32", draft_model=draft_model), []
    watch_steps(llm, lambda chunks: drafted.append(chunks[0].drafts))
    reply = llm.generate(prompt, **asked)
    assert_same(reply, LLM(folder, dtype="float32", speculate=False).generate(prompt, **asked))
    assert len(drafted) < 90 < len(drafted) + sum(drafted)  # some were taken, and some taken back
    text = prompt + ids(reply)  # its snapshot was made among drafts
    warm = llm.generate(text, **GREEDY, max_new_tokens=2)
    assert warm.cached_length >= 96
    assert_same(warm, LLM(folder, dtype="float32").generate(text, **GREEDY, max_new_tokens=2))


def test_a_step_that_fails_after_moving_the_states_costs_its_neighbours_nothing(load):
    llm, prompts = load(speculate=False), [oracle.random_tokens(n, n) for n in (70, 9, 40)]
    expected = load().generate(prompts, max_new_tokens=30, **GREEDY)
    runner = llm._service.runner
    launch = runner.launch

    def faulty(chunks):
        step = launch(chunks)
        if any(chunk.start == 20 for chunk in chunks):
            raise MemoryError("planted")
        return step

    runner.launch = faulty
    replies = llm.generate(prompts, max_new_tokens=30, **GREEDY)
    assert "planted" in replies[1].error
    for index in (0, 2):
        assert_same(replies[index], expected[index])
