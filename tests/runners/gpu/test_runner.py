"""The whole GPU runner, against transformers in float32."""

import numpy as np
import pytest

from causeway import LLM, ChatHandler
from causeway.runners.base import PENDING
from tests.support import SMOLLM2, ids, oracle, watch_steps
from tests.support.cases import CASES, build_case
from tests.support.gpu import HAS_GPU, torch, use_gpu_runner

pytest.importorskip("triton")

FAMILIES = [
    "llama",
    "llama-biases",
    "mistral",
    "qwen2",
    "qwen3",
    "gemma2",
    "gemma3",
    "smollm3",
    "phi4-mini",
    "olmo2",
    "mixtral",
    "gpt2",
    "lfm2-moe",
    "qwen3.5-moe",
    "gemma4",
    "gemma4-moe",
    "gpt-oss",
]
BEST = "graphs" if HAS_GPU else "triton"


@pytest.fixture
def runner(monkeypatch):
    use_gpu_runner(monkeypatch, "graphs" if HAS_GPU else "torch", measure_memory=True)


@pytest.mark.parametrize("case", FAMILIES)
@pytest.mark.slow
def test_each_family_matches_on_triton(case, tmp_path, monkeypatch):
    use_gpu_runner(monkeypatch, BEST)
    monkeypatch.setattr("causeway.runners.gpu.kernels.attention._PROGRAMS", 256 if HAS_GPU else 8)
    model = oracle.load(build_case(tmp_path, case))
    llm = LLM(tmp_path, dtype="float32")
    assert "Triton" in llm._service.runner.description
    oracle.assert_matches(llm, model, [[7], oracle.random_tokens(50)], new_tokens=2)


@pytest.mark.parametrize("case", CASES)
def test_each_case_matches_on_the_reference_kernels(case, tmp_path, monkeypatch):
    use_gpu_runner(monkeypatch, "torch")
    model = oracle.load(build_case(tmp_path, case))
    prompts = [oracle.random_tokens(length, seed=length) for length in (1, 37, 600)]
    oracle.assert_matches(LLM(tmp_path, dtype="float32"), model, prompts)


@pytest.mark.slow
def test_real_checkpoint_gives_transformers_reply(runner):
    tokenizer = oracle.transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    messages = [{"role": "user", "content": "Name a river."}]
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    theirs = oracle.load(SMOLLM2).generate(
        prompt := torch.tensor([tokenizer(text).input_ids]), max_new_tokens=12, do_sample=False
    )
    handler = ChatHandler(SMOLLM2, dtype="float32", max_context=256)
    (reply,) = handler({"inputs": messages, "temperature": 0, "max_new_tokens": 12})
    expected = tokenizer.decode(theirs[0, prompt.shape[1] :], skip_special_tokens=True)
    assert reply["generated_text"] == expected.strip()


@pytest.mark.parametrize(("quantize", "most_error"), [("int8", 0.1), ("int4", 0.8)])
def test_quantised_scores_are_near(runner, tiny_folder, quantize, most_error):
    tokens = oracle.random_tokens(70)
    exact = oracle.logprobs(oracle.load(tiny_folder), tokens)
    error = np.abs(LLM(tiny_folder, quantize=quantize).score(tokens).logprobs - exact).mean()
    assert 0 < error < most_error


def test_weights_are_read_a_few_rows_at_a_time(runner, tiny_folder, monkeypatch):
    from causeway.checkpoint.formats.safetensors import _Stored

    whole, sizes, read = LLM(tiny_folder, quantize="int4"), [], _Stored.read
    monkeypatch.setattr("causeway.runners.gpu.tensors._READ_WEIGHTS", 1000)
    monkeypatch.setattr(_Stored, "read", lambda *a: (sizes.append(read(*a).size), read(*a))[1])
    assert LLM(tiny_folder, quantize="int4").score("Hello") == whole.score("Hello")
    assert max(sizes) <= 1000


@pytest.mark.parametrize(
    "parameters",
    [
        {"repetition_penalty": 1.3, "frequency_penalty": 0.4, "logit_bias": {9: 2}},
        {"temperature": 0.8, "top_k": 2, "seed": 1, "stop": ["a", "e"], "n": 2},
    ],
)
def test_steps_overlap_and_change_nothing(runner, tiny_folder, parameters):
    prompts = [oracle.random_tokens(length, seed=length) for length in range(20, 40)]
    replies, pending = [], []
    for overlaps in (True, False):
        llm = LLM(tiny_folder, dtype="float32", speculate=False)
        object.__setattr__(llm._service.runner.capacity, "overlaps", overlaps)
        pending.append(steps := [])
        watch_steps(llm, lambda chunks, steps=steps: steps.append(chunks[0].tokens == (PENDING,)))
        replies.append([r.tokens for r in llm.generate(prompts, max_new_tokens=30, **parameters)])
    assert replies[0] == replies[1]
    assert np.mean(pending[0]) > 0.7
    assert not any(pending[1])


def test_speculation_and_the_prefix_cache_change_nothing(runner, tiny_folder, untimed):
    prompt = oracle.random_tokens(70)
    repetitive = {"max_new_tokens": 60, "logit_bias": {5: 50, 6: 50}, "details": True}
    llm, steps = LLM(tiny_folder, dtype="float32"), []
    watch_steps(llm, steps.append)
    cold, warm = (llm.generate(prompt, **repetitive) for _ in range(2))
    plain = LLM(tiny_folder, dtype="float32", speculate=False).generate(prompt, **repetitive)
    assert ids(cold) == ids(warm) == ids(plain)
    assert warm.cached_length == 64
    assert len(steps) < 2 * 60


def test_a_grammar_is_followed(runner, tiny_folder):
    grammar = {"type": "regex", "value": "The answer is [0-9]{3}"}
    text = LLM(tiny_folder).generate("Go", grammar=grammar, temperature=1).text
    assert (text[:14], text[14:].isdigit(), len(text)) == ("The answer is ", True, 17)


@pytest.mark.parametrize("draft", ["self", "a checkpoint"])
def test_a_draft_saves_steps(runner, tiny_folder, draft, monkeypatch, untimed):
    monkeypatch.setattr("causeway.runners.plan.Plan.draft_cost", 0.05)
    asked = {"max_new_tokens": 40, "eos_token_id": [], "repetition_penalty": 1.5}
    draft_model = "self" if draft == "self" else tiny_folder
    llm, steps = LLM(tiny_folder, dtype="float32", draft_model=draft_model), []
    watch_steps(llm, steps.append)
    plain = LLM(tiny_folder, dtype="float32", speculate=False)
    assert ids(llm.generate("Hi", **asked)) == ids(plain.generate("Hi", **asked))
    assert len(steps) < 35
