"""Noticing that a file has changed while it is being read."""

import os
from pathlib import Path

Version = tuple[int, int, int] | None


def version_of(file: Path | int) -> Version:
    """Differs once a file, or an open descriptor's file, is written, replaced or removed."""
    try:
        status = os.stat(file)
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns
