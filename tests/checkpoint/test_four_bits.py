"""Weights of four bits: kept as they were saved, or rounded as bitsandbytes would."""

import numpy as np
import pytest

import causeway
from causeway import LLM
from testbed import tiny
from tests.support import oracle
from tests.support.gpu import use_gpu_runner

torch, transformers = oracle.torch, oracle.transformers
safetensors = pytest.importorskip("safetensors.torch")
TOKENS = oracle.random_tokens(60)
WHOLE_GROUPS = oracle.AWKWARD | {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16}
WHOLE_GROUPS |= {"num_attention_heads": 4}
MODELS = {"llama": WHOLE_GROUPS, "gpt2": {"n_embd": 64, "n_head": 4, "n_layer": 2}}
SETTINGS = [{}, {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}]
SETTINGS += [{"bnb_4bit_quant_type": "nf4", "llm_int8_skip_modules": ["model.layers.0", "lm_head"]}]


@pytest.fixture(params=["cpu", "gpu", "torch"])
def runner(request, monkeypatch):
    if request.param == "gpu":
        use_gpu_runner(monkeypatch, "torch")
        monkeypatch.setenv("CAUSEWAY_DTYPE", "float16")
    monkeypatch.setenv("CAUSEWAY_RUNNER", "torch" if request.param == "torch" else "native")
    return request.param


def widened(model):
    """bitsandbytes' own product on a CPU rounds to bf16, so its weights go in a plain one."""
    from bitsandbytes import functional, nn

    for module in model.modules():
        if isinstance(module, nn.Linear4bit):
            weight = functional.dequantize_4bit(module.weight.data, module.weight.quant_state)
            module.forward = lambda x, w=weight, b=module.bias: torch.nn.functional.linear(x, w, b)
    return model


def assert_kept(load, expected, name, monkeypatch, tolerance=1e-3):
    """In float32 the weights are exactly theirs. By default they stay small, and are close."""
    small = load()
    assert np.abs(small.score(TOKENS).logprobs - expected).mean() < 0.05
    assert name in small._service.runner.description
    monkeypatch.setenv("CAUSEWAY_DTYPE", "float32")
    np.testing.assert_allclose(load().score(TOKENS).logprobs, expected, atol=tolerance)


@pytest.mark.parametrize(("name", "settings"), [*(("llama", s) for s in SETTINGS), ("gpt2", {})])
@pytest.mark.parametrize("is_saved", [False, True])
def test_bitsandbytes(name, settings, is_saved, runner, tmp_path, monkeypatch):
    pytest.importorskip("bitsandbytes")
    folder = oracle.build(tmp_path / "whole", name, **MODELS[name])
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, **settings)
    theirs = oracle.load(folder, quantization_config=config)
    if is_saved:
        theirs.save_pretrained(saved := oracle.build(tmp_path / "saved", name, **MODELS[name]))
    expected = oracle.logprobs(widened(theirs), TOKENS)
    assert np.abs(oracle.logprobs(oracle.load(folder), TOKENS) - expected).mean() > 0.05

    def load():
        if is_saved:
            return LLM(saved)
        llm, kind = object.__new__(LLM), causeway.AutoModelForCausalLM
        llm._service = kind.from_pretrained(folder, quantization_config=config)._service
        return llm

    # On a CPU, bitsandbytes rounds a few scales to their second nearest value.
    tolerance = 0.01 if config.bnb_4bit_use_double_quant and not is_saved else 1e-3
    assert_kept(load, expected, config.bnb_4bit_quant_type, monkeypatch, tolerance)


def test_mxfp4(runner, tmp_path, monkeypatch):
    sizes = WHOLE_GROUPS | {"num_local_experts": 4, "num_experts_per_tok": 4}
    model = oracle.load(oracle.build(tmp_path, "gpt_oss", **sizes))
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    tensors = safetensors.load_file(tmp_path / "model.safetensors")
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 124, blocks.shape[:3], dtype=torch.uint8)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        model.get_parameter(name).data = convert_moe_packed_tensors(blocks, scales).float()
    safetensors.save_file(tensors, tmp_path / "rewritten")
    (tmp_path / "rewritten").replace(tmp_path / "model.safetensors")
    tiny.edit_json(tmp_path / "config.json", quantization_config={"quant_method": "mxfp4"})
    assert_kept(lambda: LLM(tmp_path), oracle.logprobs(model, TOKENS), "mxfp4", monkeypatch)
