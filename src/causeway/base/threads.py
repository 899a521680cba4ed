"""Threads for native code that recurses as deeply as its input nests."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")

_setting = threading.Lock()  # the size of new stacks is one setting for the whole process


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
