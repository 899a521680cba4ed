"""`causeway init`."""

import importlib.metadata
import json
import re
import shutil
import subprocess
import sys
import sysconfig

import pytest

from causeway.deploy.files import endpoint_files
from causeway.handlers import HANDLERS
from tests.support import command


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
    ours = requirements.read_text().partition("starlette")[0]  # which would need an index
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
    files = endpoint_files("math", as_wheel)
    *ours, guard = files["requirements.txt"].decode().splitlines()
    assert (ours == [f"causeway-lm[math] @ git+{url}@abc"]) == by_git
    assert guard.startswith("starlette<1 ")
    assert len(files) == (2 if by_git else 3)


def test_nothing_is_replaced_unasked(folder):
    (folder / "requirements.txt").write_text("mine\n")
    result = command("init", folder)
    assert (result.returncode, "--overwrite" in result.stderr) == (1, True)
    assert (folder / "requirements.txt").read_text() == "mine\n"
    assert not (folder / "handler.py").exists()
    assert command("init", folder, "--overwrite").returncode == 0
    assert command("init", folder).returncode == 0  # it would write the same again


def test_a_folder_without_a_model_is_tried_on_another(tiny_folder, tmp_path):
    assert "no model to try them on" in command("init", tmp_path / "new").stderr
    assert "generated_text" in command("init", tmp_path / "new", "--model", tiny_folder).stdout
