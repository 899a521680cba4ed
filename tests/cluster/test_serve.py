"""The Ray Serve application, on a cluster of two nodes."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import openai
import pytest

from causeway import LoadError
from testbed.cluster import ray_serve
from tests.support import eventually

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ray")]

HI = [{"role": "user", "content": "Hi"}]
# Says which process holds each request, and holds it until it is told to go on.
HOLDING = """
import os, pathlib, time
from causeway import PlainHandler

class EndpointHandler(PlainHandler):
    def __call__(self, data):
        here = pathlib.Path(__file__).parent
        (here / f"held-{data['inputs']}-{os.getpid()}").touch()
        while not (here / "go").exists():
            time.sleep(0.05)
        return {"reply": super().__call__(data), "threads": self._service.options.threads}
"""


@pytest.fixture(scope="module")
def url(cluster):
    with ray_serve(cluster) as url:
        yield url


@pytest.fixture
def deploy(cluster, url):
    from ray import serve

    def run(prefix="/", **args):
        command = [Path(sys.executable).with_name("serve"), "run", "--address", cluster]
        command += [
            "--non-blocking",
            "--route-prefix",
            prefix,
            "causeway.cluster.serve:application",
        ]
        command += [f"{name}={value}" for name, value in {"threads": 1, **args}.items()]
        subprocess.run(command, check=True, timeout=120)
        return httpx.Client(base_url=url + prefix, timeout=300)

    yield run
    serve.delete("default")


def test_replicas_answer_as_one_server_does_and_keep_a_conversation(deploy, tiny_folder, tiny_llm):
    args = {"handler": "chat", "api_key": "k", "min_replicas": 2, "affinity": "true"}
    client = deploy("/llm", model=tiny_folder, **args)
    assert [client.get(path).status_code for path in ("health", "ui", "info")] == [200, 200, 401]
    assert "message" in client.post("v1/completions").json()["error"]
    client.headers["authorization"] = "Bearer k"
    expected = tiny_llm.chat(HI, temperature=0, max_tokens=9).text
    payload = {"messages": HI, "parameters": {"temperature": 0, "max_tokens": 9}}
    assert client.post("", json=payload).json()[0]["generated_text"] == expected.strip()

    chats = openai.OpenAI(base_url=f"{client.base_url}v1", api_key="k").chat.completions
    chunks = chats.create(model="m", messages=HI, temperature=0, max_tokens=9, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected

    for session in "abcdefgh":
        asked = {"model": "m", "messages": [{"role": "user", "content": session * 200}]}
        replies = [
            chats.create(**asked, max_tokens=1, extra_headers={"x-session-id": session})
            for _ in range(3)
        ]
        cached = [reply.usage.prompt_tokens_details.cached_tokens > 0 for reply in replies]
        assert cached == [False, True, True]


def test_load_adds_a_replica_and_a_killed_one_fails_only_what_it_held(
    deploy, actors, tiny_folder, tmp_path
):
    (handler := tmp_path / "handler.py").write_text(HOLDING)
    args = {"max_replicas": 2, "target_requests": 1, "handler_threads": 4}
    client = deploy(model=tiny_folder, handler=handler, **args)

    def ask(text):
        return client.post("", json={"inputs": text, "parameters": {"max_tokens": 2}})

    def holders():
        return {
            name: int(pid) for _, name, pid in (f.name.split("-") for f in tmp_path.glob("held*"))
        }

    def replicas():
        return {process.pid: process for process in actors("ServeReplica:default:Causeway")}

    with ThreadPoolExecutor(6) as threads:
        try:
            replies = {text: threads.submit(ask, text) for text in "abcdef"}
            eventually(lambda: len(holders()) == 6, 240)  # one replica takes only four
            victim = holders()["a"]
            replicas()[victim].kill()
        finally:
            (tmp_path / "go").touch()
    failed = {text for text, reply in replies.items() if reply.result().is_error}
    assert failed == {text for text, pid in holders().items() if pid == victim} != set(replies)
    assert ask("z").json()["threads"] == 1

    def both_answer():
        """And with no more load than one could bear."""
        assert all(ask(text).is_success for text in "xy")
        return len({file.name.split("-")[2] for file in tmp_path.glob("held-[xy]-*")}) == 2

    eventually(both_answer)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"model": None}, "model must be a folder or a Hub id"),
        ({"max_replica": 2}, "did you mean 'max_replicas'"),
        ({"port": 80}, "http_options"),
        ({"min_replicas": 9}, "above max_replicas"),
        ({"handler": "chta"}, "did you mean 'chat'"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_deployed(args, message):
    from causeway.cluster.serve import application

    with pytest.raises(LoadError, match=message):
        application({"model": "m", "threads": 1} | args)
