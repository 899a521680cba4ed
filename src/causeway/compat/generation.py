"""`generate`: tensors in and out, a column at a time.

The engine runs ahead. Streamers and stopping rules see each column on the caller's thread, and
whatever the engine made past a stop is dropped.
"""

import contextlib
import queue
from collections import deque
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import torch
from transformers.generation.utils import GenerateDecoderOnlyOutput

from causeway.base.errors import RequestError
from causeway.compat import forward, settings
from causeway.compat.backing import Backing
from causeway.compat.fallback import Fallback, NeedsTransformers
from causeway.engine.sequence import Sequence
from causeway.runners.base import TokenOutput
from causeway.runners.torch.noise import draw
from causeway.service.request import Request
from causeway.service.results import Delta
from causeway.service.service import Service

# A pipeline draws its inputs' seeds in order, before their calls run at once.
SEED: ContextVar[int | None] = ContextVar("seed", default=None)


def draw_seed() -> int:
    return int(torch.randint(2**62, ()))


class _Chooser:
    """Draws one row's tokens through transformers' processors, on the engine's thread."""

    def __init__(
        self, sequence: Sequence, prompt: torch.Tensor, chain: Any, keeps: bool, draws: bool
    ) -> None:
        """Unless it `draws`, it only notes the scores, and the engine's own token stands."""
        self._draws = draws
        self._params = sequence.params
        self._prompt = prompt
        self._chain = chain
        self._keeps = keeps
        self.scores: list[torch.Tensor] = []
        self.logits: list[torch.Tensor] = []

    def __call__(self, tokens: list[int], output: TokenOutput) -> TokenOutput:
        params = self._params
        made = tokens[params.prompt_length :]
        logits = torch.from_numpy(output.logits)
        so_far = torch.cat([self._prompt, torch.tensor(made, dtype=torch.long)])
        scores = self._chain(so_far[None], logits[None].clone())[0]
        if self._keeps:
            self.scores.append(scores)
            self.logits.append(logits)
        if not self._draws:
            return output
        if not scores.max().isfinite():
            raise RequestError("a logits processor left no token allowed")
        if params.sampling.temperature == 0:
            return TokenOutput(int(scores.argmax()))
        key = torch.tensor([params.key(len(tokens))])
        return TokenOutput(int(draw(scores.softmax(0)[None], torch.arange(len(scores)), key)))


def generate(
    backing: Backing, fallback: Fallback, ids: Any, given_config: Any, arguments: dict[str, Any]
) -> Any:
    arguments = dict(arguments)
    service, adapter = backing.current()
    streamer = arguments.pop("streamer", None)
    mask = arguments.pop("attention_mask", None)
    criteria, custom = (
        list(arguments.pop(n, None) or ()) for n in ("stopping_criteria", "logits_processor")
    )
    arguments.pop("tokenizer", None)  # for stop strings, which the engine finds with its own
    others = {k: arguments.pop(k) for k, v in [*arguments.items()] if settings.is_input(k, v)}
    chosen = settings.merge(backing.generation_config, given_config, arguments)
    settings.check_engine_can(chosen)
    if others and chosen.get("output_hidden_states"):
        raise NeedsTransformers("output_hidden_states")
    chosen["adapter_id"] = chosen.get("adapter_id") or adapter
    pad = chosen.get("pad_token_id")
    ends = torch.tensor(chosen.get("eos_token_id") or []).flatten().tolist()
    if mask is None and isinstance(ids, torch.Tensor) and pad is not None and pad not in ends:
        mask = ids != pad
    rows, mask = forward.unpadded(backing, ids, mask, others)
    pad = next(token for token in (pad, *ends, 0) if token is not None)
    parameters = settings.to_parameters(chosen, ids.shape[1], SEED.get() or draw_seed())
    request = Request(rows, parameters)
    generation = service.prepare(request)
    prompts = ids.repeat_interleave(request.samples, 0)

    wanted = [
        n
        for n in ("scores", "logits")
        if chosen.get(f"output_{n}") and chosen.get("return_dict_in_generate")
    ]
    chain = settings.processors(parameters, ids.shape[1], custom) if custom or wanted else None
    choosers = []
    for row, sequence in enumerate(generation.sequences):
        sequence.params = replace(sequence.params, sample=row, keep_logits=chain is not None)
        if chain is not None:
            chooser = _Chooser(sequence, prompts[row].cpu(), chain, bool(wanted), bool(custom))
            choosers.append(chooser)
            sequence.choose = chooser

    with contextlib.ExitStack() as stack:
        if streamer:
            stack.callback(streamer.end)  # even on an error, or its reader would wait for ever
            streamer.put(prompts.cpu())
        stack.callback(generation.cancel)
        columns = _Columns(service, generation.sequences, pad)
        generation.start(columns.inbox.put, streaming=bool(streamer or criteria))
        made = prompts
        while (column := columns.next()) is not None:
            made = torch.cat([made, column[:, None].to(made)], 1)
            if streamer:
                streamer.put(column)
            for criterion in criteria:
                columns.stop(torch.as_tensor(criterion(made, None)).cpu().expand(len(made)))
    if not chosen.get("return_dict_in_generate"):
        return made
    blank = torch.zeros(service.capacity.vocabulary)
    steps = range(made.shape[1] - ids.shape[1])
    outputs: dict[str, Any] = {
        name: tuple(
            torch.stack(
                [
                    getattr(c, name)[step] if step < n else blank
                    for c, n in zip(choosers, columns.counts, strict=True)
                ]
            ).to(made.device)
            for step in steps
        )
        for name in wanted
    }
    if chosen.get("output_hidden_states"):
        outputs["hidden_states"] = _states(
            backing, fallback, made, mask.repeat_interleave(request.samples, 0)
        )
    return GenerateDecoderOnlyOutput(sequences=made, **outputs)


def _states(
    backing: Backing, fallback: Fallback, made: torch.Tensor, mask: torch.Tensor
) -> tuple[Any, ...]:
    """For each step, as transformers gives them: the prompt's, and then one token's at a time."""
    width = mask.shape[1]
    read = torch.cat([mask, mask.new_ones(len(mask), made.shape[1] - width - 1)], 1)
    asked = {"output_hidden_states": True}
    states = forward.run(backing, fallback, made[:, :-1], read, None, asked).hidden_states

    def of_step(columns: slice) -> forward.HiddenStates:
        last = states[-1][:, columns]
        return forward.HiddenStates(backing, last, lambda: tuple(x[:, columns] for x in states))

    later = (slice(column, column + 1) for column in range(width, read.shape[1]))
    return tuple(map(of_step, (slice(width), *later)))


class _Columns:
    """The rows' tokens in step with each other, with padding for a row that has ended."""

    def __init__(self, service: Service, sequences: list[Sequence], pad: int) -> None:
        self._engines = service.engines
        self._sequences = sequences
        self._pad = pad
        self.inbox: queue.SimpleQueue[Delta] = queue.SimpleQueue()
        self._tokens = [deque[int]() for _ in sequences]
        self._heard = [0] * len(sequences)
        self._open = set(range(len(sequences)))
        self.counts = [0] * len(sequences)  # of each row's tokens in the columns so far

    def next(self) -> torch.Tensor | None:
        while any(not self._tokens[row] for row in self._open):
            delta = self.inbox.get()
            if (row := delta.index) in self._open:
                ending = delta.completion and delta.completion.raise_error()
                new = ending.tokens[self._heard[row] :] if ending else [delta.token]
                self._tokens[row] += (token.id for token in new if token)
                self._heard[row] += len(new)
                if ending:
                    self._open.remove(row)
        if not any(self._tokens):
            return None
        self.counts = [
            n + bool(tokens) for n, tokens in zip(self.counts, self._tokens, strict=True)
        ]
        return torch.tensor([tokens.popleft() if tokens else self._pad for tokens in self._tokens])

    def stop(self, rows: torch.Tensor) -> None:
        for row in rows.nonzero().flatten().tolist():
            self._open.discard(row)
            self._tokens[row].clear()
            self._engines.cancel([self._sequences[row]])
