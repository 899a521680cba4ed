"""A step can be a CUDA graph. Without a GPU, its operations are recorded and replayed instead."""

import pytest

from causeway import LLM
from tests.support import oracle
from tests.support.gpu import HAS_GPU, torch, use_gpu_runner

pytest.importorskip("triton")
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from causeway.runners.gpu import graphs, loading
from causeway.runners.gpu.backends import KernelBackend
from causeway.runners.gpu.kernels import launcher


class Recording(TorchDispatchMode):
    """As in a CUDA graph, a replay uses the same buffers, the same numbers and no Python logic."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        assert all(map(torch.is_tensor, tree_leaves(result))), f"{operation} reads a value back"
        assert "lift_fresh" not in operation.name(), "this copies from the host"

        def again():
            fresh = operation(*args, **(kwargs or {}))
            for buffer, value in zip(tree_leaves(result), tree_leaves(fresh), strict=True):
                if buffer.data_ptr() != value.data_ptr():
                    buffer.copy_(value)

        self.calls.append(again)
        return result

    def launch(self, kernel, grid, *arguments, **constants):
        self.calls.append(lambda: kernel[grid](*arguments, **constants))
        with _disable_current_modes():
            self.calls[-1]()


class Recorder:
    def capture(self, work):
        with pytest.MonkeyPatch.context() as patch, Recording() as recording:
            patch.setattr(launcher, "launch", recording.launch)
            work()
        return lambda: [call() for call in recording.calls]


@pytest.mark.parametrize(("case", "quantize"), [("gemma3_text", None), ("llama", "int4")])
@pytest.mark.slow
def test_a_replayed_step_equals_a_fresh_one(case, quantize, tmp_path, monkeypatch):
    use_gpu_runner(monkeypatch, "triton")
    if not HAS_GPU:
        monkeypatch.setattr(graphs, "Recorder", Recorder)
        monkeypatch.setattr("causeway.runners.gpu.kernels.quantized._MATVEC_ROWS", 0)
        monkeypatch.setattr(graphs, "BUCKETS", (1, 4))
        monkeypatch.setattr(loading, "fastest_backend", lambda device: KernelBackend.GRAPHS)
        monkeypatch.setattr("causeway.runners.gpu.kernels.attention._PROGRAMS", 8)
    options = {"quantize": quantize} if quantize else {"dtype": "float32"}
    options["speculate"] = False
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2, "head_dim": 8}
    oracle.build(tmp_path, case, **oracle.AWKWARD | sizes | {"num_hidden_layers": 1})
    eager = LLM(tmp_path, **options)
    monkeypatch.setenv("CAUSEWAY_GPU_KERNELS", "graphs")
    graphed = LLM(tmp_path, **options)
    if "graphs" not in graphed._service.runner.description:
        pytest.skip("this GPU runs without graphs")

    replayed, replay = [], graphs.Graphs.replay
    monkeypatch.setattr(
        graphs.Graphs, "replay", lambda *a: (replayed.append(len(a[1].tokens)), replay(*a))[1]
    )
    prompts = [oracle.random_tokens(length, seed=length) for length in (30, 2, 5)]
    for some in (prompts, prompts[1:2]):  # three rows with one of padding, and then one row
        found, expected = (
            [
                t
                for r in llm.generate(some, max_new_tokens=4, eos_token_id=[], details=True)
                for t in r.tokens
            ]
            for llm in (graphed, eager)
        )
        assert [t.id for t in found] == [t.id for t in expected]
        tolerance = 0.05 if HAS_GPU and quantize else 1e-4
        assert [t.logprob for t in found] == pytest.approx(
            [t.logprob for t in expected], abs=tolerance
        )
    assert replayed == [3, 3, 3, 1, 1, 1]


@pytest.mark.skipif(HAS_GPU, reason="the meta device stands in for a GPU")
def test_a_whole_step_reads_nothing_back_until_it_is_collected(monkeypatch):
    """On the meta device there are no values, so any read raises."""
    from causeway.base.sampling import Sampling
    from causeway.runners.base import PENDING, Capacity, Chunk, Query, SequenceParams
    from causeway.runners.gpu.operations import triton_operations
    from causeway.runners.gpu.runner import GpuRunner
    from causeway.runners.torch import sampler
    from testbed.launches import QWEN_7B, meta_network

    downloads = []
    monkeypatch.setattr(sampler, "Download", downloads.append)
    monkeypatch.setattr(launcher, "launch", lambda *_, **__: None)
    network = meta_network(QWEN_7B | {"num_hidden_layers": 1}, torch.bfloat16)
    runner = GpuRunner(network, triton_operations(True), Capacity(152_064, 4096, 99), False)
    busy = Sampling(top_p=0.9, typical_p=0.9, frequency_penalty=1, logit_bias={5: 1})
    runner.open(0, SequenceParams(3, 9, busy, alternatives=2), [1, 2, 3], [7])
    runner.launch([Chunk(0, 3, (PENDING,), (7,), (Query(None, ((4, -1.0),), b"\xff"),))])
    assert sum(tensor.numel() for tensor in downloads[0]) < 10
