"""Causeway: a one-line handler.py on a fast inference engine."""

from causeway.base.errors import CausewayError, LoadError, RequestError
from causeway.classification import Classification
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
from causeway.scoring import Score
from causeway.service.results import Completion, Token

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
