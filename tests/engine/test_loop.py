"""The engine's thread: sharing it, cancelling, idling, forking and exiting."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from causeway import LLM, CausewayError
from tests.support import eventually, python, watch_steps

ENDLESS = {"max_new_tokens": 2000, "eos_token_id": []}


def test_calls_from_many_threads_share_batches(tiny_folder):
    llm, sizes = LLM(tiny_folder), []
    loop = llm._service.engines.loops[0]

    def hold_first_step(chunks):
        eventually(lambda: sizes or len(chunks) + len(loop._arrived) == 8)
        sizes.append(len(chunks))

    def ask(seed):
        return llm.generate(
            "Hi", seed=seed, temperature=1, max_new_tokens=9, eos_token_id=[]
        ).tokens

    expected = list(map(ask, range(8)))
    watch_steps(llm, hold_first_step)
    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(ask, range(8))) == expected
    assert max(sizes) == 8


def test_closing_a_stream_cancels_it(scripted):
    llm, closed, steps = LLM(scripted("a1", "b2")), threading.Event(), []
    watch_steps(llm, lambda chunks: (steps and closed.wait(), steps.append(chunks)))
    stream = llm.stream("Go", **ENDLESS)
    assert next(stream) == "a1"
    stream.close()
    closed.set()
    eventually(lambda: not llm._service.engines.loops[0].engine.busy)
    assert len(steps) <= 2


def test_a_fault_in_the_scheduler_fails_its_requests_and_no_later_one(tiny_folder):
    llm = LLM(tiny_folder)
    llm._service.engines.loops[0].engine.scheduler.next_batch = lambda: 1 / 0
    assert "the engine failed" in llm.generate("Hi").error
    assert llm.generate("Hi", max_new_tokens=2).error is None


def test_a_closed_model_refuses_calls(tiny_folder):
    llm = LLM(tiny_folder)
    llm.close()
    with pytest.raises(CausewayError, match="closed"):
        llm.generate("Hi")


def test_an_unused_model_is_freed(tiny_folder):
    llm = LLM(tiny_folder)
    llm.generate("Hi", max_new_tokens=2)
    runner = weakref.ref(llm._service.runner)
    del llm
    eventually(lambda: gc.collect() is not None and runner() is None)


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="needs Linux's /proc")
@pytest.mark.slow
def test_an_idle_engine_uses_no_cpu(tiny_folder):
    script = f"""
import pathlib, time, causeway
tasks = lambda: set(pathlib.Path("/proc/self/task").iterdir())
before = tasks()
llm = causeway.LLM({str(tiny_folder)!r}, threads=4)
llm.generate("Hi", max_new_tokens=5)
time.sleep(3)
ran = lambda: sorted((task / "schedstat").read_text() for task in tasks() - before)
first = ran()
time.sleep(0.3)
print(len(first), first == ran())
"""
    assert python("-c", script).stdout == "3 True\n"


def test_a_forked_child_can_generate(tiny_folder):
    script = f"""
import os, sys, causeway
llm = causeway.LLM({str(tiny_folder)!r}, threads=2)
ask = lambda: llm.generate("Hi " * 40, max_new_tokens=20).tokens
expected = ask()
if os.fork() == 0:
    sys.exit(0 if ask() == expected else 1)
print(os.wait()[1], ask() == expected)
"""
    assert python("-c", script).stdout == "0 True\n"


def test_the_interpreter_exits_while_a_request_runs(tiny_folder):
    script = f"""
import causeway
stream = causeway.LLM({str(tiny_folder)!r}).stream("Hi", **{ENDLESS})
next(stream)
"""
    result = python("-c", script)
    assert (result.returncode, result.stderr) == (0, "")


def test_ctrl_c_interrupts_a_call_and_cancels_it(tiny_folder):
    script = f"""
import os, signal, time, causeway
llm = causeway.LLM({str(tiny_folder)!r})
runner, steps = llm._service.runner, []
launch = runner.launch
def interrupted(chunks):
    steps.append(chunks)
    if len(steps) == 3:
        os.kill(os.getpid(), signal.SIGINT)
    time.sleep(0.01)
    return launch(chunks)
runner.launch = interrupted
try:
    llm.generate("Hi", **{ENDLESS})
except KeyboardInterrupt:
    llm.generate("Hi", max_new_tokens=2)
    print(llm._service.engines.loops[0].engine.busy, len(steps) < 2000)
"""
    assert python("-c", script).stdout == "False True\n"
