"""`causeway batch` and `causeway score` over files."""

import csv
import json
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from causeway import CausewayError, EndpointHandler
from causeway.handlers import HANDLERS
from causeway.jobs.journal import Output, journal_of
from testbed import tiny
from tests.support import command, eventually

HI = [{"role": "user", "content": "Hi"}]


def write(path, rows):
    path.write_text(
        "".join((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in rows)
    )
    return path


def records(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def test_rows_keep_their_order_and_columns_and_a_bad_one_names_its_line(tiny_folder, tmp_path):
    rows = [
        {"inputs": "a", "max_tokens": 90, "error": "mine"},
        "{",
        {"inputs": "b", "parameters": {"top_p": 7}},
        {"messages": HI, "parameters": {"n": 2, "temperature": 1}},
        {"prompt": "c", "temperature": "warm", "note": "\ud83d"},
    ]
    files = [
        "--input",
        write(tmp_path / "in.jsonl", rows),
        "--output",
        output := tmp_path / "out.jsonl",
    ]
    result = command("batch", tiny_folder, *files, "--max-new-tokens", 4, "--seed", 10)
    assert (result.returncode, "2 failed" in result.stderr) == (3, True)
    found, handler = records(output), EndpointHandler(tiny_folder)
    assert found[0] == rows[0] | handler(rows[0])[0]
    assert found[1]["causeway_error"].startswith("line 2: not valid JSON")
    assert found[2]["causeway_error"].startswith("line 3: top_p must be")
    both = handler({**rows[3], "seed": 13, "max_tokens": 4})
    assert found[3]["generated_text"] == [reply["generated_text"] for reply in both]
    assert found[4] == rows[4] | handler({"inputs": "c", "max_tokens": 4})[0]


@pytest.mark.parametrize("name", HANDLERS)
@pytest.mark.slow
def test_every_handler_writes_a_table(scripted, tmp_path, name):
    (source := tmp_path / "in.csv").write_text("Question;answer;=sum\nGo on;-5;@x\n")
    files = ["--input", source, "--output", output := tmp_path / "out.csv"]
    assert command("batch", scripted("=1+1", "</s>"), *files, "--handler", name).returncode == 0
    (row,) = csv.DictReader(output.read_text("utf-8-sig").splitlines())
    assert (row["Question"], row["answer"], row["'=sum"], row["error"]) == (
        "Go on",
        "-5",
        "'@x",
        "",
    )
    if name == "likelihood":
        assert (row["logits"], type(json.loads(row["log_likelihood"]))) == ("", list)
    else:
        assert row["causeway_answer" if name == "math" else "generated_text"] == "'=1+1"


def test_openais_format_is_answered_in_kind(scripted, tmp_path):
    from openai.types.chat import ChatCompletion

    rows = [
        {
            "custom_id": "a",
            "method": "POST",
            "url": "/v1/chat/completions",
            "body": {"messages": HI},
        },
        {"custom_id": "b", "method": "POST", "url": "/v1/embeddings", "body": {}},
    ]
    files = [
        "--input",
        write(tmp_path / "in.jsonl", rows),
        "--output",
        output := tmp_path / "out.jsonl",
    ]
    assert command("batch", scripted("Fine", "</s>"), *files).returncode == 3
    good, bad = records(output)
    assert (
        ChatCompletion.model_validate(good["response"]["body"]).choices[0].message.content == "Fine"
    )
    assert (good["custom_id"], good["error"], bad["custom_id"], bad["response"]) == (
        "a",
        None,
        "b",
        None,
    )


def test_score_a_file(tiny_folder, tiny_llm, tmp_path):
    source = write(tmp_path / "in.jsonl", [{"ending": " cat", "start": "the"}])
    flags = ["--column", "ending", "--context-column", "start", "--input", source]
    output = tmp_path / "o.jsonl"
    assert command("score", tiny_folder, *flags, "--output", output).returncode == 0
    (found,) = records(output)
    assert found["logprob"] == tiny_llm.score(" cat", context="the").logprob
    assert "tokens" not in found


@pytest.fixture(scope="module")
def long_job(tiny_folder, tmp_path_factory):
    """Its arguments but for the output, and what it writes when nothing interrupts it."""
    folder = tmp_path_factory.mktemp("job")
    source = write(folder / "in.txt", [f"Row {n}" for n in range(1500)])
    arguments = ["batch", tiny_folder, "--input", source, "--seed", 1, "--temperature", 1]
    arguments += ["--max-new-tokens", 120, "--threads", 1]
    assert command(*arguments, "--output", folder / "whole.csv").returncode == 0
    return arguments, (folder / "whole.csv").read_bytes()


@pytest.mark.xdist_group("long job")
@pytest.mark.parametrize("blow", [signal.SIGINT, signal.SIGKILL, "a full disk"])
@pytest.mark.slow
def test_an_interrupted_job_finishes_as_if_it_had_not_been(long_job, tmp_path, blow):
    arguments, whole = long_job
    output = tmp_path / "out.csv"
    line = list(map(str, [sys.executable, "-m", "causeway", *arguments, "--output", output]))
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True) as process:
        eventually(
            lambda: (
                journal_of(output).exists() and json.loads(journal_of(output).read_text())["rows"]
            )
        )
        process.send_signal(signal.SIGSTOP)
        assert "another job is writing" in command(*arguments, "--output", output).stderr
        if isinstance(blow, str):
            resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (output.stat().st_size + 999,) * 2)
        else:
            process.send_signal(blow)
        process.send_signal(signal.SIGCONT)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode != 0
    assert output.stat().st_size < len(whole)
    assert "from an earlier run" in command(*arguments, "--output", output).stderr
    assert output.read_bytes() == whole


@pytest.mark.slow
def test_it_resumes_only_its_own_job(tiny_folder, tmp_path):
    source, output = write(tmp_path / "in.txt", ["a", "b"]), tmp_path / "out.jsonl"

    def run(*flags, model=tiny_folder):
        return command("batch", model, "--input", source, "--output", output, *flags).stderr

    output.write_text("precious")
    assert "--overwrite" in run()
    assert output.read_text() == "precious"
    run("--overwrite")
    done = output.read_bytes()
    assert "2 from an earlier run" in run(model=shutil.copytree(tiny_folder, tmp_path / "moved"))
    assert "another set of parameters" in run("--seed", 1)
    assert "another model" in run(model=tiny.random_model(tmp_path / "other", seed=1))
    output.write_bytes(done + b"mine\n")
    assert "has been changed" in run()
    write(source, ["a", "c"])
    assert "another input" in run()
    assert output.read_bytes() == done + b"mine\n"


def test_a_version_1_journal_opens_and_a_later_one_is_left_alone(tmp_path):
    (output := tmp_path / "out.jsonl").write_bytes(b"abc, and half a row")
    shutil.copy(Path(__file__).with_name("journal-1.json"), journal_of(output))
    resumed = Output(output, {"input": "i", "model": "m"}, overwrite=False)
    resumed.close()
    assert (resumed.rows, resumed.errors, output.read_bytes()) == (2, 1, b"abc")
    tiny.edit_json(journal_of(output), version=3)
    with pytest.raises(CausewayError, match="newer Causeway"):
        Output(output, {"input": "i", "model": "m"}, overwrite=False)
