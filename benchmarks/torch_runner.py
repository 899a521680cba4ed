"""The torch runner beside `generate`, on a GPU if there is one. A shape needs no download."""

import argparse
import gc
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from benchmarks.report import Figure, publish
from benchmarks.rows import random_prompts
from benchmarks.shapes import CACHE, SHAPES, SMOLLM2, checkpoint
from causeway import LLM
from causeway.runners.discovery import find_gpu

NEW_TOKENS = 64
SAMPLING = {"do_sample": True, "temperature": 0.7, "top_p": 0.9, "top_k": 50}
SAMPLING |= {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS}


def measure(engine: str, generate: Callable, count: int, rounds: int) -> list[float]:
    speeds = []
    for seed in range(rounds + 1):
        began = time.perf_counter()
        made = generate(random_prompts(count, 32, seed))
        speeds.append(made / (time.perf_counter() - began))
    print(engine, count, speeds[1:])
    return speeds[1:]  # the first warms it up


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM2, help=f"a model, or one of {', '.join(SHAPES)}")
    parser.add_argument("--gpu", action="store_true", help="skip the run if there is no GPU")
    parser.add_argument("--at-once", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", type=Path, default=CACHE / "torch_runner.json")
    args = parser.parse_args()
    device = find_gpu() or "cpu"
    if args.gpu and device == "cpu":
        print("skipped: this machine has no GPU")
        return

    folder = checkpoint(args.model)
    llm = LLM(folder, runner="torch")
    dtype = llm._service.runner.dtype

    def ours(prompts: list) -> int:
        return sum(len(reply.tokens) for reply in llm.generate(prompts, **SAMPLING))

    speeds = {("Causeway", n): measure("Causeway", ours, n, args.rounds) for n in (1, args.at_once)}
    llm.close()
    llm = None  # its cache has taken most of the device's memory
    gc.collect()

    placement = "auto" if device == "cuda" else device
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, device_map=placement)

    def theirs(prompts: list) -> int:
        ids = torch.tensor(prompts, device=model.device)
        made = model.generate(ids, attention_mask=torch.ones_like(ids), pad_token_id=0, **SAMPLING)
        return made[:, ids.shape[1] :].cpu().numel()

    # A handler calls `generate` for one request after another, so it has one speed at any load.
    one_by_one = measure("generate", theirs, 1, args.rounds)
    speeds |= {("generate", n): one_by_one for n in (1, args.at_once)}
    figures = [
        Figure(f"{n} at once", "tokens/s", engine, str(dtype), statistics.median(values), values)
        for (engine, n), values in speeds.items()
    ]
    name = torch.cuda.get_device_name() if device == "cuda" else device
    publish(figures, args.json, model=args.model, device=name)


if __name__ == "__main__":
    main()
