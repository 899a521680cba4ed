"""The torch runner's numbers, against transformers' plain forward pass."""

import json

import pytest

from causeway import LLM, LoadError
from testbed import tiny
from tests.runners.transformers import architectures
from tests.runners.transformers.architectures import GROUPED, PROMPTS, REMOTE
from tests.support import SMOLLM2, ids, oracle, watch_steps

torch = oracle.torch
PAGED, ALONE = "paged", "alone"
PATHS = {
    **dict.fromkeys(["mixtral", "qwen3_moe", "gemma2", "gemma3_text", "phi3", "granite"], PAGED),
    **dict.fromkeys(["gpt_neox", "olmo2", "deepseek_v3"], PAGED),
    **dict.fromkeys(["bloom", "opt", "falcon"], PAGED),
    **dict.fromkeys(["gpt2", "mamba", "jamba"], ALONE if oracle.IS_V4 else PAGED),
    REMOTE: ALONE,
}


@pytest.fixture(autouse=True)
def on_torch(monkeypatch):
    monkeypatch.setenv("CAUSEWAY_RUNNER", "torch")


@pytest.mark.parametrize("name", PATHS)
@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_a_ragged_batch_matches(name, device, tmp_path, request):
    if device == "gpu":
        request.getfixturevalue("as_on_a_gpu")
    assert architectures.check(architectures.build(tmp_path, name), name, "torch") == PATHS[name]


@pytest.mark.slow
def test_smollm2_matches():
    llm = LLM(SMOLLM2, runner="torch", dtype="float32")
    oracle.assert_matches(llm, oracle.load(SMOLLM2), PROMPTS[:2], new_tokens=3)


def test_chunks_the_prefix_cache_and_preemption_change_nothing(tmp_path):
    folder = architectures.build(tmp_path, "mixtral")
    llm, model = LLM(folder, kv_cache_memory="192KiB"), oracle.load(folder)  # six blocks
    prompts = [oracle.random_tokens(length) for length in (60, 90, 62, 30)]
    replies = llm.generate(prompts, max_new_tokens=40, eos_token_id=[])
    assert list(map(ids, replies)) == [oracle.greedy(model, prompt, 40) for prompt in prompts]
    assert replies[1].cached_length == 32
    assert llm._service.engines.loops[0].engine.scheduler.preemptions > 0


@pytest.mark.parametrize("name", ["cohere", "bloom"])
def test_a_repetition_penalty_counts_the_prompt_the_cache_and_the_reply(name, tmp_path):
    folder, prompt = architectures.build(tmp_path, name), oracle.random_tokens(70)
    asked = {"max_new_tokens": 30, "min_new_tokens": 30, "repetition_penalty": 1.5}
    theirs = oracle.load(folder).generate(torch.tensor([prompt]), **asked)[0, 70:].tolist()
    llm = LLM(folder)
    assert [ids(llm.generate(prompt, **asked)) for _ in range(2)] == [theirs] * 2


def test_speculation_saves_steps_and_changes_nothing(tiny_folder, untimed):
    repetitive = {"max_new_tokens": 60, "logit_bias": {5: 50, 6: 50}}
    llm, steps = LLM(tiny_folder, runner="torch"), []
    watch_steps(llm, steps.append)
    plain = LLM(tiny_folder, runner="torch", speculate=False)
    assert ids(llm.generate("Hi", **repetitive)) == ids(plain.generate("Hi", **repetitive))
    assert len(steps) < 60


@pytest.mark.parametrize("is_right", [True, False])
@pytest.mark.slow
def test_tritons_attention_is_used_if_it_passes_the_self_check(
    is_right, tmp_path, monkeypatch, as_on_a_gpu
):
    kernels = pytest.importorskip("causeway.runners.gpu.kernels.attention")
    if torch.cuda.is_available():
        pytest.skip("this needs Triton's interpreter")
    monkeypatch.setattr("causeway.runners.transformers.selfcheck.can_run_triton", lambda _: True)
    monkeypatch.setenv("CAUSEWAY_GPU_KERNELS", "triton")
    monkeypatch.setattr(kernels, "_PROGRAMS", 8)
    if not is_right:
        monkeypatch.setattr(kernels, "attention", lambda query, *_: query)
    llm = LLM(folder := architectures.build(tmp_path, "mixtral"))
    assert "paged" in llm._service.runner.description
    assert ("Triton" in llm._service.runner.description) == is_right
    oracle.assert_matches(llm, oracle.load(folder), PROMPTS[:2], new_tokens=2)


def test_a_prompt_longer_than_a_step_matches(tmp_path):
    folder = oracle.build(tmp_path, "mistral", **oracle.AWKWARD, sliding_window=45)
    prompts = [[5], oracle.random_tokens(600)]
    oracle.assert_matches(LLM(folder, runner="torch"), oracle.load(folder), prompts)


LONG_FACTORS = {"short_factor": [1.0] * 8, "long_factor": [1.0 + n for n in range(8)]}
STRETCHED = {
    "phi3": {
        "original_max_position_embeddings": 40,
        "rope_scaling": {"type": "longrope", **LONG_FACTORS},
    },
    "llama": {
        "max_position_embeddings": 40,
        "rope_scaling": {"rope_type": "dynamic", "factor": 4.0},
    },
}


@pytest.mark.parametrize("name", STRETCHED)
def test_a_request_past_the_original_context_leaves_its_neighbours_alone(name, tmp_path):
    folder = oracle.build(tmp_path, name, **GROUPED | STRETCHED[name])
    prompts = [oracle.random_tokens(length) for length in (120, 34, 70)]  # with a common prefix
    replies = LLM(folder).generate(prompts, max_new_tokens=4, eos_token_id=[], details=True)
    for prompt, reply in zip(prompts, replies, strict=True):
        theirs = oracle.load(folder).generate(  # a fresh one: dynamic RoPE has a memory
            torch.tensor([prompt]),
            max_new_tokens=4,
            eos_token_id=0,
            output_logits=True,
            return_dict_in_generate=True,
        )
        assert ids(reply) == theirs.sequences[0, -4:].tolist()
        expected = [float(logits.log_softmax(-1).max()) for logits in theirs.logits]
        assert [token.logprob for token in reply.tokens] == pytest.approx(expected, abs=1e-3)


def test_a_reply_may_cross_the_original_context(tmp_path):
    folder = oracle.build(tmp_path, "phi3", **GROUPED | STRETCHED["phi3"])
    prompt = oracle.random_tokens(36)
    reply = LLM(folder).generate(prompt, max_new_tokens=10, eos_token_id=[])
    assert ids(reply) == oracle.greedy(oracle.load(folder), prompt, 10)


def test_attention_that_fails_the_self_check_is_not_used(tmp_path, monkeypatch, as_on_a_gpu):
    monkeypatch.setattr("causeway.runners.torch.attention._attend", lambda q, *_: q)
    llm = LLM(folder := architectures.build(tmp_path, "cohere"))
    assert "with its own attention" in llm._service.runner.description
    oracle.assert_matches(llm, oracle.load(folder), PROMPTS)


def test_transformers_5s_spelling_reaches_any_version(tmp_path):
    folder = oracle.build(tmp_path, "cohere", **GROUPED, rope_theta=77.0)
    model, rope = oracle.load(folder), {"rope_type": "default", "rope_theta": 77.0}
    tiny.edit_json(folder / "config.json", rope_theta=..., rope_scaling=..., rope_parameters=rope)
    oracle.assert_matches(LLM(folder), model, PROMPTS)


def test_pickled_weights_load_but_pickled_code_does_not(tmp_path):
    folder = architectures.build(tmp_path, "llama")
    model = oracle.load(folder)
    (folder / "model.safetensors").unlink()
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    oracle.assert_matches(LLM(folder), model, PROMPTS)

    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save({"weight": Payload()}, folder / "pytorch_model.bin")
    with pytest.raises(LoadError):
        LLM(folder)
    assert not (tmp_path / "ran").exists()


def test_missing_tensors_are_not_filled_with_noise(tmp_path):
    folder = architectures.build(tmp_path, "cohere")
    tiny.edit_json(folder / "config.json", num_hidden_layers=3)
    with pytest.raises(LoadError, match=r"has no tensor model\.layers\.2"):
        LLM(folder)


def test_a_quantised_checkpoint_is_handed_to_transformers(tmp_path):
    folder = architectures.build(tmp_path, "llama")
    tiny.edit_json(folder / "config.json", quantization_config={"quant_method": "gptq", "bits": 4})
    with pytest.raises(
        LoadError, match=r"(?i)cannot load .*(gptq|optimum)"
    ):  # which is not installed
        LLM(folder)


def test_remote_code_needs_the_opt_in(tmp_path, monkeypatch):
    folder = architectures.build(tmp_path, REMOTE)
    with pytest.raises(LoadError, match="trust_remote_code=True or HF_TRUST_REMOTE_CODE=1"):
        LLM(folder)
    monkeypatch.setenv("HF_TRUST_REMOTE_CODE", "1")
    assert LLM(folder).generate("Hi", max_new_tokens=2).error is None


_OWN_TOKENIZER = """
import transformers


class Letters(transformers.PreTrainedTokenizer):
    vocab_size = 200

    def get_vocab(self):
        return {chr(code): code for code in range(200)}

    def _tokenize(self, text):
        return list(text)

    def _convert_token_to_id(self, token):
        return ord(token[0])

    def _convert_id_to_token(self, index):
        return chr(index)

    def convert_tokens_to_string(self, tokens):
        return "".join(tokens)
"""


def test_a_tokenizer_in_the_checkpoints_own_code(tmp_path):
    folder = architectures.build(tmp_path, "llama")
    (folder / "tokenizer.json").unlink()
    (folder / "letters.py").write_text(_OWN_TOKENIZER)
    settings = {
        "auto_map": {"AutoTokenizer": ["letters.Letters", None]},
        "tokenizer_class": "Letters",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    with pytest.raises(LoadError, match="trust_remote_code"):
        LLM(folder)
    llm = LLM(folder, trust_remote_code=True)
    assert [token.id for token in llm.score("a b").tokens] == [97, 32, 98]
    assert llm.generate("a", max_new_tokens=2, logit_bias={122: 100}).text == "zz"
