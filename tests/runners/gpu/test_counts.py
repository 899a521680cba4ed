"""A step's launches and memory, at real models' sizes."""

import pytest

from tests.support.gpu import torch

pytest.importorskip("triton")
from causeway.models.families import FAMILIES, describe
from causeway.runners.gpu.operations import REFERENCE, triton_operations
from testbed.launches import QWEN_7B, launches_a_layer, meta_network, tally_step
from testbed.shapes import SHAPES

# Some norms and gates, and a shared expert, are launches of their own.
MOST_LAUNCHES = {"olmo2": 18, "olmoe": 19, "gemma4_text": 20, "qwen3_next": 21}
MOST_LAUNCHES |= {"qwen3_5_moe_text": 21, "gemma3_text": 13}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_layers_launches(family):
    config = {"model_type": family}
    most = MOST_LAUNCHES.get(family, 16 if describe(config).has_experts else 12)
    assert 8 <= launches_a_layer(config, None, [(500, 1)]) <= most


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_experts_take_few_launches_at_any_batch_size(quantize):
    for pieces in ([(500, 1)] * 256, [(500, 1), (0, 2000)]):
        assert launches_a_layer(SHAPES["qwen3-30b-a3b"], quantize, pieces) <= 16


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
