"""Changing one import changes no reply."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import causeway
from causeway import RequestError
from causeway.handlers.loading import handler_loader
from testbed import tokenizers
from tests.support import command, eventually, oracle
from tests.support.server import gauges, serving

from tests.compat import styles  # isort: skip

torch, transformers = oracle.torch, oracle.transformers
IDS = torch.tensor([[5, 6, 7]])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return oracle.build(tmp_path_factory.mktemp("model"), "llama", **oracle.AWKWARD, vocab_size=300)


@pytest.fixture(scope="module")
def model(folder):
    return causeway.AutoModelForCausalLM.from_pretrained(folder)


def assert_same(ours, theirs):
    for a, b in zip(ours, theirs, strict=True):
        if isinstance(b, torch.Tensor):
            torch.testing.assert_close(a, b, atol=1e-3, rtol=0)
        else:
            assert a == b


@pytest.mark.parametrize("style", styles.STYLES, ids=lambda style: style.__name__)
def test_either_import_gives_the_same_reply(folder, style):
    assert_same(style(causeway, folder), style(transformers, folder))


def test_an_adapter_repository(folder, tmp_path):
    from tests.support.adapters import train

    train(folder, tmp_path, target_modules="all-linear")
    tokenizers.save(tokenizers.byte_level(), tmp_path)
    ours = styles.padded_batch(causeway, tmp_path)
    assert (
        ours == styles.padded_batch(transformers, tmp_path) != styles.padded_batch(causeway, folder)
    )


@pytest.mark.parametrize("more", [{}, {"logits_processor": [lambda ids, scores: scores]}])
def test_manual_seed_repeats_samples_that_differ_by_row(model, more):
    def sample(seed):
        torch.manual_seed(seed)
        return model.generate(
            IDS.repeat(2, 1), do_sample=True, num_return_sequences=2, **more
        ).tolist()

    assert sample(1) == sample(1) != sample(2)
    assert len({tuple(row) for row in sample(1)}) == 4


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.generate(IDS, temprature=1), "did you mean"),
        (lambda m: m.train(), "cannot train"),
    ],
)
def test_what_the_engine_cannot_do_is_refused_by_name(model, call, message):
    with pytest.raises(RequestError, match=message):
        call(model)


def test_loading_arguments(folder):
    load = causeway.AutoModelForCausalLM.from_pretrained
    assert (
        load(folder, load_in_8bit=True, torch_dtype=torch.float16)._service.options.quantize
        == "int8"
    )


OWN_FILE = """
import torch
from causeway import AutoModelForCausalLM
from neighbour import GREETING

class EndpointHandler:
    def __init__(self, path):
        print("loading")
        self.model = AutoModelForCausalLM.from_pretrained(path)

    def __call__(self, data):
        made = self.model.generate(torch.tensor([data.pop("inputs")]), **data.get("parameters", {}))
        return {"ids": made, "note": GREETING, "threads": self.model._service.options.threads}
"""


@pytest.mark.slow
def test_run_loads_a_file_only_when_it_is_named(folder, model, tmp_path):
    (tmp_path / "neighbour.py").write_text("GREETING = 'hello'")
    (file := tmp_path / "handler.py").write_text(OWN_FILE)
    flags = ["--payload", "-", "--max-new-tokens", 3, "--threads", 1]
    named = command("run", folder, "--handler", file, *flags, stdin='{"inputs": [5, 6, 7]}')
    assert json.loads(named.stdout) == {
        "ids": model.generate(IDS, max_new_tokens=3).tolist(),
        "note": "hello",
        "threads": 1,
    }
    (folder / "handler.py").write_text("raise SystemExit('it ran')")
    assert command("run", folder, *flags, stdin='{"inputs": "a"}').returncode == 0


@pytest.mark.parametrize("threads", [1, 3])
def test_a_file_is_called_one_at_a_time_unless_told_otherwise(threads):
    release = threading.Event()

    def handler(data):
        release.wait(60)
        return [torch.tensor([data["inputs"]]) / data["parameters"]["by"]]

    with serving(handler, handler_threads=threads) as server, ThreadPoolExecutor(3) as pool:
        replies = [pool.submit(server.post, "/?by=2", json={"inputs": 4}) for _ in range(3)]
        names = ("inf_batch_current_size", "inf_queue_size")
        eventually(lambda: [gauges(server)[name] for name in names] == [threads, 3 - threads])
        release.set()
        assert [reply.result().json() for reply in replies] == [[[2.0]]] * 3
        failed = server.post("/", json={"inputs": 4})
        assert (failed.status_code, failed.json()) == (400, {"error": "'parameters'"})


def test_a_one_line_file_gets_every_route(folder, tmp_path):
    (file := tmp_path / "handler.py").write_text(
        "from causeway import ChatHandler as EndpointHandler"
    )
    with serving(handler_loader(str(file))(str(folder), {})) as server:
        assert server.get("/v1/models").status_code == 200
