"""Memory that must not grow: with the length of a scored text, and with the rows of a job."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from benchmarks.engines import peak_memory
from benchmarks.rows import random_prompts
from benchmarks.shapes import write_shape
from causeway import LLM
from testbed import tiny

# Qwen2.5-0.5B's width and vocabulary. One layer needs as much working memory as all of them.
WIDE = {
    "hidden_size": 896,
    "intermediate_size": 4864,
    "vocab_size": 151_936,
    "num_hidden_layers": 1,
}
WIDE |= {"num_attention_heads": 14, "num_key_value_heads": 2, "max_position_embeddings": 32_768}
MIB = 2**20


def scoring(folder: Path) -> float:
    write_shape(folder, WIDE)
    llm = LLM(folder)
    before = psutil.Process().memory_info().rss
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    llm.score(random_prompts(1, 8000, seed=0)[0])
    return (peak_memory(os.getpid()) - before) / MIB


def job(model: Path, rows: int) -> float:
    source = model / f"{rows}.txt"
    source.write_text("".join(f"This is row {n}.\n" for n in range(rows)))
    files = ["--input", source, "--output", source.with_suffix(".jsonl")]
    process = subprocess.Popen(
        [sys.executable, "-m", "causeway", "batch", model, *files, "--max-new-tokens", "1"]
    )
    return os.wait4(process.pid, 0)[2].ru_maxrss / 1024


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        model = tiny.random_model(Path(scratch, "tiny"))
        for count in (10_000, 100_000):  # first, as a child's peak starts from its parent's size
            print(f"a job of {count} rows peaks at {job(model, count):.0f} MiB")
        print(
            f"scoring 8,000 tokens adds {scoring(Path(scratch, 'wide')):.0f} MiB, with the KV cache"
        )
