"""Making the engine's sequences for a request, each with its listener, grammar and processors."""

import functools
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

from causeway.base.threads import fork_safe_lock
from causeway.engine.sequence import Sequence
from causeway.runners.base import SequenceParams
from causeway.service.decoding import Decoding
from causeway.service.parameters import Parameters
from causeway.service.reply import Reply, TokenTable
from causeway.service.request import Request
from causeway.service.thinking import ThinkingBudget
from causeway.text.detokenizer import Detokenizer
from causeway.text.grammars import Grammar
from causeway.text.guides import Compiler, Guide
from causeway.text.prompts import Chat, Encoded, Prompter
from causeway.text.reasoning import Thinking
from causeway.text.stops import AnswerStopChecker, StopChecker

_PREDICTED_CHARACTERS = 2**17  # that guesses are taken from
_making_compiler = fork_safe_lock()


class SequenceMaker:
    def __init__(self, prompter: Prompter, end_tokens: Collection[int]) -> None:
        self._template = prompter.template
        self._vocabulary = prompter.vocabulary
        self._tokens = TokenTable(prompter.vocabulary)
        # By the special tokens that its grammars may spell out.
        self._compiler = functools.cache(
            functools.partial(Compiler, prompter.vocabulary, prompter.table_size, end_tokens)
        )

    def make(
        self,
        request: Request,
        decoding: Decoding,
        grammar: Grammar | None,
        prompts: Iterable[tuple[Encoded, SequenceParams]],
    ) -> Iterator[tuple[Reply, Sequence]]:
        """Yield them prompt by prompt, and within a prompt sample by sample."""
        p = decoding.parameters
        vocabulary = self._vocabulary
        markers: Collection[str] = request.markers or (self._spelt(grammar) if grammar else ())
        if p.skip_special_tokens is False:
            markers = vocabulary.special_texts
        predicted = p.predicted_text()[:_PREDICTED_CHARACTERS]
        prediction = vocabulary.encode(predicted, framed=False) if predicted else []
        group = object()
        for index, (prompt, first) in enumerate(prompts):
            is_chat = isinstance(request.prompts[index], Chat)
            for sample in range(request.samples):
                params = replace(first, sample=first.sample + sample)
                reply = Reply(
                    index * request.samples + sample,
                    prompt,
                    params,
                    bool(p.return_full_text),
                    self._checker(request, p, prompt),
                    self._tokens,
                    Detokenizer(vocabulary, prompt.continues or bool(grammar), markers),
                )
                guide = self._guide(grammar, is_chat, prompt) if grammar else None
                processors = list(decoding.processors(params, bool(grammar)))
                if p.thinking_token_budget is not None:
                    processors.append(self._thinking_budget(p.thinking_token_budget, prompt))
                sequence = Sequence(prompt.tokens, params, reply, guide, processors, group)
                sequence.prediction = prediction[: params.max_new_tokens]
                sequence.is_of_job = request.is_of_job
                yield reply, sequence

    def _checker(self, request: Request, p: Parameters, prompt: Encoded) -> StopChecker:
        stops, keeps = p.stop_sequences or (), p.include_stop_str_in_output
        keeps = request.keep_stop if keeps is None else keeps
        if stops and not request.stops_in_thoughts:
            thoughts = self._template.reply_format.thoughts
            # A stop string with a thought's mark in it is meant for the thought.
            if not any(t.start in stop or t.end in stop for t in thoughts for stop in stops):
                opened = self._opened_thought(prompt)
                return AnswerStopChecker(stops, request.strip, keeps, thoughts, opened)
        return StopChecker(stops, request.strip, keeps)

    def _spelt(self, grammar: Grammar) -> tuple[str, ...]:
        """Return the special tokens that count as text under a grammar."""
        thoughts = self._template.reply_format.thoughts
        marks = "".join(one.start + one.end for one in thoughts)
        return self._vocabulary.special_in(marks + grammar.marks)

    def _opened_thought(self, prompt: Encoded) -> Thinking | None:
        thoughts = self._template.reply_format.thoughts
        return next((marks for marks in thoughts if marks.is_open(prompt.text)), None)

    def _guide(self, grammar: Grammar, is_chat: bool, prompt: Encoded) -> Guide:
        """Constrain a reasoning model's answer, and leave its thinking free."""
        with _making_compiler:
            compiler = self._compiler(self._spelt(grammar))
        thinking = self._template.reply_format.thinking
        if opened := self._opened_thought(prompt):
            grammar = grammar.after_thinking(opened, opened=True)
        elif is_chat and thinking and not thinking.is_closed(prompt.text):
            grammar = grammar.after_thinking(thinking, opened=False)
        return compiler.guide(grammar)

    def _thinking_budget(self, budget: int, prompt: Encoded) -> ThinkingBudget:
        opened = self._opened_thought(prompt)
        marks = opened or self._template.reply_format.thoughts[0]
        closing = self._vocabulary.encode_continuation(marks.end)
        return ThinkingBudget(
            self._vocabulary, marks, closing, budget, len(prompt.tokens), bool(opened)
        )
