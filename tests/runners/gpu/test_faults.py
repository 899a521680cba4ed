"""The self-check's fallbacks, a device that fails, and several GPUs."""

import itertools
import sys
from dataclasses import replace

import pytest

from causeway import LLM, EndpointHandler, LoadError
from causeway.runners import choice, discovery, gpu
from testbed import tiny
from tests.support import command, eventually, ids, oracle, watch_steps
from tests.support.gpu import DEVICE, use_gpu_runner

pytest.importorskip("triton")
from causeway.runners.gpu import backends
from causeway.runners.torch import devices

PLANTS = {
    "nothing": ("", "Triton kernels"),
    "a wrong kernel": (
        "from causeway.runners.gpu.kernels import attention as a; right = a.attention; "
        "a.attention = lambda *given: right(*given[:4], given[4] / 2, *given[5:])",
        "PyTorch kernels",
    ),
    "a kernel that crashes": (
        "from causeway.runners.gpu.kernels import norm; norm.add_norm = lambda *_: os.abort()",
        "PyTorch kernels",
    ),
    "a crash in everything": ("os.abort()", "torch runner"),
}


@pytest.mark.parametrize("name", PLANTS)
@pytest.mark.slow
def test_it_falls_back_to_what_is_right(name, tmp_path, monkeypatch, caplog):
    plant, expected = PLANTS[name]
    use_gpu_runner(monkeypatch, None)
    script = (
        "import os, runpy; from causeway.runners.gpu.kernels import attention\n"
        f"attention._PROGRAMS = 8\n{plant}\n"
        "runpy.run_module('causeway.runners.gpu.probe', run_name='__main__')"
    )
    monkeypatch.setattr(backends, "PROBE", [sys.executable, "-c", script])
    monkeypatch.setattr("causeway.runners.gpu.kernels.attention._PROGRAMS", 8)
    llm = LLM(tiny.random_model(tmp_path, layers=1), runner="auto", dtype="float32")
    assert expected in llm._service.runner.description
    assert ("fail their self-check" in caplog.text) == bool(plant)
    oracle.assert_matches(llm, oracle.load(tmp_path), [[5, 6, 7]], new_tokens=2)


@pytest.mark.slow
def test_a_graph_that_replays_wrongly_is_not_used(monkeypatch):
    from causeway.models.families import describe
    from causeway.runners.gpu import graphs, probe

    class Forgetful:
        def capture(self, work):
            return lambda: None

    monkeypatch.setattr(graphs, "Recorder", Forgetful)
    monkeypatch.setattr(graphs, "BUCKETS", (4,))
    monkeypatch.setattr(probe, "_STEPS", ((5, 2), (1, 1)))
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1}
    program = describe({"model_type": "llama", **sizes})
    passed = probe.check(
        backends.Trial(program, DEVICE, "float32", None, backends.KernelBackend.GRAPHS)
    )
    assert [next(passed), next(passed)] == [
        backends.KernelBackend.TORCH,
        backends.KernelBackend.TRITON,
    ]
    with pytest.raises(SystemExit, match="differ"):
        next(passed)


def test_a_lost_device_fails_its_requests_and_then_health(tiny_folder, monkeypatch):
    server = pytest.importorskip("tests.support.server")
    use_gpu_runner(monkeypatch, "torch")
    handler = EndpointHandler(tiny_folder)

    def poisoned(*_):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    with server.serving(handler) as client:
        network = handler._service.runner.network
        calls = itertools.chain([poisoned], itertools.repeat(network.logits))
        monkeypatch.setattr(network, "logits", lambda *arguments: next(calls)(*arguments))
        assert "illegal memory" in client.post("/", json={"inputs": "a"}).json()[0]["error"]
        assert client.get("/health").status_code == 200  # the device still answers
        eventually(lambda: not handler._service.engines.loops[0].engine.busy)
        monkeypatch.setattr(network, "logits", poisoned)
        monkeypatch.setattr(devices, "synchronize", poisoned)
        for _ in range(2):
            replies = client.post("/", json={"inputs": ["a", "b"]}).json()
            assert ["has failed" in reply["error"] for reply in replies] == [True, True]
        health = client.get("/health")
        assert (health.status_code, "restart the process" in health.text) == (503, True)


class Cards:
    """Stands in for a machine's GPUs, which have the given bytes free."""

    def __init__(self, monkeypatch, *free):
        use_gpu_runner(monkeypatch, "torch")
        monkeypatch.setitem(choice.NATIVE, "cuda", self)
        monkeypatch.setattr(discovery, "count_gpus", lambda: len(free))
        monkeypatch.setattr(devices, "check_device", lambda name: None)
        cards = {f"cuda:{index}": size for index, size in enumerate(free)}
        monkeypatch.setattr(devices, "free_memory", lambda name: cards.get(name, sum(free)))
        self.plan, self.loaded = gpu.plan, []

    def load(self, plan):
        self.loaded.append(plan.device)
        return gpu.load(replace(plan, device=DEVICE))


def test_each_gpu_that_fits_gets_a_replica_and_a_share(tiny_folder, monkeypatch):
    cards = Cards(monkeypatch, 2**32, 2**20, 2**32)
    alone = LLM(tiny_folder, device="cuda", dtype="float32")
    llm = LLM(tiny_folder, device="cuda", dtype="float32", replicas="all")
    assert cards.loaded == ["cuda:0", "cuda:0", "cuda:2"]
    first = []
    watch_steps(llm, first.append)
    asked = {"max_new_tokens": 5, "n": 2, "seed": 1, "temperature": 1}
    found, expected = (one.generate(list("abcd"), **asked) for one in (llm, alone))
    assert list(map(ids, found)) == list(map(ids, expected))
    assert len(first[0]) == 4
    with pytest.raises(LoadError, match="replicas is 3, but the model fits on 2"):
        LLM(tiny_folder, device="cuda", replicas=3)


def test_a_model_too_large_for_one_gpu_is_spread(tiny_folder, monkeypatch):
    Cards(monkeypatch, 2**30, 2**30)
    with pytest.raises(LoadError, match="does not fit on one GPU"):  # and so goes to transformers
        LLM(tiny_folder, device="cuda", replicas="all", runner="native")


def test_inspect_says_what_would_fit_a_card(tmp_path):
    llama_8b = {"hidden_size": 4096, "intermediate_size": 14_336, "num_key_value_heads": 8}
    llama_8b |= {"vocab_size": 128_256, "max_position_embeddings": 131_072}
    tiny.edit_json(tmp_path / "config.json", model_type="llama", **llama_8b)
    lines = command("inspect", "--gpu-memory", "16GB", tmp_path).stdout.splitlines()
    facts = {line[:13].strip(): line[13:] for line in lines}
    assert (facts["weights"], facts["KV cache"]) == ("15.0 GiB", "128.0 KiB a token")
    assert facts["context"].startswith("none, as the model needs")
    assert 30_000 < int(facts["with int8"].split()[0]) < int(facts["with int4"].split()[0])
