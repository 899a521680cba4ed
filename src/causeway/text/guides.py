"""Compiling grammars for a vocabulary, and following one as a reply is made."""

import functools
import re
from collections.abc import Collection
from typing import Any

import llguidance

from causeway.base.errors import RequestError
from causeway.base.threads import call_with_stack, fork_safe_lock
from causeway.text.grammars import LARGEST, USE_A_COUNT, Grammar
from causeway.text.vocabulary import Vocabulary

_CACHED = 64
_SMALL = 2**13  # characters of a grammar that never waits for a larger one to compile
_compiling = (fork_safe_lock(), fork_safe_lock())
_copying = fork_safe_lock()
# llguidance recurses once for each rule in a chain, and the longest grammar holds 12,000 of them.
_STACK = 256 * 2**20
# Raised so that a long choice does not meet it in the middle of a reply. The limit on a step's
# items is left alone: it is what keeps an ambiguous grammar from holding up the engine.
_LIMITS = llguidance.LLParserLimits(max_items_in_row=LARGEST)


class _Tokens:
    """A vocabulary as llguidance's TokenizerWrapper reads one."""

    bos_token_id = None

    def __init__(
        self, vocabulary: Vocabulary, size: int, end_token: int, marks: Collection[str]
    ) -> None:
        self._vocabulary = vocabulary
        self.eos_token_id = end_token
        self.tokens = [vocabulary.bytes_of(token) for token in range(size)]
        special = (token for token in {*vocabulary.special, end_token} if token < size)
        self.special_token_ids = [t for t in special if vocabulary.text_of(t) not in marks]
        self._of_byte = {data[0]: token for token, data in enumerate(self.tokens) if len(data) == 1}

    def __call__(self, data: bytes) -> list[int]:
        tokens = self._vocabulary.encode_continuation(data.decode(errors="replace"))
        plain = all(t < len(self.tokens) and t not in self.special_token_ids for t in tokens)
        if plain and b"".join(self.tokens[token] for token in tokens) == data:
            return tokens
        return [self._of_byte[byte] for byte in data if byte in self._of_byte]


class Guide:
    """One reply's place in a grammar."""

    def __init__(self, matcher: Any, end_tokens: Collection[int]) -> None:
        self._matcher = matcher
        self._end_tokens = end_tokens

    def allowed(self, forced: list[int]) -> list[bytes]:
        masks = [(1 << token).to_bytes(token // 8 + 1, "little") for token in forced]
        # On a copy, as a grammar with `stop` or `max_tokens` cannot roll back.
        matcher = self._matcher.deep_copy() if forced else self._matcher
        matcher.consume_tokens(forced)
        masks.append(matcher.compute_bitmask())
        if matcher.is_error():
            raise RequestError(_reason(matcher))
        return masks

    def forced(self) -> list[int]:
        return list(self._matcher.compute_ff_tokens())

    def consume(self, token: int) -> bool:
        ends = token in self._end_tokens and self._matcher.is_accepting()
        if not ends and not self._matcher.consume_token(token):
            raise RequestError(_reason(self._matcher))
        return ends


class Compiler:
    """Works on the caller's thread, so the engine never waits for a grammar."""

    def __init__(
        self, vocabulary: Vocabulary, size: int, end_tokens: Collection[int], marks: Collection[str]
    ) -> None:
        """A grammar may spell out `marks`, though they are special tokens."""
        self._end_tokens = ends = sorted(token for token in end_tokens if 0 <= token < size)
        if not ends:
            raise RequestError("a grammar needs an end token: give the checkpoint an eos_token_id")
        wrapper = llguidance.TokenizerWrapper(_Tokens(vocabulary, size, ends[0], marks))
        self._tokenizer = llguidance.LLTokenizer(wrapper, eos_token=ends)
        # A grammar's entry is empty until it holds a matcher, or why there can be none.
        self._entry = functools.lru_cache(_CACHED)(lambda _: list[Any]())

    def guide(self, grammar: Grammar) -> Guide:
        if not (entry := self._entry(grammar)):
            with _compiling[grammar.size > _SMALL]:
                if not entry:
                    entry.append(self._compile(grammar))
        if isinstance(entry[0], str):
            raise RequestError(entry[0], grammar.field)
        with _copying:
            return Guide(entry[0].deep_copy(), self._end_tokens)

    def _compile(self, grammar: Grammar) -> Any:
        try:
            return call_with_stack(lambda: self._build(grammar), _STACK)
        except RequestError as error:
            return str(error)

    def _build(self, grammar: Grammar) -> Any:
        text = grammar.serialise()
        matcher = llguidance.LLMatcher(self._tokenizer, text, log_level=0, limits=_LIMITS)
        if not matcher.is_error():
            matcher.compute_bitmask()  # the first is the slowest, and may find a fault
        if matcher.is_error():
            raise RequestError(
                f"{grammar.field} is invalid or unsupported: {_reason(matcher)}", grammar.field
            )
        return matcher


def _reason(matcher: Any) -> str:
    reason = str(matcher.get_error()).strip()
    if "oneOf constraints" in reason:
        return "a value could fit two branches of a oneOf: use anyOf, or give each branch a tag"
    if "lexer precomputation failed" in reason:
        return f"a pattern takes too much work: {USE_A_COUNT}"
    if "regex parse error" in reason and (cause := re.search(r"^error: (.+)", reason, re.M)):
        return f"in a pattern, {cause[1]}"
    return reason.partition("\n")[0][:300]
