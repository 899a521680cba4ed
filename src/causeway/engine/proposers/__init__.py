"""Speculative decoding: proposers guess a sequence's next tokens, so one step can verify several.

Each position is still sampled as it would have been, and a draft token is accepted only if it
equals the sample. So proposers change how fast a reply comes, and never the reply.
"""

from collections.abc import Callable

from causeway.engine.proposers.base import Proposer
from causeway.engine.proposers.draft import DraftModel
from causeway.engine.proposers.forced import ForcedTokens
from causeway.engine.proposers.lookup import PromptLookup
from causeway.runners.base import Runner

# A sequence's draft tokens come from the first of these that has any worth verifying.
PROPOSERS: list[Callable[[Runner], Proposer]] = [
    lambda _: ForcedTokens(),
    DraftModel,
    lambda _: PromptLookup(),
]
