"""Closing a reasoning model's thought when it has used up its budget of tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

from causeway.runners.base import Query
from causeway.text.detokenizer import decode
from causeway.text.reasoning import Thinking
from causeway.text.vocabulary import Vocabulary

_LONGEST_CHARACTER = 4  # tokens


@dataclass(frozen=True)
class ThinkingBudget:
    """A logits processor that forces the tokens of the thought's end mark."""

    vocabulary: Vocabulary
    marks: Thinking
    closing: Sequence[int]
    budget: int
    prompt_length: int
    is_opened: bool  # by the prompt

    def __call__(self, tokens: list[int], drafts: Sequence[int], query: Query) -> Query:
        made = len(tokens) + len(drafts) - self.prompt_length
        # A small budget may run out inside the start mark, and any may do so inside a character.
        slack = _LONGEST_CHARACTER + len(self.marks.start)
        if not self.budget <= made < self.budget + slack + len(self.closing):
            return query
        reply = [*tokens[self.prompt_length :], *drafts]
        for cut in range(self.budget, min(made, self.budget + slack) + 1):
            text = decode(self.vocabulary, reply[:cut], self.vocabulary.special_texts)
            if text.endswith("\ufffd") and cut + 1 < self.budget + _LONGEST_CHARACTER:
                continue  # the character is finished first
            has_begun = self.is_opened or text.lstrip().startswith(self.marks.start)
            if has_begun:
                is_over = self.marks.end in text or made - cut >= len(self.closing)
                return query if is_over else Query(self.closing[made - cut])
        return query
