"""A job's rows, spread over a cluster's engines by Ray Data."""

import contextlib
import functools
import logging
import pickle
import socket
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

import pyarrow
import ray

from causeway.base.errors import CausewayError, LoadError, first_line
from causeway.base.options import read_options
from causeway.cluster import shares
from causeway.jobs.driver import Driver, Outline
from causeway.jobs.rows import Row
from causeway.jobs.tasks import Record, Task, TaskBuilder

_AT_ONCE = 3  # bundles on a worker, so that its engine stays full while one's last rows finish


def _bundle(content: object) -> Any:
    """A table of one cell. Rows are pickled, as Arrow would force them all into one schema."""
    return pyarrow.table({"pickle": pyarrow.array([pickle.dumps(content)], pyarrow.large_binary())})


def _content(bundle: Any) -> Any:
    return pickle.loads(bundle["pickle"][0].as_py())


def _load(
    build: TaskBuilder, model: str, options: Mapping[str, Any], fingerprint: str | None = None
) -> Task | LoadError:
    """A fault is returned. If it were raised, Ray would retry it, and bury it in a traceback."""
    try:
        task = build(model, shares.within_share(options))
        if fingerprint and task.service.fingerprint != fingerprint:
            raise LoadError("the model differs from another node's: give them all the same files")
    except CausewayError as error:
        return LoadError(f"on the node {socket.gethostname()}: {error}")
    return task


def _outline(load: Callable[[], Task | LoadError]) -> Outline | LoadError:
    task = load()
    return task if isinstance(task, LoadError) else Driver(task).outline()


class _Worker:
    def __init__(self, load: Callable[[str], Task | LoadError], fingerprint: str) -> None:
        self._task = load(fingerprint)

    def __call__(self, bundle: Any) -> Any:
        if isinstance(self._task, LoadError):
            return _bundle(self._task)
        driver = Driver(self._task)
        records = list(driver.records(*_content(bundle)))
        return _bundle((records, driver.tokens))


def _connect(address: str) -> None:
    host, _, port = address.rpartition(":")
    if address != "auto" and ("://" in host or not port.isdecimal()):
        raise CausewayError(
            f"--ray must be the head's HOST:PORT or auto, got {address!r}; "
            "run the command on one of the cluster's nodes"
        )
    try:
        if host:  # Ray would go on trying for minutes
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, OverflowError) as error:
        raise CausewayError(
            f"no Ray cluster answers at {address} ({first_line(error)}): "
            "check the address, or start one with `ray start --head`"
        ) from None
    context = ray.data.DataContext.get_current()
    context.execution_options.preserve_order = True
    context.enable_progress_bars = context.print_on_execution_start = False  # the job has its own
    logging.getLogger("ray.data").setLevel(logging.ERROR)


class Pool:
    """One engine for each share of the cluster. Ray runs a dead worker's bundles again."""

    def __init__(
        self, address: str, build: TaskBuilder, model: str, options: Mapping[str, Any]
    ) -> None:
        checked = read_options(options)
        self.tokens = 0
        _connect(address)
        self._share = shares.wanted_share(checked)
        self._load = functools.partial(
            _load, build, shares.from_anywhere(model), shares.for_workers(checked)
        )
        # On a worker, as this machine may have no room for the model; one that then exits.
        probe = ray.remote(max_calls=1, **self._share)(_outline)
        with _as_our_errors():
            self._outline: Outline = _raised(ray.get(probe.remote(self._load)))

    def outline(self) -> Outline:
        return self._outline

    def records(self, rows: Iterable[Row], first: int) -> Iterator[Record]:
        bundles: list[Any] = []
        pending = iter(rows)
        size = max(1, self._outline.sequences // 2)
        while some := list(islice(pending, size)):
            bundles.append(ray.put(_bundle((some, first))))  # Ray spills them to disk if need be
            first += len(some)
        if not bundles:
            return
        pool = ray.data.ActorPoolStrategy(
            min_size=1,
            initial_size=max(1, min(len(bundles), shares.how_many(self._share))),
            max_tasks_in_flight_per_actor=_AT_ONCE,
            max_concurrent_calls_per_actor=_AT_ONCE,
            enable_true_multi_threading=True,
        )
        done = ray.data.from_arrow_refs(bundles).map_batches(
            _Worker,
            fn_constructor_args=(self._load, self._outline.fingerprint),
            batch_size=None,
            batch_format="pyarrow",
            compute=pool,
            **self._share,
        )
        with _as_our_errors():
            for bundle in done.iter_batches(batch_size=1, batch_format="pyarrow"):
                records, tokens = _raised(_content(bundle))
                self.tokens += tokens
                yield from records


def _raised(result: Any) -> Any:
    if isinstance(result, CausewayError):
        raise result
    return result


@contextlib.contextmanager
def _as_our_errors() -> Iterator[None]:
    try:
        yield
    except ray.exceptions.RayError as error:
        cause = first_line(getattr(error, "cause", None) or error)
        raise CausewayError(
            f"the cluster gave up ({cause}): put that right, and run this again to go on"
        ) from None
