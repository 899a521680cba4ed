"""Causeway: a one-line handler.py on a fast inference engine."""

from causeway.base.errors import CausewayError, LoadError, RequestError
from causeway.compat import (
    AutoModelForCausalLM,
    AutoPeftModelForCausalLM,
    PeftConfig,
    PeftModel,
    pipeline,
)
from causeway.handlers.likelihood import LikelihoodHandler
from causeway.handlers.math import MathHandler
from causeway.handlers.text import ChatHandler, CompletionHandler, EndpointHandler, PlainHandler
from causeway.llm import LLM
from causeway.service.results import Completion, Token
from causeway.tasks.classification import Classification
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
    "RequestError",
    "Score",
    "Token",
    "pipeline",
]
