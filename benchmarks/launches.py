"""Prints a GPU step's launches a layer and its working memory. It needs no GPU."""

import torch

from causeway.runners.gpu.operations import triton_operations
from testbed.launches import QWEN_7B, launches_a_layer, meta_network, tally_step
from testbed.shapes import SHAPES

_BATCHES = (1, 32, 256)


def report() -> None:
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
