"""Causeway: a one-line handler.py on a fast inference engine."""

from typing import Any

from causeway.base.errors import CausewayError, LoadError, RequestError
from causeway.compat import (
    AutoModelForCausalLM,
    AutoPeftModelForCausalLM,
    PeftConfig,
    PeftModel,
    pipeline,
)
from causeway.compat.names import handed_on
from causeway.handlers.likelihood import LikelihoodHandler
from causeway.handlers.math import MathHandler
from causeway.handlers.text import ChatHandler, CompletionHandler, EndpointHandler, PlainHandler
from causeway.llm import LLM
from causeway.service.results import Completion, Token
from causeway.tasks.classification import Classification
from causeway.tasks.reranking import Ranked
from causeway.tasks.scoring import Score

__version__ = "0.1.0"

__all__ = [
    "LLM",
    "AutoModelForCausalLM",
    "AutoPeftModelForCausalLM",
    "CausewayError",
    "ChatHandler",
    "Classification",
    "Completion",
    "CompletionHandler",
    "EndpointHandler",
    "LikelihoodHandler",
    "LoadError",
    "MathHandler",
    "PeftConfig",
    "PeftModel",
    "PlainHandler",
    "Ranked",
    "RequestError",
    "Score",
    "Token",
    "pipeline",
]


def __getattr__(name: str) -> Any:
    """Every name of transformers and PEFT can be imported from here."""
    globals()[name] = found = handed_on(name)
    return found
