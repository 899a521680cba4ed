"""Causeway, through the one-line handler."""

import json
import sys

from benchmarks.workers import serve
from causeway import ChatHandler

handler = ChatHandler(sys.argv[1], threads=int(sys.argv[2]), **json.loads(sys.argv[3]))


def generate(prompts: list[list[int]], new_tokens: int, sampled: bool, seed: int | None) -> int:
    if seed is not None:
        parameters = {"max_new_tokens": new_tokens, "seed": seed, "details": True}
        replies = handler({"inputs": prompts, "parameters": parameters})
        return sum(reply["details"]["generated_tokens"] for reply in replies)
    # Replies do not count their tokens, but with end tokens forbidden only an error cuts one short.
    parameters = {"max_new_tokens": new_tokens, "min_new_tokens": new_tokens, "do_sample": sampled}
    replies = handler({"inputs": prompts, "parameters": parameters})
    return sum(new_tokens for reply in replies if "error" not in reply)


serve(generate)
