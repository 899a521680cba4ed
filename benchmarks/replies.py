"""Replies to real questions, where drafts count: Causeway's beside the peers', with and without."""

import argparse
import json
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from benchmarks.compare import add_common_flags, best, chosen, llama_peers, start
from benchmarks.engines import Running, Setting, causeway
from benchmarks.report import Figure, publish
from benchmarks.rows import Row, chat_prompt
from benchmarks.shapes import CACHE, HEADLINE, SMOLLM2, checkpoint

_DRAFTINGS = ((2, 0.0), (3, 0.0), (6, 0.5))  # most tokens, and the least chance of each


@dataclass(frozen=True)
class Replies(Row):
    prompts: tuple[list[int], ...] = ()

    def decode(self, engine: Running, seed: int) -> tuple[int, float]:
        """A reply's tokens after its first, and their seconds. Its prompt is cached beforehand."""
        prompt = self.prompts[seed % len(self.prompts)]
        seconds = []
        for most in (1, 1, self.new_tokens):
            began = time.perf_counter()
            made = engine.generate([prompt], most, True, seed + 1)
            seconds.append(time.perf_counter() - began)
        return made - 1, seconds[2] - seconds[1]

    def measure(self, engine: Running, seed: int) -> float:
        tokens, seconds = self.decode(engine, seed)
        return tokens / seconds


def race(row: Replies, settings: list[Setting]) -> list[tuple[float, list[float]]]:
    """Each one's tokens a second over all the questions, and for each. They take turns."""
    with ExitStack() as stack:
        engines = [start(stack, setting, row) for setting in settings]
        rounds = [[row.decode(e, seed) for e in engines] for seed in range(len(row.prompts))]
    return list(map(_speeds, zip(*rounds, strict=True)))


def from_the_start(row: Replies, setting: Setting) -> tuple[float, list[float]]:
    """The same for one new process, which is never idle. So its draft is built under load."""
    with setting.start(row.sequences, row.context) as engine:
        replies = [row.decode(engine, seed) for seed in range(len(row.prompts))]
    return _speeds(replies)


def _speeds(replies: Sequence[tuple[int, float]]) -> tuple[float, list[float]]:
    return sum(n for n, _ in replies) / sum(s for _, s in replies), [n / s for n, s in replies]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=Path, help="MT-Bench's question.jsonl")
    add_common_flags(parser, HEADLINE)
    parser.add_argument("--draft-model", default=SMOLLM2)
    parser.add_argument("--count", type=int, default=8, help="questions, across all the topics")
    parser.add_argument("--new-tokens", type=int, default=128)
    contests = ["none", "self", "draft"]
    parser.add_argument("--peer-drafts", nargs="+", choices=contests, default=contests)
    parser.add_argument("--json", type=Path, default=CACHE / "replies.json")
    args = parser.parse_args()

    every = [json.loads(line)["turns"][0] for line in args.questions.read_text().splitlines()]
    prompts = tuple(chat_prompt(every[n * len(every) // args.count]) for n in range(args.count))
    row = Replies("", 1, max(map(len, prompts)), args.new_tokens, prompts=prompts)
    model = checkpoint(args.model)
    small = checkpoint(args.draft_model)
    (plain,) = causeway(model, args.threads, speculate=False)
    (default,) = causeway(model, args.threads)
    (drafted,) = causeway(model, args.threads, draft_model=str(small))
    works = {
        "none": {
            "speculation off": plain,
            "default settings": default,
            "with draft_model": drafted,
        },
        "self": {"default settings, and the peer with a 4-bit draft of itself": default},
        "draft": {"with draft_model, and the peer with the same draft": drafted},
    }
    drafts = {"self": (model, args.model, "Q4_0"), "draft": (small, args.draft_model, "Q8_0")}

    figures = []
    for contest in args.peer_drafts:
        peers = []
        for peer in llama_peers(args):
            ggufs = [peer.gguf(model, args.model, kind) for kind in args.gguf]
            draft = contest in drafts and peer.gguf(*drafts[contest])
            flags = [peer.draft(draft, *limits) for limits in _DRAFTINGS] if draft else [()]
            peers.append(peer.settings(ggufs, args.threads, flags))
        print(f"the peers' draft: {contest}", file=sys.stderr)
        theirs = [best(settings, row) for settings in chosen(args, peers)]
        ours = works[contest]
        results = dict(zip(both := [*ours.values(), *theirs], race(row, both), strict=True))
        figures += [
            Figure(work, "tokens/s", one.engine, one.name, *results[one])
            for work, setting in ours.items()
            for one in (setting, *theirs)
        ]
        if contest == "none":
            work = "default settings, back to back from the start"
            results[default] = from_the_start(row, default)
            figures += [
                Figure(work, "tokens/s", one.engine, one.name, *results[one])
                for one in (default, *theirs)
            ]
    publish(figures, args.json, model=args.model, threads=args.threads, questions=args.count)


if __name__ == "__main__":
    main()
