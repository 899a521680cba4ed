"""The self-check's fallbacks, a device that fails, and several GPUs."""

import gc
import itertools
import shutil
import sys
import weakref
from dataclasses import replace

import pytest

from causeway import LLM, EndpointHandler, LoadError
from causeway.base.options import Options
from causeway.checkpoint.checkpoint import Checkpoint
from causeway.runners import choice, discovery, gpu, process
from testbed import tiny
from tests.support import command, eventually, ids, oracle, watch_steps
from tests.support.adapters import train
from tests.support.gpu import DEVICE, use_gpu_runner

pytest.importorskip("triton")
from causeway.runners.gpu import backends
from causeway.runners.torch import devices

LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14_336, "num_key_value_heads": 8}
LLAMA_8B |= {"vocab_size": 128_256, "max_position_embeddings": 131_072}
PLANTS = {
    "nothing": ("", "Triton kernels"),
    "a wrong kernel": (
        "from causeway.runners.gpu.kernels import attention as a; right = a.attention; "
        "a.attention = lambda query, *more: right(query / 2, *more)",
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
        "import os; from causeway.runners.gpu import probe\n"
        "from causeway.runners.gpu.kernels import attention\n"
        f"attention._PROGRAMS, probe._LONG, probe._MANY = 8, 5, 4\n{plant}\nprobe.main()"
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
    monkeypatch.setattr(graphs, "BUCKETS", (2,))
    monkeypatch.setattr(probe, "steps_for", lambda _: ((5, 2), (1, 1)))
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
        start = process.ProcessRunner

        def in_a_process(checkpoint, options):
            self.loaded.append(options.device)
            return start(checkpoint, options.model_copy(update={"device": DEVICE}))

        monkeypatch.setattr(process, "ProcessRunner", in_a_process)

    def load(self, plan):
        self.loaded.append(plan.device)
        return gpu.load(replace(plan, device=DEVICE))


def replicas_of(llm):
    return [loop.engine.runner for loop in llm._service.engines.loops]


@pytest.mark.slow
def test_each_gpu_that_fits_gets_a_replica_and_a_share(tiny_folder, monkeypatch, caplog):
    cards = Cards(monkeypatch, 2**32, 2**20, 2**32)
    alone = LLM(tiny_folder, device="cuda", dtype="float32")
    llm = LLM(tiny_folder, device="cuda", dtype="float32", replicas="all", draft_model="self")
    assert sorted(cards.loaded) == ["cuda:0", "cuda:0", "cuda:2"]
    first = []
    watch_steps(llm, first.append)
    asked = {"max_new_tokens": 5, "n": 2, "seed": 1, "temperature": 1}
    found, expected = (one.generate(list("abcd"), **asked) for one in (llm, alone))
    assert list(map(ids, found)) == list(map(ids, expected))
    assert len(first[0]) == 4
    asked = {"max_new_tokens": 30, "do_sample": False}
    assert ids(llm.generate("Hi", **asked)) == ids(alone.generate("Hi", **asked))
    assert "the draft model failed" not in caplog.text
    with pytest.raises(LoadError, match="replicas is 3, but the model fits on 2"):
        LLM(tiny_folder, device="cuda", replicas=3)
    llm.close()
    assert all(replica.has_ended for replica in replicas_of(llm))


@pytest.mark.slow
def test_a_replica_that_dies_fails_its_own_requests_and_comes_back(
    tiny_folder, tmp_path, monkeypatch
):
    Cards(monkeypatch, 2**32, 2**32)
    llm = LLM(tiny_folder, device="cuda", dtype="float32", replicas="all")
    train(tiny_folder, tmp_path / "a")
    llm.load_adapter("a", tmp_path / "a")
    asked = {"max_new_tokens": 6, "do_sample": False, "adapter_id": "a"}
    prompts = ["one prompt " * 20, "another " * 20]
    expected = llm.generate(prompts, **asked)
    shutil.rmtree(tmp_path / "a")
    doomed = replicas_of(llm)[0]._child.process
    watch_steps(llm, lambda _: doomed.kill())
    lost, kept = llm.generate(prompts, **asked)
    assert "died" in lost.error
    assert ids(kept) == ids(expected[1])
    assert llm._service.engines.trouble(60) is None
    eventually(lambda: not llm._service.engines.loops[0].engine.fault)
    assert list(map(ids, llm.generate(prompts, **asked))) == list(map(ids, expected))

    (idle := replicas_of(llm)[1]._child.process).kill()  # with no requests, it fails none
    idle.wait()
    assert list(map(ids, llm.generate(prompts, **asked))) == list(map(ids, expected))

    loop, living = llm._service.engines.loops[0], replicas_of(llm)[0]._child.process
    loop.engine.fault = "its process lives, but it cannot serve"
    loop.call(lambda: None).result()
    assert living.poll() is not None
    assert not loop.engine.fault
    assert list(map(ids, llm.generate(prompts, **asked))) == list(map(ids, expected))
    llm.close()


def test_closing_frees_the_weights_and_the_cache(tiny_folder, monkeypatch):
    use_gpu_runner(monkeypatch, "torch")
    llm = LLM(tiny_folder, draft_model="self")
    llm.generate("Hi", max_new_tokens=9)
    runner = llm._service.runner
    held = [runner.network.linears()[0][1].matrix, runner.network, runner.draft.runner().network]
    held = list(map(weakref.ref, held))
    llm.close()
    llm.close()
    gc.collect()
    assert [one() for one in held] == [None] * 3


def test_a_programs_model_leaves_room_for_its_next_and_a_servers_does_not(tmp_path):
    tiny.edit_json(tmp_path / "config.json", model_type="llama", **LLAMA_8B)

    def cache_share(**given):
        options = Options(**given)
        plan = choice.plan_for_gpu(Checkpoint.open(tmp_path, options), options, 40 * 2**30)
        return plan.divide().blocks * plan.needs.block_bytes / plan.spare()

    assert cache_share() == pytest.approx(0.5, abs=0.01)
    assert cache_share(replicas="all") == pytest.approx(0.75, abs=0.01)


def test_a_gpu_that_torch_cannot_use_stops_the_load(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(discovery, "_DEVICE_FILES", [tmp_path])
    monkeypatch.setattr(discovery, "_driver_present", lambda: True)
    monkeypatch.setattr("torch.version.cuda", "13.0")
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    with pytest.raises(LoadError, match=r"CUDA 13.0, cannot use: update its driver"):
        LLM(tiny_folder, device="auto", runner="auto")
    assert LLM(tiny_folder, device="cpu").generate("Hi", max_new_tokens=1).tokens


def test_a_model_too_large_for_one_gpu_is_spread(tiny_folder, monkeypatch):
    Cards(monkeypatch, 2**30, 2**30)
    with pytest.raises(LoadError, match="does not fit on one GPU"):  # and so goes to transformers
        LLM(tiny_folder, device="cuda", replicas="all", runner="native")


def test_inspect_says_what_would_fit_a_card(tmp_path):
    tiny.edit_json(tmp_path / "config.json", model_type="llama", **LLAMA_8B)
    lines = command("inspect", "--gpu-memory", "16GB", tmp_path).stdout.splitlines()
    facts = {line[:13].strip(): line[13:] for line in lines}
    assert (facts["weights"], facts["KV cache"]) == ("15.0 GiB", "128.0 KiB a token")
    assert facts["context"].startswith("none, as the model needs")
    assert 30_000 < int(facts["with int8"].split()[0]) < int(facts["with int4"].split()[0])
