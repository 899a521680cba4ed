"""CUDA graphs of decode and verify steps: one for each bucket of rows, over the same buffers."""

import bisect
import functools
from collections.abc import Callable

import torch
from torch import Tensor

from causeway.runners.torch.layout import Layout, Segment

BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 224, 256)

Replay = Callable[[], None]


class Recorder:
    """Captures graphs that share their working memory, as only one runs at a time."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()  # torch's default one belongs to the first GPU

    def capture(self, work: Callable[[], None]) -> Replay:
        work()  # kernels compile at their first launch, which a capture forbids
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            work()
        return graph.replay


class Graphs:
    def __init__(
        self, forward: Callable[[Layout], Tensor], block_table: Tensor, most_rows: int
    ) -> None:
        """The table's last slot is for rows that pad a bucket. Its blocks are nobody else's."""
        self._buckets = [rows for rows in BUCKETS if rows <= most_rows]
        # [token, slot, position] of each row
        self._padding = block_table.new_tensor([[0], [len(block_table) - 1], [0]], dtype=torch.long)
        self._inputs = self._padding.repeat(1, self._buckets[-1])

        # For recurrent layers, each row is a segment. One that pads keeps no state.
        idle = [Segment(row, 1, 0, -1, 0) for row in range(self._buckets[-1])]
        self._idle_segments = self._inputs.new_tensor(idle)
        self._segments = self._idle_segments.clone()

        def layout(rows: int) -> Layout:
            tokens, slots, positions = self._inputs[:, :rows]
            return Layout(tokens, slots, positions, block_table, segments=self._segments[:rows])

        self._hidden = forward(layout(self._buckets[-1]))

        def work(rows: int) -> None:
            self._hidden[:rows] = forward(layout(rows))

        recorder = Recorder()
        self._replays = {  # largest first, so that the others fit in the memory that it took
            rows: recorder.capture(functools.partial(work, rows)) for rows in self._buckets[::-1]
        }

    def hold(self, layout: Layout) -> bool:
        rows = len(layout.tokens)
        is_by_row = layout.segments is None or len(layout.segments) == rows
        is_plain = layout.outputs is None and layout.images is None
        return is_plain and is_by_row and rows <= self._buckets[-1]

    def replay(self, layout: Layout) -> Tensor:
        """The hidden states, which are valid until the next replay."""
        rows = len(layout.tokens)
        bucket = self._buckets[bisect.bisect_left(self._buckets, rows)]
        self._inputs[:, :rows] = torch.stack([layout.tokens, layout.slots, layout.positions])
        self._inputs[:, rows:bucket] = self._padding
        if layout.segments is not None:
            self._segments[:rows] = layout.segments
            self._segments[rows:bucket] = self._idle_segments[rows:bucket]
        self._replays[bucket]()
        return self._hidden[:rows]
