"""A batch job and a calibration that an earlier release stored still open, whole."""

import shutil
from pathlib import Path

import pytest

from causeway import MathHandler
from tests.support import command

FOLDER = Path(__file__).with_name("version-1")


def test_a_half_finished_job_resumes(tmp_path):
    folder = Path(shutil.copytree(FOLDER, tmp_path / "moved"))
    files = ("--input", folder / "rows.txt", "--output", folder / "replies.jsonl")
    settings = ("--seed", 3, "--temperature", 0.9, "--max-new-tokens", 6)
    result = command("batch", folder / "model", *files, *settings, CAUSEWAY_ISA="portable")
    assert "6 rows (3 from an earlier run)" in result.stderr
    resumed = (folder / "replies.jsonl").read_bytes().splitlines()
    assert resumed[:3] == (FOLDER / "finished.jsonl").read_bytes().splitlines()[:3]
    afresh = (*files[:3], folder / "afresh.jsonl")
    command("batch", folder / "model", *afresh, *settings, CAUSEWAY_ISA="portable")
    assert resumed[3:] == afresh[3].read_bytes().splitlines()[3:]


def test_a_calibration_loads_and_applies():
    reply = MathHandler(FOLDER / "solver")({"inputs": "Case 1", "samples": 3, "max_new_tokens": 8})
    assert reply["confidence_source"] == "calibrated"
    assert reply["confidence"] == pytest.approx(0.3333333487366025)
