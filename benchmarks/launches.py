"""Prints a GPU step's launches a layer and its working memory. It needs no GPU."""

import timeit
from dataclasses import replace

import torch

from causeway.base.sampling import Sampling
from causeway.models.families import describe
from causeway.models.model import Model
from causeway.runners.base import Capacity, Chunk, Query, SequenceParams
from causeway.runners.gpu.forward import Network
from causeway.runners.gpu.operations import REFERENCE, triton_operations
from causeway.runners.gpu.probe import RandomWeights
from causeway.runners.gpu.runner import GpuRunner
from causeway.runners.gpu.tensors import Loader
from testbed.launches import QWEN_7B, launches_a_layer, meta_network, tally_step
from testbed.shapes import SHAPES

_BATCHES = (1, 32, 256)


def host_milliseconds() -> float:
    """A decode step of 256 sequences, less the device's work, which a graph and this stand in for.

    It times the runner's own Python and PyTorch's dispatch on tiny tensors, and no CUDA call.
    """
    config = {"model_type": "llama", "hidden_size": 16, "intermediate_size": 16, "vocab_size": 64}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 1}
    model = Model(describe(config), RandomWeights({}), {})
    network = Network(model, Loader(model, torch.device("cpu"), torch.float32, None))
    network.resize_cache(1, 1)
    hidden, tokens = torch.ones(256, 16), torch.zeros(256, dtype=torch.long)
    network.hidden_states = lambda *_: hidden
    run = replace(REFERENCE, draw_from_nucleus=lambda logits, *_: tokens[: len(logits)])
    run = replace(run, tile_tokens=triton_operations(fast_dot=True).tile_tokens)
    runner = GpuRunner(network, run, Capacity(64, 2048, 0, 2048, sequences=256), use_graphs=False)
    sampling = Sampling(temperature=0.7, top_k=0, top_p=0.9)
    for slot in range(256):
        runner.open(slot, SequenceParams(9, 999, sampling, seed=slot), [1] * 999, [0] * 32)
    chunks = [Chunk(slot, 999, (1,), (0,), (Query(),)) for slot in range(256)]
    torch.set_num_threads(1)
    return min(timeit.repeat(lambda: runner.launch(chunks).collect(), number=10, repeat=9)) * 100


def report() -> None:
    print(f"the runner's host time for 256 sequences: {host_milliseconds():.2f} ms")
    for shape in ("qwen2.5-7b", "qwen3-30b-a3b", "qwen3.5-2b"):
        for quantize in (None, "int4"):
            counts = (launches_a_layer(SHAPES[shape], quantize, [(1000, 1)] * n) for n in _BATCHES)
            found = ", ".join(f"{n:g} for {size}" for n, size in zip(counts, _BATCHES, strict=True))
            print(f"launches a layer, {shape} in {quantize or 'bf16'}: {found}")
    network = meta_network(QWEN_7B, torch.bfloat16)
    steps = {
        "64 decodes at 100 tokens": [(100, 1)] * 64,
        "63 of those, and one at 32,000": [(100, 1)] * 63 + [(32_000, 1)],
        "a prefill of 512": [(0, 512)],
        "a prefill of 2,048": [(0, 2048)],
        "a prefill of 2,048 after 30,000": [(30_000, 2048)],
    }
    for name, pieces in steps.items():
        peak = tally_step(network, triton_operations(fast_dot=True), pieces).peak
        print(f"working memory, {name}: {peak / 2**20:.0f} MiB")


if __name__ == "__main__":
    report()
