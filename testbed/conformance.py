"""Every causal architecture that transformers lists, shrunk, and run against transformers itself.

As a script it prints the table of docs/models.md, and fails if any result is wrong.
"""

import argparse
import logging
import re
import sys
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers

from causeway import LLM, LoadError
from causeway.base.errors import first_line
from causeway.engine.loop import Loop
from testbed import architectures

TOLERANCE = 1e-3
_NEW_TOKENS = 4


class Result(NamedTuple):
    name: str
    way: str  # how it runs, or why it was not tried
    error: float | None = None  # the largest in any log-probability
    is_native: bool = False


def _tokens(count: int, seed: int) -> list[int]:
    return (4 + np.random.default_rng(seed).permutation(280)[:count]).tolist()


def _reference(folder: Path) -> Any:
    config = transformers.AutoConfig.from_pretrained(folder)
    kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    assert isinstance(model, kind)

    @torch.no_grad()
    def logprobs(tokens: list[int]) -> np.ndarray:
        logits = model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0]
        return logits.log_softmax(-1)[range(len(tokens) - 1), tokens[1:]].numpy()

    text = _tokens(60, 0)
    if not np.allclose(logprobs(text)[:29], logprobs(text[:30]), atol=TOLERANCE / 2):
        raise ValueError("its own results depend on later tokens")
    return logprobs


def _largest_error(llm: LLM, logprobs: Any) -> tuple[float, bool]:
    """Run a ragged batch in small chunks, and a longer text. Also say if that reused a prefix."""
    service = llm._service
    service.runner.capacity = replace(service.capacity, step_tokens=41)
    service.engines.loops[0] = Loop(service.runner)
    asked = {"max_new_tokens": _NEW_TOKENS, "eos_token_id": [], "temperature": 0, "details": True}
    # Equal tokens tie in sparse attention, and some models give padding no position.
    asked |= {"no_repeat_ngram_size": 1, "suppress_tokens": [0, 1, 2, 3]}
    prompts = [_tokens(count, count) for count in (3, 90, 1, 33)]
    replies = llm.generate(prompts, decoder_input_details=True, **asked)
    for prompt in (_tokens(90, 0), _tokens(99, 0)):  # one begins with the other
        prompts.append(prompt)
        replies.append(llm.generate(prompt, **asked))
    errors = []
    for prompt, reply in zip(prompts, replies, strict=True):
        found = [token.logprob for token in (*reply.raise_error().prompt_tokens[1:], *reply.tokens)]
        expected = logprobs(prompt + [token.id for token in reply.tokens])
        errors.append(np.abs(expected[-len(found) :] - found).max())
    return float(np.max(errors)), replies[-1].cached_length > 0


def check(name: str, kept: Path | None = None) -> Result:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (kept or Path(scratch)) / name
        try:
            if not (folder / "tokenizer.json").exists():
                architectures.build(folder, name)
            logprobs = _reference(folder)
        except Exception as error:
            return Result(name, first_line(error))
        options = {"device": "cpu", "dtype": "float32", "threads": 1}
        try:
            llm = LLM(folder, runner="torch", **options)
            error, reused = _largest_error(llm, logprobs)
        except Exception as failure:
            return Result(name, f"fails: {first_line(failure)}", np.inf)
        way = re.search("float32, (.*)", llm._service.runner.description)[1]
        if way.startswith("paged") and not reused:
            return Result(name, "reuses no prefix", np.inf)
        try:
            native = LLM(folder, runner="native", **options)
        except LoadError:
            return Result(name, way, error)
        return Result(name, way, max(error, _largest_error(native, logprobs)[0]), True)


def table(results: list[Result]) -> str:
    ways: dict[str, list[str]] = {}
    for name, way, error, is_native in sorted(results):
        if error is not None:
            ways.setdefault(way, []).append(f"**{name}**" if is_native else name)
    ordered = sorted(ways.items(), key=lambda pair: (not pair[0].startswith("paged"), pair[0]))
    rows = [f"| {way} | {len(names)} | {', '.join(names)} |" for way, names in ordered]
    return "\n".join(["| on the torch runner | count | `model_type` |", "|---|--:|---|", *rows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=architectures.CAUSAL)
    parser.add_argument("--keep", type=Path, help="a folder that keeps the tiny checkpoints")
    parser.add_argument("--write", type=Path, help="a page whose table is replaced")
    args = parser.parse_args()
    results = []
    with ProcessPoolExecutor(2) as pool:
        for result in pool.map(check, args.names, [args.keep] * len(args.names)):
            print(*result, sep="\t", file=sys.stderr)
            results.append(result)
    print(found := table(results))
    if args.write:
        page = args.write.read_text()
        args.write.write_text(re.sub(r"\| on the torch runner.*(\n\|.*)*", lambda _: found, page))
    wrong = [one.name for one in results if one.error is not None and not one.error <= TOLERANCE]
    if wrong:
        sys.exit(f"wrong: {', '.join(wrong)}")


if __name__ == "__main__":
    main()
