"""The model that is served is the one that was saved, or else it is refused."""

import importlib.metadata
import json

import pytest

import causeway
from causeway import LLM, LoadError, RequestError
from testbed import tiny, tokenizers
from tests.support import oracle

peft = pytest.importorskip("peft")
torch, transformers = oracle.torch, oracle.transformers
PROMPTS = [oracle.random_tokens(length, seed=length) for length in (5, 70)]
TIED = oracle.AWKWARD | {"tie_word_embeddings": True}
RUNNERS = pytest.mark.parametrize("runner", ["auto", "torch"])
needs_5 = pytest.mark.skipif(oracle.IS_V4, reason="transformers 4 does otherwise")


def adapt(model, base, folder, config):
    model = peft.get_peft_model(model, config)
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) * 0.1 * parameter.requires_grad
    model.save_pretrained(folder)
    tiny.edit_json(folder / "adapter_config.json", base_model_name_or_path=str(base))
    return folder


def test_gemma4_with_wider_global_heads(tmp_path):
    sizes = {
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "head_dim": 16,
        "global_head_dim": 32,
    }
    sizes |= {"layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 8}
    sizes |= {"vocab_size_per_layer_input": 331, "hidden_size_per_layer_input": 16}
    folder = oracle.build(tmp_path, "gemma4_text", **oracle.AWKWARD | sizes)
    oracle.assert_matches(LLM(folder, dtype="float32"), oracle.load(folder), PROMPTS)


@needs_5
def test_a_window_that_the_model_never_applies(tmp_path):
    sizes = {"hidden_size": 64, "ffn_dim": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    folder = oracle.build(tmp_path, "moshi", **sizes, sliding_window=24)
    llm = LLM(folder, dtype="float32")
    assert "paged" in llm._service.runner.description
    oracle.assert_matches(llm, oracle.load(folder), PROMPTS)


@needs_5
@pytest.mark.parametrize("inner", [{}, {"original_max_position_embeddings": 320}])
def test_yarn_with_its_original_length_at_the_top_level(tmp_path, inner):
    folder = oracle.build(tmp_path, "qwen2", **oracle.AWKWARD)
    scaling = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 100.0, **inner}
    tiny.edit_json(
        folder / "config.json", rope_parameters=scaling, original_max_position_embeddings=32
    )
    llm = LLM(folder, dtype="float32", runner="native")
    oracle.assert_matches(llm, oracle.load(folder), PROMPTS)


@RUNNERS
@pytest.mark.parametrize("as_adapter", [False, True])
def test_a_classifier_does_not_generate(tmp_path, runner, as_adapter):
    folder = base = oracle.build(tmp_path / "base", "qwen3", **TIED)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(base)
    if as_adapter:
        config = peft.LoraConfig(task_type="SEQ_CLS", target_modules=["q_proj"])
        folder = adapt(model, base, tmp_path / "adapter", config)
    else:
        model.save_pretrained(base)
    with pytest.raises(RequestError, match="use it to classify"):
        LLM(folder, runner=runner).generate("Hi")


@RUNNERS
def test_a_layer_that_the_config_leaves_out_is_refused(tmp_path, runner):
    folder = oracle.build(tmp_path, "llama", **oracle.AWKWARD)
    tiny.edit_json(folder / "config.json", num_hidden_layers=1)
    with pytest.raises(LoadError, match=r"would leave unused, such as layers\.1\."):
        LLM(folder, runner=runner)


@RUNNERS
@pytest.mark.parametrize(
    "settings",
    [
        {"trainable_token_indices": {"lm_head": [50]}},
        {"trainable_token_indices": {"embed_tokens": [50]}},
        {"trainable_token_indices": {"embed_tokens": [50], "lm_head": [51]}},
        {"trainable_token_indices": [50]},
        {"modules_to_save": ["embed_tokens"]},
        {"modules_to_save": ["lm_head"]},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ],
    ids=json.dumps,
)
def test_tables_that_are_trained_on_a_tied_model(tmp_path, runner, settings):
    base = oracle.build(tmp_path / "base", "llama", **TIED)
    config = peft.LoraConfig(target_modules=["q_proj"], **settings)
    folder = adapt(oracle.load(base), base, tmp_path / "adapter", config)
    model = peft.PeftModel.from_pretrained(oracle.load(base), folder)
    oracle.assert_matches(LLM(folder, dtype="float32", runner=runner), model, [[7, 50, 51, 50, 9]])


@pytest.mark.parametrize(
    "setting",
    [
        {"init_lora_weights": "loftq"},
        {"layer_replication": [[0, 2], [1, 2]]},
        {"kasa_config": {"beta": 0.1}},
        {"a_method_of_next_year": True},
    ],
    ids=json.dumps,
)
def test_only_adapters_known_to_be_safe_share_a_base(tmp_path, setting):
    base = oracle.build(tmp_path / "base", "llama", **oracle.AWKWARD)
    folder = adapt(
        oracle.load(base), base, tmp_path / "a", peft.LoraConfig(target_modules=["q_proj"])
    )
    tiny.edit_json(folder / "adapter_config.json", **setting)
    with pytest.raises(LoadError, match=f"may change the base model itself, with {min(setting)}"):
        LLM(base, adapters={"a": folder})


@pytest.mark.parametrize("method", ["IA3", "LoHa", "LoKr", "AdaLora", "OFT", "HRA"])
def test_the_other_methods_that_share_a_base_leave_it_alone(tmp_path, method):
    base = oracle.build(tmp_path / "base", "llama", **oracle.AWKWARD)
    more = {
        "AdaLora": {"total_step": 9},
        "OFT": {"oft_block_size": 6},
        "IA3": {"feedforward_modules": []},
    }
    config = getattr(peft, f"{method}Config")(target_modules=["q_proj"], **more.get(method, {}))
    folder = adapt(oracle.load(base), base, tmp_path / "a", config)
    llm = LLM(base, adapters={"a": folder}, dtype="float32")
    tuned = peft.PeftModel.from_pretrained(oracle.load(base), folder)
    oracle.assert_matches(llm, tuned, PROMPTS[:1], adapter_id="a")
    oracle.assert_matches(llm, oracle.load(base), PROMPTS[:1])


def test_code_that_differs_from_the_built_in_model_is_not_passed_over(tmp_path):
    folder = tiny.random_model(tmp_path, auto_map={"AutoModelForCausalLM": "own.LoopedLlama"})
    with pytest.raises(LoadError, match="needs code of its own"):
        LLM(folder)
    LLM(folder, trust_remote_code=False)
    tiny.edit_json(folder / "config.json", auto_map={"AutoModelForCausalLM": "m.LlamaForCausalLM"})
    LLM(folder)


@pytest.fixture
def pickled(tmp_path):
    folder = oracle.build(tmp_path, "llama", **oracle.AWKWARD)
    state = {name: tensor.clone() for name, tensor in oracle.load(folder).state_dict().items()}
    torch.save(state, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    return folder


@RUNNERS
def test_no_pickle_is_opened_by_a_torch_that_could_run_its_code(pickled, runner, monkeypatch):
    LLM(pickled, runner=runner)
    version = importlib.metadata.version
    monkeypatch.setattr(
        importlib.metadata, "version", lambda n: "2.5.1" if n == "torch" else version(n)
    )
    monkeypatch.setattr(torch, "load", None)
    with pytest.raises(LoadError, match=r"could run code under torch 2\.5\.1"):
        LLM(pickled, runner=runner)


def test_use_safetensors_refuses_a_pickle(pickled):
    with pytest.raises(LoadError, match="use_safetensors is set"):
        causeway.AutoModelForCausalLM.from_pretrained(pickled, use_safetensors=True)


def test_special_tokens_are_split_as_transformers_splits_them(tmp_path):
    tokenizers.save(tokenizers.byte_level(), tmp_path, split_special_tokens=True)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path).encode("a<|end|>b")
    assert tokenizers.read(tmp_path).codec.encode("a<|end|>b") == theirs
    assert tokenizers.END not in theirs
