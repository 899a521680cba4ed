"""Threads for native code that needs a deep stack or much memory, and locks that survive forks."""

import functools
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


def fork_safe_lock() -> threading.Lock:
    """For a module's constant. A fork waits for it, as no thread of the child would release it.

    Where one is taken while another is held, the inner one must be made first.
    """
    lock = threading.Lock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
        )
    return lock


@functools.cache
def heavy_thread(process: int) -> ThreadPoolExecutor:
    """Return a process's one thread for calls that take much memory.

    malloc keeps what a thread has freed for that thread, so many would each keep their own peak.
    """
    return ThreadPoolExecutor(1, "causeway-heavy")


_setting = fork_safe_lock()  # the size of new stacks is one setting for the whole process


def start_with_stack(thread: threading.Thread, size: int) -> None:
    """A stack takes memory only as far as it is used."""
    with _setting:
        before = threading.stack_size(size)
        try:
            thread.start()
        finally:
            threading.stack_size(before)


def call_with_stack(function: Callable[[], T], size: int) -> T:
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    start_with_stack(threading.Thread(target=run, daemon=True), size)
    return future.result()
