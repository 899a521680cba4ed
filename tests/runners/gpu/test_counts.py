"""A step's launches and memory, at real models' sizes."""

import pytest

from tests.support.gpu import torch

pytest.importorskip("triton")
from causeway.models.families import FAMILIES, describe
from causeway.runners.gpu.operations import REFERENCE, triton_operations
from testbed.launches import QWEN_7B, launches_a_layer, meta_network, tally_step

# Experts' launches depend on which are chosen.
DENSE = [name for name in FAMILIES if not describe({"model_type": name}).has_experts]


@pytest.mark.parametrize("family", DENSE)
def test_a_layers_launches(family):
    most = 18 if family == "olmo2" else 12  # its norms over all heads are not fused
    for bits, pieces in ((None, [(500, 1)]), (4, [(500, 1), (0, 300)])):
        assert 8 <= launches_a_layer({"model_type": family}, bits, pieces) <= most


def peak(run, pieces):
    return tally_step(
        meta_network(QWEN_7B | {"num_hidden_layers": 2}, torch.bfloat16), run, pieces
    ).peak


def test_a_steps_memory_follows_its_tokens_and_not_their_context():
    run = triton_operations(fast_dot=True)
    assert peak(run, [(30_000, 2048)]) == peak(run, [(0, 2048)]) <= 4.1 * peak(run, [(0, 512)])
    assert peak(run, [(100, 1)] * 63 + [(32_000, 1)]) == peak(run, [(100, 1)] * 64)


def test_attention_in_pytorch_does_not_pad_to_the_longest():
    short, long = [(100, 1)] * 63, [(32_000, 1)]
    assert peak(REFERENCE, short + long) <= peak(REFERENCE, short) + peak(REFERENCE, long)
