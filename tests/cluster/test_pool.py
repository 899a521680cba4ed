"""`--ray` on a cluster of two nodes."""

import json
import subprocess
import sys

import psutil
import pytest

from causeway.jobs.journal import journal_of
from testbed.processes import free_port
from tests.support import command, eventually

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ray")]


def rows_done(output):
    return journal_of(output).exists() and json.loads(journal_of(output).read_text())["rows"]


def test_the_cluster_listens_on_loopback_alone(cluster, actors):
    hosts = {
        connection.laddr.ip.removeprefix("::ffff:")
        for process in actors("ray")
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN
    }
    assert hosts == {"127.0.0.1"}


def test_a_job_that_loses_a_worker_writes_one_machines_file(cluster, actors, tiny_folder, tmp_path):
    rows = [json.dumps({"prompt": f"Row {n}", "note": [n] if n % 2 else "x"}) for n in range(1200)]
    (source := tmp_path / "in.jsonl").write_text("\n".join([*rows[:700], "{", *rows[700:]]))
    arguments = ["batch", tiny_folder, "--input", source, "--seed", 1, "--temperature", 1]
    arguments += ["--max-new-tokens", 120, "--threads", 1]
    whole, output = tmp_path / "whole.csv", tmp_path / "out.csv"
    assert command(*arguments, "--output", whole).returncode == 3

    # Begun on one machine, and finished on the cluster.
    line = list(map(str, [sys.executable, "-m", "causeway", *arguments, "--output", output]))
    with subprocess.Popen(line) as process:
        eventually(lambda: rows_done(output))
        process.kill()
    begun = rows_done(output)
    with subprocess.Popen([*line, "--ray", cluster], stderr=subprocess.PIPE, text=True) as process:
        eventually(lambda: process.poll() is not None or rows_done(output) > begun, 120)
        actors("MapBatches(_Worker)")[0].kill()
        assert rows_done(output) < len(rows)
        said = process.stderr.read()
    assert f"has 1201 rows ({begun} from an earlier run)" in said
    assert (process.returncode, output.read_bytes()) == (3, whole.read_bytes())


def test_scores_are_one_machines_from_a_relative_path(cluster, tiny_folder, tmp_path):
    (source := tmp_path / "in.txt").write_text("the cat\nsat on\n")
    arguments = ["score", tiny_folder.name, "--input", source, "--tokens", "--output"]
    here, there = tmp_path / "here.jsonl", tmp_path / "there.jsonl"
    assert command(*arguments, here, cwd=tiny_folder.parent).returncode == 0
    result = command(*arguments, there, "--ray", cluster, cwd=tiny_folder.parent)
    assert result.returncode == 0, result.stderr
    assert there.read_bytes() == here.read_bytes()


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("{cluster}", "error: on the node"),
        ("127.0.0.1:{unused}", "error: no Ray cluster answers"),
        ("ray://127.0.0.1:10001", "error: --ray must be"),
    ],
)
def test_a_fault_is_one_line(cluster, tmp_path, address, message):
    (source := tmp_path / "in.txt").write_text("a\n")
    files = ["--input", source, "--output", tmp_path / "out.jsonl"]
    address = address.format(cluster=cluster, unused=free_port())
    (line,) = command("batch", tmp_path, *files, "--ray", address).stderr.splitlines()
    assert line.startswith(message)
