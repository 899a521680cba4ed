"""12-bit weights change nothing, and quantised ones little."""

import numpy as np
import pytest

from causeway import LLM, LikelihoodHandler, LoadError
from testbed import tiny
from tests.support import SMOLLM2

TOKENS = np.random.default_rng(0).integers(4, 300, 70).tolist()


def assert_same_logits(folder, **options):
    compact, plain = (
        LikelihoodHandler(folder, compact_weights=c, **options) for c in (True, False)
    )
    assert "12-bit" not in plain._service.runner.description
    for length in (1, 5, 13, 70):  # one tile, two, and a slice that is unpacked first
        payload = {"inputs": TOKENS[:length]}
        assert compact(payload)[0].tobytes() == plain(payload)[0].tobytes()
    return compact._service.runner.description


def test_12_bit_logits_equal_16_bit_logits(isa, tmp_path):
    def add_exceptions(tensors):
        for tensor in tensors.values():
            tensor.flat[::1999] *= 1e-9

    folder = tiny.random_model(tmp_path, changes=add_exceptions)
    assert ("12-bit" in assert_same_logits(folder, dtype="bfloat16")) == (isa != "portable")


@pytest.mark.slow
def test_12_bit_logits_equal_16_bit_logits_on_smollm2():
    assert "12-bit" in assert_same_logits(SMOLLM2)


def test_a_matrix_with_many_exceptions_stays_at_16_bits(tmp_path):
    def scatter(tensors):
        for tensor in tensors.values():
            tensor *= 2.0 ** -np.random.default_rng(0).integers(0, 60, tensor.shape)

    folder = tiny.random_model(tmp_path, changes=scatter)
    assert "12-bit" not in assert_same_logits(folder, dtype="bfloat16")


@pytest.mark.parametrize(("quantize", "most_error"), [("int8", 0.1), ("int4", 0.8)])
def test_quantised_scores_are_near(isa, tiny_folder, quantize, most_error):
    exact = LLM(tiny_folder, dtype="float32").score(TOKENS).logprobs
    error = np.abs(LLM(tiny_folder, quantize=quantize).score(TOKENS).logprobs - exact).mean()
    assert 0 < error < most_error


def test_a_quantised_model_still_answers():
    question = [{"role": "user", "content": "What is the capital of France?"}]
    assert "Paris" in LLM(SMOLLM2, quantize="int4").chat(question, max_new_tokens=20).text


def test_quantize_is_never_ignored(tiny_folder):
    with pytest.raises(LoadError, match="quantize"):
        LLM(tiny_folder, quantize="int8", dtype="float32")


def test_the_torch_runner_quantises_with_bitsandbytes_and_stays_paged(tiny_folder):
    pytest.importorskip("bitsandbytes")
    plain, rounded = (LLM(tiny_folder, runner="torch", quantize=q) for q in (None, "int8"))
    assert plain.score("Hello there") != rounded.score("Hello there")
    assert rounded._service.capacity.short_length is None


def test_keys_beyond_the_caches_range_stay_finite(isa, tmp_path):
    def enlarge(tensors):
        tensors["model.layers.0.self_attn.k_proj.weight"] *= 1e6

    scores = LLM(tiny.random_model(tmp_path, changes=enlarge)).score(TOKENS)
    assert np.isfinite(scores.logprobs).all()
