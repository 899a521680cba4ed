"""The native runner's numbers, against transformers in float32."""

import numpy as np
import pytest

from causeway import LLM
from causeway.runners.cpu.kernels import instruction_sets
from testbed import tiny
from tests.support import DISTILGPT2, SMOLLM2, ids, oracle
from tests.support.cases import CASES, build_case
from tests.support.gpu import use_gpu_runner


@pytest.fixture(autouse=True)
def native(monkeypatch):
    monkeypatch.setenv("CAUSEWAY_RUNNER", "native")


STORY = (
    "The causeway was built in 1872, of stone from the island, and the sea covers it twice a day. "
    "Travellers who misjudge the tide wait in a wooden refuge on stilts, where someone has left "
    "a kettle, a deck of cards and a table of the tides for the year. def crossing(hour): "
    "return hour % 12 < 6  # roughly\nMost of them read the table only afterwards."
)


@pytest.mark.parametrize("case", CASES)
def test_tiny_checkpoint_matches_on_every_instruction_set(case, tmp_path, monkeypatch):
    model = oracle.load(build_case(tmp_path, case))
    prompts = [oracle.random_tokens(length, seed=length) for length in (1, 37, 600)]
    expected = oracle.logprobs(model, prompts[-1])
    for isa in instruction_sets():
        monkeypatch.setenv("CAUSEWAY_ISA", isa)
        oracle.assert_matches(LLM(tmp_path, dtype="float32"), model, prompts)
        assert np.abs(LLM(tmp_path).score(prompts[-1]).logprobs - expected).mean() < 0.02


@pytest.mark.parametrize("name", [SMOLLM2, DISTILGPT2])
@pytest.mark.slow
def test_real_checkpoint_matches_on_every_instruction_set(name, monkeypatch):
    model = oracle.load(name)
    tokens = [token.id for token in LLM(name).score(STORY).tokens]
    expected, continued = oracle.logprobs(model, tokens), oracle.greedy(model, tokens[:12], 16)
    theirs = np.abs(oracle.logprobs(oracle.load(name, "bfloat16"), tokens) - expected).mean()
    for isa in instruction_sets():
        monkeypatch.setenv("CAUSEWAY_ISA", isa)
        exact = LLM(name, dtype="float32")
        np.testing.assert_allclose(exact.score(tokens).logprobs, expected, atol=1e-3, rtol=0)
        reply = exact.generate(tokens[:12], max_new_tokens=16, temperature=0, eos_token_id=[])
        assert [token.id for token in reply.tokens] == continued
        assert np.abs(LLM(name).score(tokens).logprobs - expected).mean() < theirs


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_dtype_rounds_weights_as_torch_does(dtype, tmp_path):
    whole = oracle.build(tmp_path / "whole", "llama", **oracle.AWKWARD)
    model = oracle.load(whole)
    for parameter in model.parameters():
        if parameter.dim() == 2:
            parameter.data = parameter.data.to(getattr(oracle.torch, dtype))
    model.save_pretrained(rounded := oracle.build(tmp_path / "rounded", "llama", **oracle.AWKWARD))
    tokens = oracle.random_tokens(50)
    assert LLM(whole, dtype=dtype).score(tokens) == LLM(rounded).score(tokens)


def test_absent_keys_take_the_familys_defaults(tmp_path):
    folder = oracle.build(tmp_path, "qwen3", **oracle.AWKWARD | {"head_dim": 128})
    absent = [
        "head_dim",
        "rms_norm_eps",
        "rope_parameters",
        "rope_theta",
        "hidden_act",
        "layer_types",
    ]
    tiny.edit_json(folder / "config.json", **dict.fromkeys(absent, ...))
    llm = LLM(folder, dtype="float32")
    oracle.assert_matches(llm, oracle.load(folder), [oracle.random_tokens(40)])


@pytest.mark.skipif(oracle.IS_V4, reason="transformers 4 slides the wrong layers of Qwen2")
def test_qwen_slides_only_its_upper_layers(tmp_path):
    window = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}
    folder = oracle.build(tmp_path, "qwen2", **oracle.AWKWARD, **window)
    tiny.edit_json(folder / "config.json", layer_types=...)
    llm = LLM(folder, dtype="float32")
    oracle.assert_matches(llm, oracle.load(folder), [oracle.random_tokens(70)])


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_a_reply_that_outgrows_the_short_rope_is_computed_again(tmp_path, device, monkeypatch):
    if device == "gpu":
        use_gpu_runner(monkeypatch, "torch")
    model = oracle.load(build_case(tmp_path, "phi4-mini"))
    llm = LLM(tmp_path, dtype="float32")
    text = oracle.random_tokens(20) * 9  # which prompt lookup guesses from
    for length in (100, 155, 160, 161, 100):  # they share blocks only on one side of 160
        reply = llm.generate(text[:length], max_new_tokens=12, temperature=0, eos_token_id=[])
        assert ids(reply) == oracle.greedy(model, text[:length], 12)
        found = llm.score(text[:length]).logprobs
        np.testing.assert_allclose(found, oracle.logprobs(model, text[:length]), atol=1e-3, rtol=0)
