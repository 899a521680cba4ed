"""What release 8808cce offered and stored still works. That release wrote the folder of pins."""

import json
import shutil
from pathlib import Path

import pytest

from causeway import LLM, LoadError, MathHandler
from causeway.runners.cpu.kernels import instruction_sets
from tests.release import surface
from tests.support import command, python

FOLDER = Path(__file__).with_name("8808cce")
PINS = json.loads((FOLDER / "pins.json").read_text())
MODEL = FOLDER / "model"

# Each variable, with a value that is refused by the variable's name only if it is still read.
ENGINE_VARIABLES = (
    "RUNNER DEVICE DTYPE QUANTIZE COMPACT_WEIGHTS SPECULATE THREADS MAX_CONTEXT KV_CACHE_MEMORY "
    "TRUST_REMOTE_CODE ADAPTERS ISA"
)
SERVER_VARIABLES = (
    "PORT MAX_BODY_BYTES MAX_JSON_DEPTH MAX_PROMPTS MAX_N MAX_STOP_STRINGS MAX_QUEUE "
    "HANDLER_THREADS STALL_SECONDS"
)


def test_every_public_name_takes_its_arguments():
    now = surface.signatures()
    for name, parameters in PINS["signatures"].items():
        fixed = [p for p in parameters if not p.startswith("**")]
        assert now[name][: len(fixed)] == fixed, name
        assert set(parameters) <= set(now[name]), name


def test_every_flag_is_there():
    now = surface.flags()
    for name, flags in PINS["flags"].items():
        assert set(flags) <= set(now[name]), name


def test_every_route_body_key_and_metric_is_there():
    routes, metrics = surface.served(MODEL)
    for route, keys in PINS["routes"].items():
        assert set(keys) <= set(routes[route]), route
    assert set(PINS["metrics"]) <= set(metrics)


@pytest.mark.parametrize("name", ENGINE_VARIABLES.split())
def test_each_engine_variable_is_read(name, monkeypatch):
    monkeypatch.setenv(f"CAUSEWAY_{name}", "nonsense")
    with pytest.raises(LoadError, match=f"CAUSEWAY_{name} must be"):
        LLM(MODEL)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("REVISION", "revision is for Hub models"),
        ("BASE_MODEL", "base_model is for an adapter"),
        ("CHAT_TEMPLATE", "chat_template must be"),
        ("CALIBRATION", "cannot read the calibration nonsense"),
    ],
)
def test_each_variable_that_names_something_is_read(name, message, monkeypatch):
    monkeypatch.setenv(f"CAUSEWAY_{name}", "nonsense")
    with pytest.raises(LoadError, match=message):
        MathHandler(MODEL)


def test_each_server_variable_is_read(monkeypatch):
    from causeway.base.options import read_options, read_settings
    from causeway.server.settings import Settings

    for name in SERVER_VARIABLES.split():
        with monkeypatch.context() as patch:
            patch.setenv(f"CAUSEWAY_{name}", "nonsense")
            with pytest.raises(LoadError, match=f"CAUSEWAY_{name} must be"):
                read_settings(Settings, {})
    for name in ("HOST", "API_KEY", "CORS_ORIGIN", "TOKEN"):
        monkeypatch.setenv(f"CAUSEWAY_{name}", name)
    found = read_settings(Settings, {})
    assert (found.host, found.api_key, found.cors_origin) == ("HOST", "API_KEY", ["CORS_ORIGIN"])
    assert read_options({}).token == "TOKEN"
    assert "unknown handler" in command("serve", MODEL, CAUSEWAY_HANDLER="nonsense").stderr


def test_the_probe_is_a_module():
    result = python("-m", "causeway.server.probe", CAUSEWAY_PORT="1")
    assert (result.returncode, result.stderr[:31]) == (1, "no answer from 127.0.0.1 port 1")


@pytest.mark.parametrize("case", PINS["replies"])
def test_seeded_replies_are_the_same(case, monkeypatch):
    isa, name, precision = case.split()
    if isa not in instruction_sets():
        pytest.skip(f"this CPU has no {isa}")
    monkeypatch.setenv("CAUSEWAY_ISA", isa)
    quantize = None if precision == "stored" else precision
    replies = surface.seeded_replies(MODEL if name == "tiny" else name, quantize=quantize)
    assert replies == PINS["replies"][case]


def test_a_half_finished_job_resumes(tmp_path):
    folder = Path(shutil.copytree(FOLDER, tmp_path / "moved"))
    files = ("--input", folder / "rows.txt", "--output", folder / "replies.jsonl")
    result = command("batch", folder / "model", *files, *surface.BATCH, CAUSEWAY_ISA="portable")
    assert "6 rows (3 from an earlier run)" in result.stderr
    assert (folder / "replies.jsonl").read_bytes() == (FOLDER / "finished.jsonl").read_bytes()


def test_a_calibration_loads_and_applies():
    reply = MathHandler(FOLDER / "solver")({"inputs": "Case 1", **surface.VOTE})
    assert reply["confidence_source"] == "calibrated"
    assert reply["confidence"] == pytest.approx(PINS["confidence"])
