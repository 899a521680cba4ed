"""The marks that a reasoning model puts around its thinking."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Thinking:
    start: str
    end: str

    def is_open(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.start)

    def is_closed(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.end)


USUAL = Thinking("<think>", "</think>")
# gpt-oss. Its replies are read by `tools/channels.py`; a grammar needs only these marks.
CHANNELS = Thinking(
    "<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"
)
_FAMILIES = (
    USUAL,
    Thinking("[THINK]", "[/THINK]"),  # Mistral
    Thinking("<seed:think>", "</seed:think>"),
    Thinking("<mm:think>", "</mm:think>"),  # MiniMax
    Thinking("<|START_THINKING|>", "<|END_THINKING|>"),  # Cohere
    Thinking("<|inner_prefix|>", "<|inner_suffix|>"),  # Apertus
    Thinking("<|channel>thought", "<channel|>"),  # Gemma
    Thinking("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]"),  # Apriel
    Thinking("<thought>", "</thought>"),  # EXAONE
    Thinking("Here is my thought process:", "Here is my response:"),  # Granite 3.2
)


def thinking_of(template: str) -> Thinking | None:
    """Find the reasoning marks in a template's source. Most templates never render them."""
    if "<|channel|>" in template and "<|message|>" in template:
        return CHANNELS
    return next((marks for marks in _FAMILIES if marks.end in template), None)
