"""`causeway init`."""

import importlib.metadata
import json
import re
import shutil
import subprocess
import sys
import sysconfig

import pytest

from causeway.deploy.files import requirement_files
from causeway.handlers import HANDLERS
from testbed import tiny
from tests.support import SMOLLM2, command

pytestmark = pytest.mark.slow


@pytest.fixture
def folder(tiny_folder, tmp_path):
    return shutil.copytree(tiny_folder, tmp_path / "my model")


@pytest.mark.parametrize("name", HANDLERS)
def test_each_handler_is_one_line_and_is_tried(folder, name):
    before = {path.name for path in folder.iterdir()}
    result = command("init", folder, "--handler", name)
    assert (result.returncode, bool(json.loads(result.stdout))) == (0, True), result.stderr
    (line,) = (folder / "handler.py").read_text().splitlines()
    exec(line, names := {})
    assert names["EndpointHandler"] is HANDLERS[name]
    assert len({path.name for path in folder.iterdir()} - before) == 3


def test_the_requirements_install_this_very_causeway_from_anywhere(folder, tmp_path):
    assert command("init", folder, "--handler", "chat").returncode == 0
    target, requirements = tmp_path / "packages", folder / "requirements.txt"
    ours = requirements.read_text().partition("fastapi")[0]  # which would need an index
    requirements.write_text(ours)
    pip = [shutil.which("pip", path=sysconfig.get_path("scripts")), "install", "--no-index"]
    pip += ["--no-deps", "--target", target, "--requirement", requirements]
    subprocess.run(pip, cwd="/", check=True)
    # -S leaves out whatever would lead to the Causeway that is under test.
    code = (
        f"import sys; sys.path[:0] = [{str(target)!r}, {sysconfig.get_path('purelib')!r}]\n"
        "import handler; loaded = handler.EndpointHandler('.', runner='native')\n"
        "print(sys.modules['causeway.runners.cpu._portable'].__file__, loaded({'inputs': 'a'}))"
    )
    said = subprocess.check_output([sys.executable, "-S", "-c", code], cwd=folder, text=True)
    assert said.startswith(str(target))
    assert "generated_text" in said
    # PyPI refuses a version with a "+", so no package there can ever match.
    assert re.search(r"^causeway-lm==[\d.]+\+\w+$", ours, re.M)


@pytest.mark.parametrize(
    ("url", "as_wheel", "by_git"),
    [
        ("https://example.org/causeway.git", False, True),
        ("https://example.org/causeway.git", True, False),
        ("ssh://git@example.org/causeway.git", False, False),
        ("file:///home/causeway", False, False),
    ],
)
def test_a_git_url_is_pinned_if_an_endpoint_can_reach_it(monkeypatch, url, as_wheel, by_git):
    origin = json.dumps({"url": url, "vcs_info": {"vcs": "git", "commit_id": "abc"}})
    read = importlib.metadata.PathDistribution.read_text
    monkeypatch.setattr(
        importlib.metadata.PathDistribution,
        "read_text",
        lambda self, name: origin if name == "direct_url.json" else read(self, name),
    )
    files = requirement_files(b"", ["math"], [], as_wheel)
    *ours, guard = files["requirements.txt"].decode().splitlines()
    assert (ours == [f"causeway-lm[math] @ git+{url}@abc"]) == by_git
    assert guard.startswith("fastapi==")
    assert len(files) == (1 if by_git else 2)


OWN = """
class EndpointHandler:
    def __init__(self, path): ...
    def __call__(self, data): return [7]
"""


def test_ones_own_files_are_kept_and_tried(folder):
    (folder / "handler.py").write_text(OWN)
    (folder / "requirements.txt").write_text("mine==1\r\n# why", "utf-16")
    results = [command("init", folder) for _ in range(2)]
    assert [result.stdout for result in results] == ["[7]\n"] * 2
    assert "does not use Causeway yet" in results[0].stderr
    assert (folder / "handler.py").read_text() == OWN
    lines = (folder / "requirements.txt").read_text().splitlines()
    assert lines[:2] == ["mine==1", "# why"]
    assert sum(line.startswith("causeway-lm") for line in lines) == 1


def test_overwriting_keeps_a_copy(folder):
    (folder / "handler.py").write_text(OWN)
    (folder / "requirements.txt").write_text("mine\n")
    assert "--overwrite" in command("init", folder, "--handler", "chat").stderr
    assert command("init", folder, "--handler", "chat", "--overwrite").returncode == 0
    assert (folder / "handler.py.1.bak").read_text() == OWN
    assert (folder / "requirements.txt.1.bak").read_text() == "mine\n"


def test_settings_are_written_as_text(folder, tiny_folder):
    system = 'Say "it\'s" \\n\n}{ \u00e9'
    flags = ("--system", system, "--max-new-tokens", 3, "--temperature", 0)
    assert command("init", folder, "--handler", "chat", *flags).returncode == 0
    exec((folder / "handler.py").read_text("utf-8"), names := {})
    chat = [{"role": "system", "content": system}, {"role": "user", "content": "Hi"}]
    payload = {"inputs": chat, "max_new_tokens": 3, "temperature": 0}
    assert names["EndpointHandler"](folder)({"inputs": "Hi"}) == HANDLERS["chat"](folder)(payload)


def test_the_trial_names_its_extras_and_a_base_that_is_local(tmp_path):
    from tests.support.adapters import KINDS, oracle, train

    base = oracle.build(tmp_path / "base", "llama", **oracle.AWKWARD)
    train(base, tmp_path / "tuned", **KINDS["dora"])
    said = command("init", tmp_path / "tuned").stderr
    assert f"the base model is the local folder {base}" in said
    assert "the extras torch" in said
    assert "causeway-lm[torch]" in (tmp_path / "tuned" / "requirements.txt").read_text()


@pytest.mark.parametrize("on_hub", [False, True])
def test_a_repository_made_for_another_model_starts_by_itself(tiny_folder, tmp_path, on_hub):
    folder = tmp_path / "new"
    assert "no model to try them on" in command("init", folder).stderr
    assert command("init", folder, "--model", SMOLLM2 if on_hub else tiny_folder).returncode == 0
    exec((folder / "handler.py").read_text(), names := {})
    assert names["EndpointHandler"](str(folder))({"inputs": "Hi", "max_tokens": 2})[0][
        "finish_reason"
    ]


def test_only_the_models_own_files_are_copied(folder, tmp_path):
    needed = {path.name for path in folder.iterdir()}
    for name in (".env", "optimizer.pt", "credentials.json", "train.py", "training_args.bin"):
        (folder / name).write_text("private")
    (folder / "own.py").write_text("from .layers import Block")
    (folder / "layers.py").write_text("")
    tiny.edit_json(folder / "config.json", auto_map={"AutoConfig": "own.Config"})
    result = command("init", repository := tmp_path / "repository", "--model", folder)
    copied = {path.name for path in repository.iterdir() if path.suffix != ".whl"}
    assert copied == needed | {"own.py", "layers.py", "handler.py", "requirements.txt"}
    assert "without .env, credentials.json" in result.stderr
