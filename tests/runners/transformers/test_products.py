"""Our weight formats, experts and recurrences under transformers' modules."""

import subprocess
import sys

import numpy as np
import pytest
import torch

from causeway import LLM
from causeway.base.options import Options
from causeway.runners.torch.sampler import LOGIT_ROWS
from causeway.runners.transformers.cpu import CpuKernels
from tests.runners.transformers import architectures
from tests.runners.transformers.architectures import PROMPTS, REMOTE
from tests.support import adapters, oracle
from tests.support.cases import build_case


@pytest.fixture(params=["cpu", "gpu"])
def on_torch(request, monkeypatch):
    monkeypatch.setenv("CAUSEWAY_RUNNER", "torch")
    if request.param == "gpu":
        request.getfixturevalue("as_on_a_gpu")


@pytest.mark.parametrize("name", ["cohere", "mixtral", "gpt2", "mamba"])
def test_quantised_weights_stay_close_and_int8_is_the_closer(name, tmp_path, on_torch):
    folder = architectures.build(tmp_path, name)
    expected, errors = oracle.logprobs(oracle.load(folder), PROMPTS[1]), []
    for quantize in ("int8", "int4"):
        llm = LLM(folder, quantize=quantize)
        assert quantize in llm._service.runner.description
        errors.append(np.abs(llm.score(PROMPTS[1]).logprobs - expected).mean())
    assert 0 < errors[0] < min(0.05, errors[1] / 3)
    assert errors[1] < 0.4


def test_no_matrix_is_kept_beside_its_packed_form(tmp_path):
    from causeway.runners.transformers.packed import Packed

    model = LLM(architectures.build(tmp_path, "mixtral"), runner="torch")._service.runner.model
    large = [weight for weight in model.parameters() if weight.numel() > 1000]
    assert len(large) >= 14
    assert all(isinstance(weight, Packed) and not weight.matrices.read for weight in large)


@pytest.mark.parametrize("name", ["granite", "mamba", REMOTE])
def test_logits_are_made_a_tile_at_a_time_and_not_at_all_for_an_embedding(name, tmp_path, on_torch):
    folder, trust = architectures.build(tmp_path, name), {"trust_remote_code": name == REMOTE}
    llm, rows, text = LLM(folder, **trust), [], oracle.random_tokens(250)
    head = llm._service.runner.model.get_output_embeddings()
    head.register_forward_hook(lambda _, inputs, output: rows.append(output.shape[1]))
    llm.embed([text])
    assert sum(rows) == 0
    expected = oracle.logprobs(oracle.load(folder, **trust), text)
    np.testing.assert_allclose(llm.score(text).logprobs, expected, atol=oracle.TOLERANCE)
    assert 0 < max(rows) <= LOGIT_ROWS < len(text)


@pytest.mark.parametrize("case", ["lfm2", "qwen3.5"])
def test_a_lora_on_every_linear_layer_of_a_hybrid(case, tmp_path, options):
    base = build_case(tmp_path / "base", case)
    model = adapters.train(base, tmp_path / "lora", target_modules="all-linear")
    oracle.assert_matches(LLM(tmp_path / "lora", **options), model, PROMPTS)


@pytest.mark.parametrize(("case", "offset"), [("llama", 0.0), ("qwen3.5", 1.0)])
def test_each_kind_of_rms_norm_runs_on_our_kernel(case, offset, tmp_path):
    from causeway.runners.transformers import norms

    folder = build_case(tmp_path, case)
    llm = LLM(folder, runner="torch", dtype="float32")
    oracle.assert_matches(llm, oracle.load(folder), PROMPTS)
    modules = [m for m in llm._service.runner.model.modules() if m in norms._settings]
    assert len(modules) >= 5
    assert {norms._settings[module][0] for module in modules} == {offset}


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it counts threads in /proc")
def test_loading_leaves_no_idle_openmp_workers(tiny_folder):
    count = "len(os.listdir('/proc/self/task'))"
    script = f"""
import os, torch, causeway
llm = causeway.LLM({str(tiny_folder)!r}, runner="torch", threads=4)
loaded = {count}
torch.ones(2**20).exp()
print({count} - loaded)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "3"


def test_a_towers_gelu_and_layer_norm_are_ours_and_equal_pytorchs(monkeypatch):
    kernels = CpuKernels(Options(), 2, exact=True)
    x = torch.randn(3, 1001, 37, generator=torch.Generator().manual_seed(0)).mul(4).add(1).mT
    norm = torch.nn.LayerNorm(1001, 1e-3)
    norm.weight.data, norm.bias.data = x[0, 0].clone(), x[0, 1].clone()
    modules = [torch.nn.GELU("tanh"), norm]
    expected = [module(x) for module in modules]
    monkeypatch.setattr(torch, "layer_norm", None)
    with torch.inference_mode(), kernels.for_towers():
        found = [module(x) for module in modules]
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-5)
    assert all(one.is_contiguous() for one in found)  # PyTorch's GELU would keep the layout
