"""An output file that survives any interruption.

Rows are appended to the output. Beside it, a journal is replaced whole now and then, to say how
many rows and bytes are safely on disk. A later run cuts off the rest and goes on from there.
docs/batch.md describes the journal's format.
"""

import hashlib
import json
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from causeway.base.errors import CausewayError

VERSION = 2
OPTIONS = "engine options"  # a key of the job
NO_JOURNAL = "exists, and has no journal to show that it is this job's"
_SAVE_EVERY = 1.0  # seconds


def journal_of(output: Path) -> Path:
    return output.with_name(f"{output.name}.causeway")


def is_begun(output: Path) -> bool:
    """Whether a job has written to this file, so that its journal can say which job that was."""
    return journal_of(output).exists() and output.exists() and output.stat().st_size > 0


def refusal(output: Path, reason: str) -> CausewayError:
    return CausewayError(
        f"{output} {reason}: choose another --output, or replace it with --overwrite"
    )


def _from_version_1(job: dict[str, Any], current: Mapping[str, Any]) -> dict[str, Any]:
    """Version 1 recorded no engine options, and read Windows-1252 without being told to."""
    implied = {"encoding": current["encoding"]} if "encoding" in current else {}
    return implied | job | {OPTIONS: current.get(OPTIONS, {})}


class Output:
    def __init__(self, path: Path, job: Mapping[str, Any], overwrite: bool) -> None:
        """`job` is what must be the same for a run to carry on another's work."""
        self._path = path
        self._job = json.loads(json.dumps(job, default=str))
        self.rows = self.errors = self._size = 0
        self._digest = hashlib.sha256()
        self._saved = time.monotonic()
        self._file = path.open("a+b", buffering=0)
        try:
            self._lock()
            if not overwrite and path.stat().st_size:
                self._resume()
            else:  # before the file is cut, so that the journal never claims more than is there
                self._write_journal(finished=False)
            self._file.truncate(self._size)
        except BaseException:
            self._file.close()
            raise

    @property
    def is_empty(self) -> bool:
        return self._size == 0

    def write(self, data: bytes, rows: int = 1, errors: int = 0) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[self._file.write(rest) :]
        self._digest.update(data)
        self._size = self._size + len(data)
        self.rows = self.rows + rows
        self.errors = self.errors + errors
        if time.monotonic() - self._saved > _SAVE_EVERY:
            self.save()

    def save(self, finished: bool = False) -> None:
        """An editor saves by renaming a new file over the old one, which stays open here."""
        ours = os.fstat(self._file.fileno())
        is_there = self._path.exists() and os.path.samestat(ours, self._path.stat())
        if not is_there or ours.st_size != self._size:
            raise CausewayError(
                f"{self._path} was changed or replaced while this job was writing it: "
                "run this again, with --overwrite if its rows were edited"
            )
        self._write_journal(finished)

    def _write_journal(self, finished: bool) -> None:
        os.fsync(self._file.fileno())
        progress = {
            "rows": self.rows,
            "errors": self.errors,
            "bytes": self._size,
            "sha256": self._digest.hexdigest(),
        }
        journal = journal_of(self._path)
        draft = journal.with_name(f"{journal.name}.tmp")
        with draft.open("w") as file:
            json.dump(
                {"version": VERSION, "job": self._job, **progress, "finished": finished},
                file,
                indent=1,
            )
            file.flush()
            os.fsync(file.fileno())
        draft.replace(journal)
        self._saved = time.monotonic()

    def close(self) -> None:
        self._file.close()

    def _lock(self) -> None:
        from filelock import lock_descriptor

        if not lock_descriptor(self._file.fileno(), blocking=False):
            raise CausewayError(f"another job is writing {self._path}: wait for it to end")

    def _resume(self) -> None:
        try:
            state = json.loads(journal_of(self._path).read_bytes())
            if state["version"] > VERSION:
                raise refusal(self._path, "was written by a newer Causeway")
            job = dict(state["job"])
            if state["version"] == 1:
                job = _from_version_1(job, self._job)
            size = int(state["bytes"])
            digest = state["sha256"]
            self.rows = state["rows"]
            self.errors = state["errors"]
            finished = state["finished"]
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            raise refusal(self._path, NO_JOURNAL) from None
        begun, now = ({**one, **one.get(OPTIONS, {}), OPTIONS: None} for one in (job, self._job))
        if changed := sorted(key for key in {*begun, *now} if begun.get(key) != now.get(key)):
            raise refusal(self._path, f"was begun with another {' and '.join(changed)}")
        self._file.seek(0)
        while block := self._file.read(min(2**20, size - self._size)):
            self._digest.update(block)
            self._size += len(block)
        if self._digest.hexdigest() != digest or (finished and self._file.read(1)):
            raise refusal(self._path, "has been changed since this job wrote it")
