"""A user's own handler over a file, one call at a time, as its author assumed."""

import contextlib
import copy
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from causeway.base import jsonio
from causeway.base.errors import CausewayError
from causeway.handlers.loading import Called, call
from causeway.jobs.driver import Outline
from causeway.jobs.payloads import Payloads
from causeway.jobs.rows import Row
from causeway.jobs.tasks import Record, result_names


class Host:
    tokens = 0  # which only the handler knows

    def __init__(
        self, handler: Called, payloads: Payloads, fingerprint: str, options: Mapping[str, Any]
    ) -> None:
        self._options = options
        self._handler = handler
        self._payloads = payloads
        self._fingerprint = fingerprint
        self._names = result_names(payloads.source, ("reply", "error"))

    def outline(self) -> Outline:
        columns = [*self._payloads.source.columns, *self._names.values()]
        return Outline(self._fingerprint, columns, self._names["error"], 1, self._options)

    def records(self, rows: Iterable[Row], first: int) -> Iterator[Record]:
        for index, row in enumerate(rows, first):
            try:
                result = {self._names["reply"]: self._reply(row, index)}
            except CausewayError as error:
                result = {self._names["error"]: f"line {row.line}: {error}"}
            yield row.fields | result

    def _reply(self, row: Row, index: int) -> object:
        if row.error:
            raise CausewayError(row.error)
        payload = copy.deepcopy(self._payloads.of(row, index))  # handlers pop what they read
        with contextlib.redirect_stdout(sys.stderr):
            return call(lambda body: jsonio.plain(self._handler(body)), payload)
