"""The kinds of work that are timed. Each figure is wall-clock time, seen from outside."""

import random
import time
from dataclasses import dataclass

from benchmarks.engines import Prompts, Running, Setting
from benchmarks.shapes import SMOLLM2
from causeway.checkpoint.folder import Folder
from causeway.checkpoint.tokenizer import read_tokenizer
from causeway.text.template import ChatTemplate


def random_prompts(count: int, length: int, seed: int) -> Prompts:
    """New for each round, so that no engine's cache knows them, and the same for every engine."""
    generator = random.Random(seed)
    return [[generator.randrange(1000, 30_000) for _ in range(length)] for _ in range(count)]


def timed(engine: Running, prompts: Prompts, new_tokens: int, sampled: bool = True) -> float:
    began = time.perf_counter()
    made = engine.generate(prompts, new_tokens, sampled)
    seconds = time.perf_counter() - began
    if made != len(prompts) * new_tokens:
        raise RuntimeError(f"asked for {len(prompts) * new_tokens} tokens, but got {made}")
    return seconds


PASSAGE = (
    "The harbour at {} was rebuilt after the storm, when the old wooden pier was swept away in a "
    "single night. The new wall is made of granite blocks that were cut on the mainland and "
    "floated across on barges. Fishermen keep their boats on the north side, where the water "
    "stays calm even in winter, and the ferry ties up twice a day at the southern steps. "
    "Visitors who climb "
    "the light at the end of the wall can see four islands on a clear morning, and sometimes the "
    "smoke of the quarry. A small museum beside the customs house tells the story of the families "
    "who have worked there for two hundred years."
)
PLACES = ("Marwick", "Elsby", "Torran", "Kelda", "Brenish", "Saltcote", "Aldern")


def chat_prompt(text: str) -> list[int]:
    """As SmolLM2 takes a user's turn, at every size."""
    files = read_tokenizer(Folder.find(SMOLLM2), "llama")
    return files.codec.encode(
        ChatTemplate(files, None).render([{"role": "user", "content": text}], {})
    )


def editing_prompt(seed: int) -> list[int]:
    """A request to copy a passage with a correction. Only a real model's reply is meaningful."""
    passage = PASSAGE.format(PLACES[seed % len(PLACES)])
    task = "Repeat the text above word for word, changing 'granite' to 'basalt'."
    return chat_prompt(f"Text {seed}:\n{passage}\n\n{task}")


@dataclass(frozen=True)
class Row:
    title: str
    sequences: int
    prompt: int
    new_tokens: int
    warm: bool = False  # the prompt is in the engine's cache already
    editing: bool = False  # a real prompt, answered greedily, with lookup switched on
    quantize: str | None = None

    @property
    def context(self) -> int:
        return -(-(self.prompt + self.new_tokens + 32) // 256) * 256

    @property
    def is_long(self) -> bool:
        return self.prompt > 1000

    def measure(self, engine: Running, seed: int) -> float:
        # A warm prompt is the same in every round, so that it is read only once.
        prompts = random_prompts(self.sequences, self.prompt, 0 if self.warm else seed)
        if self.editing:
            prompts = [editing_prompt(seed)]
        if self.warm:
            timed(engine, prompts, 1)
        counted = self.prompt if self.new_tokens == 1 else self.sequences * self.new_tokens
        return counted / timed(engine, prompts, self.new_tokens, sampled=not self.editing)


ROWS = {
    "decode": Row("one sequence's decode", 1, 8, 128),
    "long-decode": Row("decode at 4,000 tokens of context", 1, 4001, 128, warm=True),
    "prompt": Row("a 512-token prompt", 1, 512, 1),
    "long-prompt": Row("a 4,000-token prompt", 1, 4000, 1),
    "eight": Row("8 requests at once", 8, 8, 128),
    "batch": Row("16 requests at once", 16, 8, 128),
    "editing": Row("a reply that repeats its prompt", 1, 200, 120, editing=True),
    "int8": Row("decode, int8 against Q8_0", 1, 8, 128, quantize="int8"),
    "int4": Row("decode, int4 against Q4_0 and IQ4_NL", 1, 8, 128, quantize="int4"),
    "int8-prompt": Row("a 512-token prompt, int8", 1, 512, 1, quantize="int8"),
    "int4-prompt": Row("a 512-token prompt, int4", 1, 512, 1, quantize="int4"),
}


def cold_start(setting: Setting) -> float:
    """Seconds from a new process to a reply of 16 tokens."""
    began = time.perf_counter()
    with setting.start(1, 2048) as engine:
        timed(engine, random_prompts(1, 32, seed=0), 16)
        return time.perf_counter() - began


def sustained_memory(setting: Setting) -> float:
    """The peak in MiB over 20 unlike requests, alone and four at once, with a pause among them."""
    with setting.start(4, 2048) as engine:
        for seed, (count, length) in enumerate([(1, 32), (4, 64), (1, 512), (4, 16)] * 2):
            timed(engine, random_prompts(count, length, seed), 16)
            if seed == 0:
                engine.wait_until_idle()
        return engine.peak_memory() / 2**20
