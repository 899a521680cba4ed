"""Adapters that are loaded, replaced and unloaded while requests run."""

import gc
import logging
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import causeway
from causeway import LLM, EndpointHandler, LoadError, RequestError
from tests.support import eventually, ids, oracle, watch_steps
from tests.support.adapters import KINDS, train
from tests.support.server import gauges, serving

PROMPT = oracle.random_tokens(70)
GREEDY = {"max_new_tokens": 12, "temperature": 0, "eos_token_id": []}
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    base = oracle.build(tmp_path_factory.mktemp("base"), "llama", **oracle.AWKWARD)
    replies = {
        kind: oracle.greedy(train(base, root / kind, **KINDS[kind]), PROMPT, 12)
        for kind in ("plain", "rslora")
    }
    deeper = oracle.build(root / "deeper", "llama", **oracle.AWKWARD | {"num_hidden_layers": 3})
    train(deeper, root / "misfit", **KINDS["plain"])
    assert replies["plain"] != replies["rslora"]
    return base, root, replies


def test_a_running_request_ends_on_the_old_weights_which_are_then_freed(made, options):
    base, root, replies = made
    llm, removed, begun = LLM(base, speculate=False, **options), [], threading.Event()
    runner = llm._service.runner
    remove = runner.remove_adapter
    runner.remove_adapter = lambda number: (remove(number), removed.append(number))
    plain = ids(llm.generate(PROMPT, **GREEDY))
    llm.load_adapter("tuned", root / "plain")
    watch_steps(llm, lambda _: begun.set())
    with ThreadPoolExecutor() as threads:
        old = threads.submit(
            llm.generate, PROMPT, adapter_id="tuned", **GREEDY | {"max_new_tokens": 60}
        )
        begun.wait()
        llm.load_adapter("tuned", root / "rslora")
        new = llm.generate(PROMPT, adapter_id="tuned", **GREEDY)
    assert (ids(old.result())[:12], ids(new)) == (replies["plain"], replies["rslora"])
    assert new.cached_length == 0
    eventually(lambda: removed == [1])
    with pytest.raises(LoadError, match="does not fit"):
        llm.load_adapter("tuned", root / "misfit")
    assert ids(llm.generate(PROMPT, adapter_id="tuned", **GREEDY)) == replies["rslora"]
    llm.unload_adapter("tuned")
    eventually(lambda: removed == [1, 2])
    with pytest.raises(RequestError, match="adapter_id must be"):
        llm.generate(PROMPT, adapter_id="tuned")
    assert ids(llm.generate(PROMPT, cache_salt="cold", **GREEDY)) == plain


def test_200_swaps_under_16_clients(made, caplog):
    base, root, replies = made
    caplog.set_level(logging.INFO, "causeway")
    handler, done = EndpointHandler(base, dtype="float32"), threading.Event()
    body = {"model": "tuned", "prompt": PROMPT, "return_token_ids": True} | GREEDY

    with serving(handler, adapter_folder=root) as server:

        def swap(kind):
            given = {"lora_name": "tuned", "lora_path": kind}
            server.post("/v1/load_lora_adapter", json=given).raise_for_status()

        def client(_):
            seen = set()
            while not done.is_set():
                (choice,) = server.post("/v1/completions", json=body).json()["choices"]
                assert choice["prompt_token_ids"] == PROMPT
                seen.add(tuple(choice["token_ids"]))
                done.wait(0.1)
            return seen

        swap("plain")
        with ThreadPoolExecutor(16) as threads:
            clients = threads.map(client, range(16))
            try:
                for kind in ["rslora", "plain"] * 100:
                    swap(kind)
            finally:
                done.set()
            assert set().union(*clients) == set(map(tuple, replies.values()))
        assert gauges(server)['causeway_adapter_replies_total{adapter="tuned"}'] >= 16
    assert "tokens, adapter tuned" in caplog.text
    versions = [one for one in gc.get_objects() if type(one).__name__ == "Version"]
    assert sum(getattr(one, "number", 0) > 4 for one in versions) == 1


def test_the_routes_read_only_inside_their_folder(made, tmp_path):
    base, root, _ = made
    shutil.copytree(root / "plain", tmp_path / "inside")
    (tmp_path / "link").symlink_to(root / "plain")
    shutil.copytree(root / "plain", tmp_path / "files", copy_function=os.symlink)
    handler = EndpointHandler(base)

    def status(server, path, route="load", **more):
        body = {"lora_name": "tuned"} | ({"lora_path": path} if path else {})
        return server.post(f"/v1/{route}_lora_adapter", json=body, **more).status_code

    with serving(handler) as server:
        assert status(server, "inside") == 403
    with serving(handler, adapter_folder=tmp_path, api_key="key") as server:
        assert status(server, "inside") == 401
        server.headers["Authorization"] = "Bearer key"
        outside = (str(root / "plain"), f"../{root.name}/plain", "link", "files", "a/b", "\0")
        assert {status(server, path) for path in outside} == {400}
        assert [status(server, "inside"), *(status(server, None, "unload") for _ in "ab")] == [
            200,
            200,
            404,
        ]
        assert (
            server.post("/v1/completions", json={"model": "tuned", "prompt": "a"}).status_code
            == 404
        )


def test_pefts_delete_adapter(made):
    base, root, replies = made
    model = causeway.AutoModelForCausalLM.from_pretrained(base, dtype="float32")
    for kind in replies:
        model.load_adapter(root / kind, kind)
    model.delete_adapter("rslora")
    assert list(model.peft_config) == ["plain"]
    found = model.generate(oracle.torch.tensor([PROMPT]), max_new_tokens=12, eos_token_id=[])
    assert found[0, -12:].tolist() == replies["plain"]
