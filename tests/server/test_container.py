"""What the Dockerfile runs, with the environment that it sets, outside a container."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from testbed.processes import free_port
from tests.support import ROOT, eventually

DOCKERFILE = (ROOT / "Dockerfile").read_text()


def words(pattern):
    return json.loads(re.search(rf"^{pattern} (\[.*\])$", DOCKERFILE, re.M)[1])


@pytest.mark.slow
def test_its_command_serves_and_its_health_check_follows(tiny_folder):
    port = free_port()
    variables = os.environ | {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "HF_MODEL_DIR": str(tiny_folder),
        "AIP_HTTP_PORT": str(port),
        "CAUSEWAY_API_KEY": "k",
    }

    def is_healthy():
        inside = variables | {"CAUSEWAY_HOST": re.search(r"CAUSEWAY_HOST=(\S+)", DOCKERFILE)[1]}
        return subprocess.run(words(" +CMD"), env=inside).returncode == 0

    assert not is_healthy()
    with subprocess.Popen(words("ENTRYPOINT") + words("CMD"), env=variables) as server:
        try:
            eventually(is_healthy)
            assert httpx.post(f"http://127.0.0.1:{port}/invocations").status_code == 401
        finally:
            server.terminate()
    assert (server.returncode, is_healthy()) == (0, False)


def test_what_it_copies_is_in_the_build_context():
    allowed = re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.M)
    copied = " ".join(re.findall(r"^COPY (?!--from)(.+) \S+$", DOCKERFILE, re.M)).split()
    assert sorted(copied) == sorted(allowed)
    assert all((ROOT / name).exists() for name in copied)
