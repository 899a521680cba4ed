"""Images as a runner sees them: runs of a prompt's tokens whose embeddings are given."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# The columns of `ImageRows.table`.
EMBEDDING = 0  # the row's index in `embeddings`, or -1 for text
POSITION = slice(1, 4)  # the three parts of its RoPE position: time, height and width
AHEAD = 4  # how many later tokens it sees in a full layer; the next column is for a sliding one


@dataclass(frozen=True, eq=False)
class Span:
    start: int
    # [tokens, width]. It is wider if the model also adds the image to its first layers' outputs.
    embeddings: NDArray[np.float32]
    digest: bytes  # of all that it holds
    positions: NDArray[np.int32]  # [tokens, 3], counted from where a text token would stand
    shift: int  # what it adds to the RoPE position of all that follows, beside its length
    sees_ahead: tuple[bool, bool]  # whether a token attends to all of it: in full, sliding layers
    # The text model's arguments for those additions: the mask of image rows, and the list.
    additions: tuple[str, ...] = ()

    @property
    def end(self) -> int:
        return self.start + len(self.embeddings)


class ImageRows(NamedTuple):
    table: NDArray[np.int32]  # a row for each token of a step
    embeddings: NDArray[np.float32]
    additions: tuple[str, ...]


def image_rows(pieces: Sequence[tuple[Sequence[Span], int, int]]) -> ImageRows | None:
    """Describe a step, from each chunk's spans, start and length.

    Return None if every chunk lies after its images, where `rope_shift` says all there is to say.
    """
    if not any(spans and start < spans[-1].end for spans, start, _ in pieces):
        return None
    tables, embeddings, used = [], [], 0
    additions: tuple[str, ...] = ()
    for spans, start, length in pieces:
        table = np.zeros((length, AHEAD + 2), np.int32)
        table[:, EMBEDDING] = -1
        table[:, POSITION] = np.arange(start, start + length)[:, None]
        for span in spans:
            inside = np.arange(max(start, span.start), min(start + length, span.end))
            rows, own = inside - start, inside - span.start
            table[rows, EMBEDDING] = used + np.arange(len(rows))
            table[rows, POSITION] += span.positions[own] - own[:, None]
            table[rows, AHEAD:] = np.outer(span.end - 1 - inside, span.sees_ahead)
            table[max(0, span.end - start) :, POSITION] += span.shift
            embeddings.append(span.embeddings[own])
            used += len(rows)
            additions = span.additions
        tables.append(table)
    return ImageRows(np.concatenate(tables), np.concatenate(embeddings), additions)


def chunk_end(spans: Iterable[Span], start: int, end: int) -> int:
    """Move a chunk's end out of any span whose tokens must be computed together."""
    for span in spans:
        if span.start < end < span.end and any(span.sees_ahead):
            return span.start if span.start > start else span.end
    return end
