"""What the tests share."""

import os
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
DISTILGPT2 = "distilbert/distilgpt2"


def ids(completion):
    return [token.id for token in completion.tokens]


def python(*arguments, stdin="", cwd=None, **variables):
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        input=stdin,
        capture_output=True,
        text=True,
        timeout=300,
        cwd=cwd,
        env=os.environ | variables,
    )


def command(*arguments, **options):
    return python("-m", "causeway", *arguments, **options)


def eventually(condition, seconds=60):
    """Wait for another thread. The limit only keeps a broken test from hanging."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


def watch_steps(llm, before_step):
    """Calls before_step(chunks) on the engine's thread, before the runner is given them."""
    runner = llm._service.runner
    launch = runner.launch

    def watched(chunks):
        before_step(chunks)
        return launch(chunks)

    runner.launch = watched
