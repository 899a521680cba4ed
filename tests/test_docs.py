"""Every `python` and `sh` example in the docs runs. A `console` block is for the reader to run."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from causeway.base.options import Options
from causeway.math.solving import Method
from causeway.server.settings import Settings
from causeway.service.parameters import ALIASES, Parameters
from causeway.tasks.scoring import Scoring
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = [
    pytest.param(language, code, id=f"{page.stem}-{number}")
    for page in PAGES
    for number, (language, code) in enumerate(
        re.findall(r"^```(python|sh)\n(.*?)^```", page.read_text(), re.S | re.M)
    )
]


@pytest.mark.slow
@pytest.mark.parametrize(("language", "code"), EXAMPLES)
def test_example_runs(language, code, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    result = subprocess.run(
        [sys.executable, "-c", code] if language == "python" else ["bash", "-euc", code],
        cwd=tmp_path,
        env=os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_and_make_targets_exist(page):
    text, makefile = page.read_text(), (ROOT / "Makefile").read_text()
    for link in re.findall(r"\]\((?!https?:)([^)#]+)", text):
        assert (page.parent / link).exists(), link
    for target in re.findall(r"(?:^|`)make ([a-z-]+)", text, re.M):
        assert f"\n{target}:" in makefile


def test_every_option_and_parameter_is_documented():
    text = "".join(page.read_text() for page in PAGES)
    assert [
        name for name in Settings.model_fields if f"`--{name.replace('_', '-')}`" not in text
    ] == []
    names = [
        *Method.model_fields,
        *Scoring.model_fields,
        *Options.model_fields,
        *Parameters.model_fields,
        *ALIASES,
    ]
    assert [name for name in names if f"`{name}`" not in text] == []
