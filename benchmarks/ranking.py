"""`causeway eval` on five checkpoints and 200 rows, beside a loop over transformers and PEFT."""

import argparse
import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import peft
import torch
import transformers

from benchmarks.report import Figure, publish
from benchmarks.shapes import CACHE, SMOLLM2, checkpoint
from causeway.base.machine import usable_cores

RUN = CACHE / "run"
NEW_TOKENS = 16


def read_rows(problems: Path) -> list[dict]:
    found = map(json.loads, problems.read_text().splitlines())
    return [
        {
            "prompt": [{"role": "user", "content": one["input"]}],
            "completion": [{"role": "assistant", "content": f"{float(one['target']):g}"}],
        }
        for one in found
    ]


def batch_of(tokenizer: object, rows: list[dict], whole: bool) -> dict:
    chats = [row["prompt"] + row["completion"] * whole for row in rows]
    settings = {"padding": True, "return_dict": True, "return_tensors": "pt"}
    return tokenizer.apply_chat_template(chats, add_generation_prompt=not whole, **settings)


def losses(model: object, tokenizer: object, rows: list[dict]) -> torch.Tensor:
    """Return the loss of each token of the completions. Only their logits are computed."""
    inputs, prompts = (batch_of(tokenizer, rows, whole) for whole in (True, False))
    lengths = inputs["attention_mask"].sum(1) - prompts["attention_mask"].sum(1)
    most = int(lengths.max())
    positions = (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)
    logits = model(**inputs, position_ids=positions, logits_to_keep=most + 1).logits[:, :-1]
    wanted = torch.arange(most) >= most - lengths[:, None]
    targets = inputs["input_ids"][:, -most:]
    return torch.nn.functional.cross_entropy(logits[wanted], targets[wanted], reduction="none")


def train(base: Path, tokenizer: object, rows: list[dict]) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype="float32")
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, lora_alpha=32))
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3)
    for step in range(1, 11):
        losses(model, tokenizer, rows[4 * step : 4 * step + 4]).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 2 == 0:
            model.save_pretrained(RUN / f"checkpoint-{step}")


@torch.inference_mode()
def measure(model: object, tokenizer: object, rows: list[dict], size: int) -> tuple[float, float]:
    rows, every, right = sorted(rows, key=lambda row: len(row["prompt"][0]["content"])), [], 0
    for batch in (rows[first : first + size] for first in range(0, len(rows), size)):
        every.append(losses(model, tokenizer, batch))
        inputs = batch_of(tokenizer, batch, whole=False)
        made = model.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False)
        texts = tokenizer.batch_decode(made[:, inputs["input_ids"].shape[1] :], True)
        pairs = zip(texts, batch, strict=True)
        right += sum(text.strip() == row["completion"][0]["content"] for text, row in pairs)
    return float(torch.cat(every).mean()), right / len(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", type=Path, help="MAWPS, as JSON Lines of input and target")
    parser.add_argument("--rows", type=int, default=200)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[8, 16, 32, 64])
    args = parser.parse_args()
    torch.set_num_threads(usable_cores())
    base, every = checkpoint(SMOLLM2), read_rows(args.problems)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base, padding_side="left")
    if not RUN.exists():
        train(base, tokenizer, every[::-1])
    rows, test, page = every[: args.rows], CACHE / "test.jsonl", CACHE / "eval.html"
    test.write_text("".join(json.dumps(row) + "\n" for row in rows))

    shutil.rmtree(f"{page}.rows", ignore_errors=True)
    flags = ["--input", test, "--output", page, "--metric", "exact", "--json"]
    command = [
        sys.executable,
        "-m",
        "causeway",
        "eval",
        RUN,
        *flags,
        "--max-new-tokens",
        NEW_TOKENS,
    ]
    began = time.perf_counter()
    ranking = json.loads(subprocess.check_output(list(map(str, command))))["ranking"]
    ours = time.perf_counter() - began

    def seconds(size: int) -> float:
        began = time.perf_counter()
        measure(model, tokenizer, rows[: max(args.batch_sizes)], size)
        return time.perf_counter() - began

    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype="float32")
    size = min(args.batch_sizes, key=seconds)
    began = time.perf_counter()
    for one in ranking:
        tuned = peft.PeftModel.from_pretrained(model, one["path"]) if one["step"] else model
        found = measure(tuned, tokenizer, rows, size)
        print(
            one["name"], "ours:", one["loss"]["value"], one["accuracy"]["value"], "theirs:", *found
        )
        model = tuned.unload() if one["step"] else model
    times = {"Causeway": ours, f"transformers in batches of {size}": time.perf_counter() - began}
    work = f"five checkpoints and their base on {len(rows)} rows"
    publish([Figure(work, "s", k, "", v, [v]) for k, v in times.items()], CACHE / "ranking.json")


if __name__ == "__main__":
    main()
