"""Wrappers, training's leftovers and quantised files, against the libraries that wrote them."""

import json
import re
import shutil

import numpy as np
import pytest

from causeway import LLM, LoadError
from causeway.checkpoint.folder import Folder
from causeway.checkpoint.tokenizer import read_tokenizer
from testbed import tiny, tokenizers
from tests.support import oracle

peft = pytest.importorskip("peft")
safetensors = pytest.importorskip("safetensors.torch")
torch, transformers = oracle.torch, oracle.transformers
TOKENS = oracle.random_tokens(40)
SIZES = oracle.AWKWARD | {"hidden_size": 96, "head_dim": 16, "intermediate_size": 160}
only_v5 = pytest.mark.skipif(oracle.IS_V4, reason="it is about what transformers 5 saves")


@pytest.fixture
def llama(tmp_path):
    return oracle.build(tmp_path / "llama", "llama", **SIZES)


def scores(model, tokens=TOKENS):
    return oracle.logprobs(model.eval(), tokens)


def assert_scores(folder, expected, runner="native", tokens=TOKENS, **options):
    found = LLM(folder, dtype="float32", runner=runner, **options).score(tokens).logprobs
    np.testing.assert_allclose(found, expected, atol=oracle.TOLERANCE, rtol=0)


def rewrite(path, change):
    safetensors.save_file(change(safetensors.load_file(path)), path, {"format": "pt"})


def wrapper(folder, kind):
    text = SIZES | {"vocab_size": oracle.VOCABULARY, "initializer_range": 0.2, "pad_token_id": 0}
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
    more = {"gemma3": {"mm_tokens_per_image": 4}, "smolvlm": {"pad_token_id": 0}}.get(kind, {})
    if kind != "gemma3":
        text["model_type"] = {"mistral3": "mistral", "smolvlm": "llama", "llama4": "llama4_text"}[
            kind
        ]
    if kind == "llama4":
        text |= {"intermediate_size_mlp": 64, "num_local_experts": 2}
        vision |= {"vision_output_dim": 32, "projector_input_dim": 32, "projector_output_dim": 32}
    config = transformers.AutoConfig.for_model(kind, text_config=text, vision_config=vision, **more)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for name, parameter in model.named_parameters():
        if ".experts." in name:  # transformers 4 leaves them uninitialised
            torch.nn.init.normal_(parameter, std=0.2)
    model.save_pretrained(folder)
    tokenizers.save(tokenizers.byte_level(), folder)
    return model


def adapt(model, base, folder, **config):
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, init_lora_weights=False, **config))
    for name, parameter in model.named_parameters():
        if "trainable_tokens" in name:
            parameter.data = torch.randn_like(parameter)
    model.save_pretrained(folder, save_embedding_layers=False)
    tiny.edit_json(folder / "adapter_config.json", base_model_name_or_path=str(base))
    return model


@pytest.mark.parametrize("runner", ["native", "torch"])
@pytest.mark.parametrize("kind", ["gemma3", "mistral3", "smolvlm"])
def test_a_wrapper_serves_its_text_model(tmp_path, kind, runner, caplog):
    assert_scores(tmp_path, scores(wrapper(tmp_path, kind)), runner)
    assert "no part of this model" not in caplog.text


def test_a_wrapper_whose_text_family_is_not_native(tmp_path):
    model = wrapper(tmp_path, "llama4").eval()
    oracle.assert_matches(LLM(tmp_path, dtype="float32"), model, [TOKENS, TOKENS[3:9]])


@only_v5
@pytest.mark.parametrize("runner", ["native", "torch"])
@pytest.mark.parametrize("names", ["model.language_model.", "language_model.model.", "model."])
def test_an_adapter_fits_a_wrapper_under_any_names(tmp_path, names, runner):
    model = wrapper(tmp_path / "base", "gemma3")
    plain = scores(model)
    expected = scores(
        adapt(model, tmp_path / "base", tmp_path, target_modules=["q_proj", "up_proj"])
    )
    assert np.abs(expected - plain).max() > 0.1
    rewrite(
        tmp_path / "adapter_model.safetensors",
        lambda saved: {k.replace("model.language_model.", names): v for k, v in saved.items()},
    )
    assert_scores(tmp_path, expected, runner)


@pytest.mark.parametrize("runner", ["native", "torch"])
@pytest.mark.parametrize("rows", [oracle.VOCABULARY, oracle.VOCABULARY + 2])
def test_trained_tokens(tmp_path, runner, rows):
    base = oracle.build(tmp_path / "base", "llama", tie_word_embeddings=True, **SIZES)
    model = oracle.load(base)
    model.resize_token_embeddings(rows)
    trained = {"trainable_token_indices": [rows - 1, rows - 2], "target_modules": ["q_proj"]}
    tokens = [*TOKENS[:5], rows - 1, 7, rows - 2, 8]
    assert_scores(tmp_path, scores(adapt(model, base, tmp_path, **trained), tokens), runner, tokens)


def test_an_adapter_on_fused_matrices(tmp_path):
    base = oracle.build(tmp_path / "base", "phi3", **SIZES)
    model = adapt(oracle.load(base), base, tmp_path, target_modules="all-linear")
    assert_scores(tmp_path, scores(model))


@pytest.mark.parametrize("runner", ["native", "torch"])
@pytest.mark.parametrize(
    ("place", "leftover"),
    [
        ("^", "_orig_mod."),
        ("^", "module."),
        ("^", "module._orig_mod."),
        ("(?=self_attn|mlp)", "_checkpoint_wrapped_module."),
    ],
)
def test_names_left_by_training(llama, place, leftover, runner):
    expected = scores(oracle.load(llama))
    rewrite(
        llama / "model.safetensors",
        lambda saved: {re.sub(place, leftover, k): v for k, v in saved.items()},
    )
    assert_scores(llama, expected, runner)


@pytest.mark.parametrize("zipped", [True, False])
def test_pickled_weights_run_natively(llama, zipped):
    model = oracle.load(llama, "bfloat16")
    (llama / "model.safetensors").unlink()
    torch.save(
        model.state_dict(), llama / "pytorch_model.bin", _use_new_zipfile_serialization=zipped
    )
    assert_scores(llama, scores(oracle.load(llama)))


def test_the_tokenizer_may_be_elsewhere(llama, tmp_path):
    expected = LLM(llama).score("Hello")
    elsewhere = tokenizers.save(tokenizers.byte_level(), tmp_path)
    (llama / "tokenizer.json").unlink()
    with pytest.raises(LoadError, match="the tokenizer option"):
        LLM(llama)
    assert LLM(llama, tokenizer=elsewhere).score("Hello") == expected


def test_a_trainers_folder_names_its_checkpoints(llama, tmp_path):
    for step in (1000, 500):
        shutil.copytree(llama, tmp_path / f"checkpoint-{step}")
    with pytest.raises(LoadError, match=r"checkpoint-500, checkpoint-1000: .*checkpoint-1000$"):
        LLM(tmp_path)


def test_gguf_is_named(tmp_path):
    (tmp_path / "model-Q4_K_M.gguf").write_bytes(b"GGUF")
    for path in (tmp_path, tmp_path / "model-Q4_K_M.gguf"):
        with pytest.raises(LoadError, match=r"in GGUF.*give the safetensors checkpoint"):
            LLM(path)


def with_weights(folder, change):
    """The model, with each of its layers' matrices replaced."""
    model = oracle.load(folder)
    for name, parameter in model.named_parameters():
        if name.endswith("_proj.weight"):
            parameter.data = change(name, parameter.data).float()
    return model


@pytest.mark.parametrize(
    ("kind", "nested", "storage"),
    [("nf4", True, torch.uint8), ("fp4", False, torch.uint8), ("nf4", True, torch.bfloat16)],
)
def test_bitsandbytes_4_bits(tmp_path, kind, nested, storage, monkeypatch):
    functional = pytest.importorskip("bitsandbytes.functional")
    monkeypatch.setattr("causeway.runners.cpu.packing._READ_WEIGHTS", 1)
    folder = oracle.build(tmp_path, "llama", **oracle.AWKWARD | {"intermediate_size": 320})
    stored = {}

    def round_trip(name, weight):
        options = {"quant_type": kind, "compress_statistics": nested, "quant_storage": storage}
        stored[name], state = functional.quantize_4bit(weight.bfloat16(), **options)
        stored.update({f"{name}.{k}": v.clone() for k, v in state.as_dict(packed=True).items()})
        return functional.dequantize_4bit(stored[name], state)

    expected = scores(with_weights(folder, round_trip))
    rewrite(folder / "model.safetensors", lambda saved: saved | stored)
    settings = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    tiny.edit_json(folder / "config.json", quantization_config=settings)
    assert_scores(folder, expected)


def test_bitsandbytes_8_bits(llama, tmp_path):
    functional = pytest.importorskip("bitsandbytes.functional")
    settings = transformers.BitsAndBytesConfig(load_in_8bit=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        llama, quantization_config=settings, device_map="cpu"
    )
    model.save_pretrained(folder := tmp_path / "rounded")
    tokenizers.save(tokenizers.byte_level(), folder)
    saved = safetensors.load_file(folder / "model.safetensors")

    def widened(name, _):
        return functional.int8_vectorwise_dequant(saved[name], saved[name.replace("weight", "SCB")])

    assert_scores(folder, scores(with_weights(llama, widened)))


@pytest.mark.parametrize(
    ("block", "key"),
    [((48, 48), "weight_scale_inv"), ((1, 999), "weight_scale"), (None, "weight_scale")],
)
def test_fp8(llama, block, key):
    stored = {}

    def round_trip(name, weight):
        height, width = block or weight.shape
        scales = torch.rand(-(-len(weight) // height), -(-weight.shape[1] // width)) / 500 + 0.002
        spread = scales.repeat_interleave(height, 0).repeat_interleave(width, 1)
        spread = spread[: len(weight), : weight.shape[1]]
        stored[name] = (weight / spread).to(torch.float8_e4m3fn)
        stored[name.removesuffix("weight") + key] = scales if block else scales.reshape(())
        return stored[name].float() * spread

    expected = scores(with_weights(llama, round_trip))
    rewrite(llama / "model.safetensors", lambda saved: saved | stored)
    settings = {"quant_method": "compressed-tensors", "format": "float-quantized"}
    if key == "weight_scale_inv":
        settings = {"quant_method": "fp8", "weight_block_size": block}
    tiny.edit_json(llama / "config.json", quantization_config=settings)
    assert_scores(llama, expected)


@only_v5
def test_fp8_as_transformers_widens_it(llama):
    def rounded(saved):
        for name in [name for name in saved if name.endswith("_proj.weight")]:
            blocks = [size // 16 for size in saved[name].shape]
            saved[f"{name}_scale_inv"] = torch.rand(blocks) / 500 + 0.002
            saved[name] = (saved[name] * 300).to(torch.float8_e4m3fn)
        return saved

    torch.manual_seed(0)
    rewrite(llama / "model.safetensors", rounded)
    settings = {"quant_method": "fp8", "weight_block_size": [16, 16]}
    tiny.edit_json(llama / "config.json", quantization_config=settings)
    assert_scores(llama, scores(oracle.load(llama)))


@only_v5
@pytest.mark.parametrize("bos", [False, True])
@pytest.mark.parametrize("eos", [False, True])
def test_bos_and_eos_as_transformers_5_saves_them(tmp_path, bos, eos):
    pieces = {piece: n for n, piece in enumerate(["<s>", "</s>", "<unk>", "▁", "a", "b"])}
    flags = {"add_bos_token": bos, "add_eos_token": eos}
    transformers.LlamaTokenizer(vocab=pieces, merges=[], **flags).save_pretrained(tmp_path)
    codec = read_tokenizer(Folder.find(tmp_path), "llama").codec
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path).encode("ab")
    assert [*codec.opening, *codec.encode("ab"), *codec.closing] == expected
    assert len(expected) == 3 + bos + eos


def test_named_templates_and_a_familys_own_tokens(llama):
    (llama / "chat_template.jinja").write_text("A")
    (llama / "additional_chat_templates").mkdir()
    (llama / "additional_chat_templates/tool_use.jinja").write_text("B")
    settings = json.loads((llama / "tokenizer_config.json").read_text())
    own = {"extra_special_tokens": {"boi_token": settings["eos_token"]}}
    tiny.edit_json(llama / "tokenizer_config.json", **own)
    files = read_tokenizer(Folder.find(llama), "llama")
    assert files.templates == {"default": "A", "tool_use": "B"}
    assert files.named_tokens["boi_token"] == settings["eos_token"]
