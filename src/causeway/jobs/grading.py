"""Solving a file of problems, and marking each against its known answer."""

import json
import zlib
from collections.abc import Iterator
from pathlib import Path

from causeway.base.errors import RequestError
from causeway.handlers.base import Deployment
from causeway.jobs.formats import read_records
from causeway.jobs.payloads import Payloads
from causeway.jobs.rows import Row, as_text
from causeway.jobs.tasks import HandlerTask, Record
from causeway.math.answers import read_solution
from causeway.math.equality import equal
from causeway.service.exchange import Exchange

ANSWER_COLUMNS = ("answer", "target", "final_answer", "gold", "solution", "label")


def known_answer(value: object) -> str:
    """A bare answer, one after GSM8K's "####", or the box of a worked solution."""
    text = as_text(value).rpartition("####")[2].strip()
    if not text:
        raise RequestError("this row has no known answer")
    return read_solution(text).answer or text


class GradingTask(HandlerTask):
    def __init__(self, deployment: Deployment, payloads: Payloads, answers: str | None) -> None:
        """`answers` is the column of known answers."""
        super().__init__(deployment, payloads, more=["correct"] if answers else [])
        self._answers = answers

    def run(self, row: Row, index: int) -> Exchange[Record]:
        known = known_answer(row.value(self._answers)) if self._answers else None
        record = yield from super().run(row, index)
        if known is not None:
            found = record.get(self.names["final_answer"])
            record[self.names["correct"]] = isinstance(found, str) and equal(known, found)
        return record

    def marked(self, output: Path) -> Iterator[tuple[Record, bool]]:
        """Each marked reply of an output, and whether it is held out.

        That goes by the problem's text, so a problem that occurs twice is never on both sides.
        """
        for record in read_records(output):
            if not record.get(self.error_column):
                problem = json.dumps(self._source.text_of(Row(0, record)))
                reply = {key: record.get(name) for key, name in self.names.items()}
                reply["is_judged"] = reply["correct"] not in (None, "")
                reply["correct"] = reply["correct"] in (True, "true")
                yield reply, bool(zlib.crc32(problem.encode()) >> 16 & 1)
