"""The most tokens a second that this machine's memory and multipliers would allow."""

import subprocess
from dataclasses import dataclass
from pathlib import Path

from benchmarks.rows import Row
from benchmarks.shapes import CACHE
from causeway.base.options import Options
from causeway.checkpoint.checkpoint import Checkpoint
from causeway.models.families import describe
from causeway.runners.base import BLOCK
from causeway.runners.cpu import plan


@dataclass(frozen=True)
class Roofline:
    bandwidth: float  # bytes a second
    peak: float  # operations a second, in the widest multiply-add that the CPU has

    @classmethod
    def measure(cls, threads: int) -> "Roofline":
        CACHE.mkdir(parents=True, exist_ok=True)
        program = CACHE / "roofline"
        source = Path(__file__).with_suffix(".cpp")
        flags = ["-std=c++20", "-O2", "-march=native", "-pthread"]
        subprocess.run(["c++", *flags, source, "-o", program], check=True)
        return cls(*map(float, subprocess.check_output([program, str(threads)]).split()))

    def limit(self, model: Path, row: Row) -> float | None:
        """None unless each step reads every weight, as stored, and makes one token a sequence."""
        checkpoint = Checkpoint.open(model, Options())
        program = describe(checkpoint.config)
        if row.editing or row.quantize or program.has_experts:
            return None
        needs = plan(checkpoint, Options()).needs
        layers = program.count_weights()
        table = program.vocabulary * program.output.width
        weights = layers + table * (1 if program.tied else 2)
        per_position = 4 * sum(op.heads * op.head_size for op in program.attention)
        if row.new_tokens == 1:
            return self.peak / (2 * layers + per_position * row.prompt / 2)
        context = row.prompt + row.new_tokens / 2
        operations = row.sequences * (2 * (layers + table) + per_position * context)
        read = needs.weight_bytes * (layers + table) / weights
        read += row.sequences * context * needs.block_bytes / BLOCK
        return row.sequences / max(read / self.bandwidth, operations / self.peak)
