import gc
import itertools
import os
import random
import signal
from unittest import mock

import pytest
from hypothesis import settings

from causeway import LLM
from causeway.base.errors import UnsupportedError
from causeway.runners.cpu.kernels import instruction_sets
from testbed import tiny
from tests.support import SMOLLM2

# A shell starts a background job with SIGINT ignored, and tests of Ctrl-C need it.
signal.signal(signal.SIGINT, signal.default_int_handler)

os.environ["CAUSEWAY_DEVICE"] = "cpu"  # a test that wants a GPU asks for it

if not os.path.exists("/dev/nvidiactl"):
    os.environ["TRITON_INTERPRET"] = "1"  # read as kernels are defined

try:
    INSTRUCTION_SETS = instruction_sets()
except UnsupportedError:  # `make gpu` compiles no kernels
    INSTRUCTION_SETS = []

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # or every collection would walk all of torch and transformers


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    return tiny.random_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_llm(tiny_folder):
    return LLM(tiny_folder, runner="native")


@pytest.fixture(scope="session")
def smollm2():
    return LLM(SMOLLM2, runner="native")


@pytest.fixture
def scripted(tmp_path):
    """Makes the folder of a model that says the given pieces."""
    numbers = itertools.count()
    return lambda *pieces, **config: tiny.scripted_model(
        tmp_path / f"scripted-{next(numbers)}", pieces, **config
    )


@pytest.fixture
def untimed(monkeypatch):
    """For tests that count steps. Speculation goes by estimated costs, and not by the clock."""
    monkeypatch.setattr("causeway.engine.costs.StepCosts.record", lambda *_: None)


@pytest.fixture(params=INSTRUCTION_SETS)
def isa(request, monkeypatch):
    monkeypatch.setenv("CAUSEWAY_ISA", request.param)
    return request.param


@pytest.fixture(autouse=True)
def _repeatable_seeds(request):
    """A request with no seed draws the same ones on every run of a test, in this process."""
    with mock.patch("secrets.randbits", random.Random(request.node.name).getrandbits):
        yield


@pytest.fixture(autouse=True)
def _environment():
    """A command hands its settings to a user's handler.py through variables."""
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture(params=["auto", "torch", "gpu"])
def options(request, monkeypatch):
    """Engine options for each runner in turn, in float32."""
    if request.param == "gpu":
        from tests.support.gpu import use_gpu_runner

        use_gpu_runner(monkeypatch, "torch")
        return {"runner": "auto", "dtype": "float32"}
    return {"runner": request.param, "dtype": "float32"}


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """The torch runner does without the C++ kernels, as it does on any other device."""
    for module in ("loading", "sizing"):
        name = f"causeway.runners.transformers.{module}.has_cpu_kernels"
        monkeypatch.setattr(name, lambda _: False)
