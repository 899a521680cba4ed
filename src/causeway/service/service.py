"""A loaded model, which takes requests. The Python API and every dialect are thin layers on it."""

import functools
import hashlib
import itertools
import json
import logging
import os
from collections.abc import Collection, Mapping, Sized
from dataclasses import replace
from typing import Any, cast

from causeway.base.errors import LoadError, must_be
from causeway.base.machine import free_memory
from causeway.base.options import Options, read_options
from causeway.checkpoint.checkpoint import Checkpoint
from causeway.checkpoint.pooling import MODULES, Pooling
from causeway.checkpoint.tokenizer import Codec, read_tokenizer
from causeway.engine.bans import BadWords
from causeway.engine.replicas import Replicas
from causeway.engine.sequence import Sequence
from causeway.runners.base import Resident
from causeway.runners.choice import load_replicas
from causeway.service.admission import Admission
from causeway.service.cost import BYTES_PER_CHARACTER, Budget, Cost, Prices
from causeway.service.defaults import ModelDefaults, Resolved
from causeway.service.exchange import Exchange, Finished, T, advance
from causeway.service.generation import Generation
from causeway.service.reply import Reply, TokenTable
from causeway.service.request import Request
from causeway.text.detokenizer import Detokenizer
from causeway.text.grammars import Grammar
from causeway.text.guides import Compiler, Guide
from causeway.text.prompts import Chat, Encoded, Prompter
from causeway.text.stops import Cutter
from causeway.text.template import ChatTemplate
from causeway.text.vocabulary import Vocabulary

logger = logging.getLogger("causeway")

_LEAST_REQUEST_MEMORY = 64 * 2**20
_PREDICTED_CHARACTERS = 2**17  # that guesses are taken from


class Service:
    def __init__(
        self, checkpoint: Checkpoint, options: Options, residents: list[Resident] | None = None
    ) -> None:
        """`residents` are weights that an earlier service of the same base has left."""
        self.options = options
        self.checkpoint = checkpoint
        folder = checkpoint.folder
        self.name = folder.name
        self.public_name = folder.name if folder.on_hub else folder.path.resolve().name
        self.commit = folder.commit
        self.path = folder.path
        self.adapters = list(checkpoint.adapter_numbers)
        family = str(checkpoint.config.get("model_type"))
        files = read_tokenizer(checkpoint.tokenizer_folder, family, options.trust_remote_code)
        template = ChatTemplate(files, options.chat_template)
        self.vocabulary = Vocabulary(files)
        if checkpoint.draft:
            _check_same_tokenizer(checkpoint.draft, files.codec)
        self._tokens = TokenTable(self.vocabulary)
        generation = checkpoint.generation_config()
        self.defaults = ModelDefaults(checkpoint.config, generation, self.vocabulary.eos)

        runners = load_replicas(checkpoint, options, [] if residents is None else residents)
        self.residents = [runner.resident for runner in runners if runner.resident]
        self.runner = runners[0]
        self.capacity = replace(
            self.runner.capacity,
            context=min(runner.capacity.context for runner in runners),
            sequences=sum(runner.capacity.sequences for runner in runners),
        )
        self.prompter = Prompter(
            self.vocabulary, template, self.capacity.vocabulary, self.capacity.context
        )
        self.engines = Replicas(runners)
        memory = options.max_request_memory or max(free_memory() // 4, _LEAST_REQUEST_MEMORY)
        self._budget = Budget(memory, options.max_request_tokens)
        self._admission = Admission(memory)
        self.vocabulary.longest_text = memory // BYTES_PER_CHARACTER
        for runner in runners:
            logger.info("%s: %s, context %d", self.name, runner.description, self.capacity.context)

    @classmethod
    def load(cls, model: str | os.PathLike[str], options: Mapping[str, Any]) -> "Service":
        """From options that have not been checked yet."""
        checked = read_options(options)
        return cls(Checkpoint.open(model, checked), checked)

    def prepare(self, request: Request, prices: Prices | None = None) -> Generation:
        """Check and tokenise a request. Any fault in it is raised here, not in a batch.

        With `prices`, it is held to the budget. A program's own calls of `LLM` are not.
        """
        resolved = Resolved(request, self.defaults, self.prompter)
        parameters = resolved.parameters
        adapter = self._adapter_number(request.parameters.adapter_id)
        bad_words = BadWords(resolved.sampling)
        grammar = request.grammar or request.parameters.constraint()
        markers: Collection[str] = request.markers or (self._thought_marks if grammar else ())
        if parameters.skip_special_tokens is False:
            markers = self.vocabulary.special_texts
        keeps_stop = parameters.include_stop_str_in_output
        keeps_stop = request.keep_stop if keeps_stop is None else keeps_stop
        predicted = parameters.predicted_text()[:_PREDICTED_CHARACTERS]
        prediction = self.vocabulary.encode(predicted, framed=False) if predicted else []
        generation = Generation(self.engines, self._admission)
        cost = resolved.cost(self._budget, prices, bool(grammar)) if prices else None
        prompts = self._encode(request, resolved, cost)
        generation.memory = cost.memory if cost else 0
        group = object()
        for index, encoded in enumerate(prompts):
            is_chat = isinstance(request.prompts[index], Chat)
            for sample in range(request.samples):
                rules = resolved.rules(encoded, index, sample, adapter)
                reply = Reply(
                    len(generation.sequences),
                    encoded,
                    rules,
                    bool(parameters.return_full_text),
                    Cutter(parameters.stop_sequences or (), request.strip, keeps_stop),
                    self._tokens,
                    Detokenizer(self.vocabulary, encoded.continues or bool(grammar), markers),
                )
                guide = self._guide(grammar, is_chat, encoded.text) if grammar else None
                sequence = Sequence(encoded.tokens, rules, reply, guide, bad_words, group)
                sequence.prediction = prediction[: rules.max_new_tokens]
                generation.replies.append(reply)
                generation.sequences.append(sequence)
        return generation

    def _encode(self, request: Request, resolved: Resolved, cost: Cost | None) -> list[Encoded]:
        """It stops at the first prompt that takes the request over its budget."""
        if cost and request.score_from:  # windows, whose lengths are known without decoding them
            for index, window in enumerate(request.prompts):
                resolved.charge(cost, index, len(cast(Sized, window)))
            cost = None
        prompts = []
        for index, prompt in enumerate(request.prompts):
            prompts.append(self.prompter.encode(prompt, resolved.fit()))
            if cost:
                resolved.charge(cost, index, len(prompts[-1].tokens))
        return prompts

    def complete(self, exchange: Exchange[T], prices: Prices | None = None) -> T:
        """Serve an exchange's requests one after another, and wait for its reply."""
        step = advance(exchange, None)
        while not isinstance(step, Finished):
            step = advance(exchange, self.prepare(step, prices).completions())
        return step.reply

    @functools.cached_property
    def fingerprint(self) -> str:
        """The same for the same weights, tokenizer and precision, wherever their files lie."""
        options = self.options
        checkpoint = self.checkpoint
        shaping = [
            options.dtype,
            options.quantize,
            self.prompter.template.source,
            list(options.adapters),
        ]
        folders = [checkpoint.base, *(adapter.folder for adapter in checkpoint.adapters.values())]
        folders += filter(None, [checkpoint.tokenizer])
        described = json.dumps([shaping, [folder.fingerprint() for folder in folders]])
        return hashlib.sha256(described.encode()).hexdigest()

    @functools.cached_property
    def pooling(self) -> Pooling:
        folder = self.checkpoint.folder
        return Pooling.read(folder if folder.has(MODULES) else self.checkpoint.base)

    @functools.cached_property
    def _compiler(self) -> Compiler:
        ends = self.defaults.end_tokens
        return Compiler(self.vocabulary, self.capacity.vocabulary, ends, self._thought_marks)

    @property
    def _thought_marks(self) -> tuple[str, ...]:
        thoughts = self.prompter.template.reply_format.thoughts
        return self.vocabulary.special_in("".join(one.start + one.end for one in thoughts))

    def _guide(self, grammar: Grammar, is_chat: bool, prompt: str) -> Guide:
        """A reasoning model's thinking is not constrained; its answer is."""
        form = self.prompter.template.reply_format
        if opened := next((marks for marks in form.thoughts if marks.is_open(prompt)), None):
            grammar = grammar.after_thinking(opened, opened=True)
        elif is_chat and form.thinking and not form.thinking.is_closed(prompt):
            grammar = grammar.after_thinking(form.thinking, opened=False)
        return self._compiler.guide(grammar)

    def _adapter_number(self, name: str | None) -> int:
        numbers = self.checkpoint.adapter_numbers
        if name and name not in numbers:
            allowed = f"one of {', '.join(numbers)}" if numbers else "unset, as none is loaded"
            raise must_be("adapter_id", allowed, name)
        return numbers[name] if name else 0


def _check_same_tokenizer(draft: Checkpoint, codec: Codec) -> None:
    """Either may have added tokens of its own."""
    theirs = read_tokenizer(draft.tokenizer_folder, str(draft.config.get("model_type"))).codec
    for token in itertools.count():
        pieces = (codec.piece_of(token), theirs.piece_of(token))
        if None in pieces:
            return
        if pieces[0] != pieces[1] and not (token in codec.added and token in theirs.added):
            raise LoadError(
                f"the draft_model {draft.folder.name} has another tokenizer, at token {token}: "
                "use a smaller model of the same family"
            )
