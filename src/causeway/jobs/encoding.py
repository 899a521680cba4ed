"""Finding out how a text file is encoded."""

import codecs
import json
import logging
import re
from pathlib import Path

from causeway.jobs.rows import InputError

logger = logging.getLogger("causeway")

_NOT_TEXT = {
    b"PK\x03\x04": "a spreadsheet or a zip archive",
    b"\xd0\xcf\x11\xe0": "a spreadsheet",
    b"PAR1": "Parquet",
    b"\x1f\x8b": "gzipped",
}
_UTF8_CHARACTER = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xf4][\x80-\xbf]{2}")


def _first_fault(path: Path, encoding: str) -> int | None:
    """The first line that is not in an encoding."""
    with path.open(
        encoding=encoding, errors="replace" if "16" in encoding else "surrogateescape"
    ) as file:
        faulty = (n for n, line in enumerate(file, 1) if re.search("[\udc80-\udcff\0]", line))
        return next(faulty, None)


def detect_encoding(path: Path) -> str:
    with path.open("rb") as file:
        head = file.read(4096)
    for signature, kind in _NOT_TEXT.items():
        if head.startswith(signature):
            raise InputError(f"{path} is {kind}: save it as CSV or JSONL")
    encoding = json.detect_encoding(head)  # by its byte-order mark, or by where its zeros lie
    line = _first_fault(path, encoding)
    if line is None:
        return encoding
    with path.open("rb") as file:
        partly_utf8 = head.startswith(codecs.BOM_UTF8) or any(map(_UTF8_CHARACTER.search, file))
    if encoding == "utf-8" and not partly_utf8 and _first_fault(path, "cp1252") is None:
        logger.warning("%s is not UTF-8 (see line %d): reading it as Windows-1252", path, line)
        return "cp1252"
    raise InputError(
        f"line {line} of {path} is not {encoding}, or holds a NUL: save the file as UTF-8 text"
    )
