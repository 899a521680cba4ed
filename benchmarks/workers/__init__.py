"""Each engine runs in a process of its own, which reads a job a line and answers a line."""

import json
import sys
from collections.abc import Callable


def serve(generate: Callable[..., int]) -> None:
    """`generate(prompts, new_tokens, sampled, seed)` returns the number of tokens that it made."""
    print("ready", flush=True)
    for line in sys.stdin:
        print(generate(**json.loads(line)), flush=True)
