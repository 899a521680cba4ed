"""The self-check notices a deliberate break in each kernel."""

import importlib
import importlib.util
import inspect
import pkgutil
import re

import pytest

from tests.support.gpu import DEVICE, HAS_GPU, torch

pytest.importorskip("triton")
from causeway.models.families import describe
from causeway.runners.gpu import kernels, probe
from causeway.runners.gpu.backends import KernelBackend, Trial
from causeway.runners.gpu.kernels import attention, quantized
from causeway.runners.gpu.operations import triton_operations
from testbed.launches import meta_network, tally_step
from testbed.shapes import SHAPES

SMALL = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "head_dim": 32}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 1}
DENSE = SMALL | {"model_type": "mistral", "sliding_window": 4096}
MIXTURE = SMALL | {"model_type": "mixtral"}
HYBRID = SMALL | {"model_type": "qwen3_5_text", "layer_types": ["linear_attention"]}
HYBRID |= {"linear_num_key_heads": 1, "linear_num_value_heads": 1}
HYBRID |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
# The module, its kernel, the break, and a model that runs it.
BREAKS = [
    ("attention", "_attend", "total * fade[:, None]", "total * 0", DENSE, None),
    ("attention", "_attend", "mass * fade +", "mass +", DENSE, None),
    ("attention", "_attend", "(age < WINDOW)", "(age < WINDOW - 16)", DENSE, None),
    ("attention", "_merge", "tl.exp(log_sums -", "tl.exp(log_sums * 0.5 -", DENSE, None),
    ("norm", "_add_norm", "tl.store(residual_ptr + at, x, inside)", "pass", DENSE, None),
    ("rope", "_rope_and_store", "+ partner * tl", "- partner * tl", DENSE, None),
    ("activation", "_activate", "x *= value", "x += value", DENSE, None),
    ("activation", "_elementwise", "/ RUN + epsilon", "+ epsilon", HYBRID, None),
    (
        "recurrence",
        "_convolve",
        "tl.store(state_ptr + taps * WIDTH, kept, inside)",
        "pass",
        HYBRID,
        None,
    ),
    ("recurrence", "_delta_rule", "change -= tl.sum", "change += tl.sum", HYBRID, None),
    ("quantized", "_matvec", "plane) * x", "0) * x", DENSE, "int4"),
    ("quantized", "_matmul", "x_ptr + row * inputs,", "x_ptr + row * 0,", DENSE, "int8"),
    ("quantized", "_dequantize", "plane).to(out_ptr", "0).to(out_ptr", DENSE, "int4"),
    ("experts", "_route", "tl.argmax(ranks, 0)", "choice", MIXTURE, None),
    ("experts", "_list_pairs", "tl.minimum(count, rows)", "count - 1", MIXTURE, None),
    ("experts", "_grouped", "expert.to(tl.int64) *", "0 *", MIXTURE, None),
    ("experts", "_combine", "total += y *", "total = y *", MIXTURE, None),
    ("sampling", "_draw", ">= top_p *", ">= 2 *", DENSE, None),
]


def passes(config, quantize, patch):
    """At the looser tolerance, that of 16 bits."""
    if not HAS_GPU:  # the same paths, at sizes that Triton's interpreter can run
        patch.setattr(probe, "_LONG", 96)
        patch.setattr(probe, "_MANY", 4)
        patch.setattr(attention, "_PROGRAMS", 2)
        patch.setattr(attention, "_SPLIT_KEYS", 32)
        patch.setattr(attention, "_SPLIT_ROWS", 96)
        patch.setattr(quantized, "_CUBLAS_ROWS", 40)
    trial = Trial(describe(config), DEVICE, "float16", quantize, KernelBackend.TRITON)
    return KernelBackend.TRITON in probe.check(trial)


@pytest.mark.parametrize(
    ("config", "quantize"), [(DENSE, "int4"), (MIXTURE, None), (HYBRID, None)], ids=range(3)
)
@pytest.mark.slow
def test_sound_kernels_pass(config, quantize, monkeypatch):
    assert passes(config, quantize, monkeypatch)


@pytest.mark.parametrize("case", BREAKS, ids=[f"{case[1]} {n}" for n, case in enumerate(BREAKS)])
@pytest.mark.slow
def test_a_broken_kernel_fails(case, tmp_path, monkeypatch):
    name, kernel, right, wrong, config, quantize = case
    module = importlib.import_module(f"{kernels.__name__}.{name}")
    source = inspect.getsource(module)
    assert source.count(right) == 1
    (file := tmp_path / "broken.py").write_text(source.replace(right, wrong))
    broken = importlib.util.module_from_spec(importlib.util.spec_from_file_location(name, file))
    broken.__spec__.loader.exec_module(broken)
    monkeypatch.setattr(module, kernel, getattr(broken, kernel))
    with pytest.raises(SystemExit, match="differ"):
        passes(config, quantize, monkeypatch)


def test_every_kernel_that_is_launched_has_a_break():
    names = (f"{kernels.__name__}.{one.name}" for one in pkgutil.iter_modules(kernels.__path__))
    source = "".join(inspect.getsource(importlib.import_module(name)) for name in names)
    launched = re.findall(r"(?:launcher\.launch|_multiply)\(\s*(_\w+)", source)
    assert set(launched) == {case[1] for case in BREAKS}


@pytest.mark.parametrize("shape", ["qwen2.5-0.5b", "qwen2.5-7b", "qwen3-30b-a3b", "qwen3.5-2b"])
def test_at_real_sizes_attention_is_checked_whole_and_split(shape):
    network = meta_network(SHAPES[shape] | {"num_hidden_layers": 4}, torch.bfloat16)
    is_split = set()
    for step in probe.steps_for(network.program):
        tally = tally_step(network, triton_operations(True), [(0, count) for count in step])
        is_split.add(any(kernel is attention._merge for kernel, *_ in tally.triton))
    assert is_split == {False, True}
