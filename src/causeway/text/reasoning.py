"""The tags that a reasoning model puts around its thinking."""

THINK_START = "<think>"
THINK_END = "</think>"


def opens_thinking(prompt: str) -> bool:
    return prompt.rstrip().endswith(THINK_START)
