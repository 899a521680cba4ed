"""What a GPU needs of the torch runner, shown without one where possible. None of it downloads."""

from dataclasses import replace

import numpy as np
import pytest

from causeway import LLM, LoadError
from causeway.runners import discovery
from tests.runners.transformers import architectures
from tests.runners.transformers.architectures import PROMPTS
from tests.support import ids, oracle

torch = oracle.torch
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402
from torch.utils._pytree import tree_leaves  # noqa: E402

GPU = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else None
needs_gpu = pytest.mark.skipif(not GPU, reason="this machine has no GPU")


class Traffic(TorchDispatchMode):
    """Treats `meta` as a GPU: records transfers, and refuses operations across devices."""

    def __init__(self):
        super().__init__()
        self.up, self.down = [], []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [
            t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor) and t.dim()
        ]
        if operation.overloadpacket in (torch.ops.aten.to, torch.ops.aten._to_copy):
            source = args[0]
            target = next(
                (a for a in (*args, *kwargs.values()) if isinstance(a, torch.device)), source.device
            )
            if source.is_meta and target.type == "cpu":
                self.down.append(source.numel())
                return torch.zeros(source.shape, dtype=source.dtype)
            if not source.is_meta and target.type == "meta":
                self.up.append(source.numel())
        assert len({tensor.device for tensor in tensors}) <= 1, operation
        return operation(*args, **kwargs)


@pytest.mark.skipif(oracle.IS_V4, reason="its rotary embedding cannot run on the meta device")
@pytest.mark.parametrize("name", ["mistral", "gemma2"])
def test_a_step_stays_on_the_device_but_for_one_small_transfer_each_way(
    name, tmp_path, as_on_a_gpu
):
    from causeway.runners.transformers.forward import Forward
    from causeway.runners.transformers.kernels import Kernels
    from causeway.runners.transformers.passes import Passes

    llm, steps = LLM(architectures.build(tmp_path, name), runner="torch", speculate=False), []
    runner = llm._service.runner
    runner.model.to("meta")
    runner.device = torch.device("meta")
    kernels, way = Kernels(runner.device, torch.float32, True), runner._passes.way
    forward, capacity = Forward(runner.model, runner.device), replace(runner.capacity, blocks=16)
    runner._passes = Passes(forward, kernels, way, capacity, None)
    launch = runner.launch

    def watched(chunks):
        with Traffic() as traffic:
            outputs = launch(chunks)
        steps.append(traffic)
        return outputs

    runner.launch = watched
    busy = {"top_p": 0.9, "typical_p": 0.9, "repetition_penalty": 1.2, "logit_bias": {5: 1}}
    for parameters in ({}, busy | {"top_n_tokens": 2}, busy | {"top_k": 0}):
        for reply in llm.generate(PROMPTS, max_new_tokens=3, **parameters):
            assert reply.error is None
    assert [(len(traffic.up), len(traffic.down)) for traffic in steps] == [(1, 1)] * 9
    assert max(traffic.down[0] for traffic in steps) < 10 * len(PROMPTS)


def test_logits_are_computed_only_where_they_are_needed(tmp_path):
    llm, rows = LLM(architectures.build(tmp_path, "cohere")), []
    head = llm._service.runner.model.get_output_embeddings()
    head.register_forward_hook(lambda _, inputs, output: rows.append(output.shape[1]))
    llm.generate(PROMPTS, max_new_tokens=1)
    assert rows == [len(PROMPTS)]


@pytest.mark.parametrize("name", ["cohere", "bloom"])
def test_running_out_of_memory_defers_or_fails_requests_but_not_the_engine(name, tmp_path):
    folder = architectures.build(tmp_path, name)
    llm = LLM(folder)

    def allow_50_tokens(module, inputs):
        if inputs[0].shape[1] > 50:
            raise torch.OutOfMemoryError("CUDA out of memory")

    llm._service.runner.model.get_input_embeddings().register_forward_pre_hook(allow_50_tokens)
    replies = llm.generate(PROMPTS, max_new_tokens=4, eos_token_id=[])
    for prompt, reply in zip(PROMPTS, replies, strict=True):
        if len(prompt) > 50:
            assert "out of memory" in reply.error
        else:
            assert ids(reply) == oracle.greedy(oracle.load(folder), prompt, 4)


def test_a_gpu_without_torch_is_pointed_out(tiny_folder, monkeypatch, caplog):
    monkeypatch.setattr(discovery, "_driver_present", lambda: True)
    monkeypatch.setattr(discovery, "has_torch", lambda: False)
    assert "native" in LLM(tiny_folder, device="auto")._service.runner.description
    assert "has a GPU, but torch is missing: run `pip install" in caplog.text
    with pytest.raises(LoadError, match=r"needs the torch runner.*pip install"):
        LLM(tiny_folder, device="cuda")


def test_a_device_that_is_not_there_is_refused(tiny_folder):
    with pytest.raises(LoadError, match="torch finds no device cuda:99"):
        LLM(tiny_folder, device="cuda:99")


@needs_gpu
@pytest.mark.parametrize("name", ["llama", "mixtral", "gemma2", "bloom", "mamba"])
def test_gpu_matches_the_cpu(name, tmp_path):
    folder = architectures.build(tmp_path, name)
    model, small = (
        oracle.load(folder),
        {"runner": "torch", "device": "auto", "kv_cache_memory": "64MiB", "max_context": 256},
    )
    exact = LLM(folder, dtype="float32", **small)
    assert GPU in exact._service.runner.description
    oracle.assert_matches(exact, model, PROMPTS)
    rounded = LLM(folder, **small).score(PROMPTS[1]).logprobs
    assert np.abs(rounded - oracle.logprobs(model, PROMPTS[1])).mean() < 0.1


@needs_gpu
def test_gpu_sampling_repeats_with_a_seed(tiny_folder):
    llm = LLM(tiny_folder, device=GPU, dtype="float32", kv_cache_memory="64MiB")
    parameters = {"seed": 1, "top_p": 0.9, "repetition_penalty": 1.2, "max_new_tokens": 20}
    assert ids(llm.generate("Hi", **parameters)) == ids(llm.generate("Hi", **parameters))
