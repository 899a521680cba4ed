"""What a constraint costs, and what the changed import costs, against our own plain handler."""

import torch

from benchmarks.overheads import STORY, paired, seconds
from benchmarks.shapes import SMOLLM2
from causeway import AutoModelForCausalLM, ChatHandler

TOKENS = 64
ROUNDS = 15
# Long strings force no token, so this is the cost of masks without the gain from skipping ahead.
SCHEMA = {"type": "array", "items": {"type": "string"}, "minItems": 200}


def main() -> None:
    handler = ChatHandler(SMOLLM2, speculate=False)
    model = AutoModelForCausalLM.from_pretrained(SMOLLM2, speculate=False)
    length = {"max_new_tokens": TOKENS, "min_new_tokens": TOKENS}
    ids = torch.tensor([handler.llm.chat(STORY, max_new_tokens=0).prompt_ids])

    def handle(**more: object):
        return lambda seed: seconds(
            lambda: handler({"inputs": STORY, "seed": seed, **length, **more})
        )

    def generate(seed: int) -> float:
        return seconds(
            lambda: model.generate(ids, do_sample=True, temperature=0.7, top_p=0.9, **length)
        )

    constrained = handle(grammar={"type": "json", "value": SCHEMA})
    constrained(0)  # builds the vocabulary's trie
    print(f"under a schema: {paired(handle(), constrained, ROUNDS):.0%} of the speed")
    print(f"through model.generate: {paired(handle(), generate, ROUNDS):.0%} of the speed")


if __name__ == "__main__":
    main()
