"""One forward step over a ragged batch."""
