"""The Python API."""

import os
from collections.abc import Iterator, Sequence
from typing import Any, overload

from causeway.base.errors import RequestError
from causeway.base.validation import validate
from causeway.checkpoint.pooling import Floats
from causeway.service.inputs import is_list_of, parse_inputs, parse_texts, with_local_images
from causeway.service.parameters import parse_parameters
from causeway.service.request import Request
from causeway.service.results import Completion
from causeway.service.service import Service
from causeway.tasks.classification import Classification, check_labels
from causeway.tasks.embedding import Embedding, embed
from causeway.tasks.heads import classify
from causeway.tasks.reranking import Ranked, Reranking, rerank
from causeway.tasks.scoring import Score, Scoring, score
from causeway.text.messages import Message
from causeway.text.prompts import Chat, Prompt

Text = str | list[int]  # a text, or its token ids
Labels = Sequence[str] | None


class LLM:
    """A model, ready to generate and score. Calls from many threads share batches.

    `model` is a folder or a Hub id. docs/python.md lists the options, and docs/handlers.md the
    parameters of the methods.
    """

    def __init__(self, model: str | os.PathLike[str] = "", **options: Any) -> None:
        self._service = Service.load(model, options)

    @overload
    def generate(self, prompt: Text, **parameters: Any) -> Completion: ...
    @overload
    def generate(
        self, prompt: list[str] | list[list[int]], **parameters: Any
    ) -> list[Completion]: ...
    def generate(self, prompt: Any, **parameters: Any) -> Completion | list[Completion]:
        """Continue a text. A list of texts, or `n` above 1, gives a list."""
        prompts, several = parse_texts(prompt, "prompt")
        return self._complete(prompts, several, parameters)

    @overload
    def chat(self, messages: Sequence[Message], **parameters: Any) -> Completion: ...
    @overload
    def chat(
        self, messages: Sequence[Sequence[Message]], **parameters: Any
    ) -> list[Completion]: ...
    def chat(self, messages: Any, **parameters: Any) -> Completion | list[Completion]:
        """Answer a conversation. A list of conversations, or `n` above 1, gives a list."""
        several = is_list_of(messages, list | tuple)
        chats = tuple(map(Chat.parse, messages if several else [messages]))
        return self._complete(chats, several, parameters)

    def stream(self, prompt: Text | Sequence[Message], **parameters: Any) -> Iterator[str]:
        """The pieces of one reply to a text or a conversation. Closing the iterator cancels it."""
        prompts, _ = parse_inputs(prompt, "prompt")
        request = Request(with_local_images(prompts), parse_parameters(parameters))
        if len(prompts) * request.samples > 1 or request.parameters.return_full_text:
            raise RequestError(
                "stream gives the new text of one reply: use generate or chat for several, "
                "or for return_full_text"
            )
        generation = self._service.prepare(request)

        def pieces() -> Iterator[str]:
            for delta in generation.deltas():
                if delta.text:
                    yield delta.text
                if delta.completion:
                    delta.completion.raise_error()

        return pieces()

    @overload
    def score(self, text: Text, **options: Any) -> Score: ...
    @overload
    def score(self, text: list[str] | list[list[int]], **options: Any) -> list[Score]: ...
    def score(self, text: Any, **options: Any) -> Score | list[Score]:
        """How likely each token of a text is. A list gives a list. See docs/scoring.md."""
        texts, several = parse_texts(text, "text")
        checked = validate(Scoring, options, "parameter")
        scores = self._service.complete(score(self._service, texts, checked))
        return scores if several else scores[0]

    @overload
    def classify(
        self, prompt: str | Sequence[Message], labels: Labels = None, **parameters: Any
    ) -> Classification: ...
    @overload
    def classify(
        self, prompt: list[str] | list[list[Message]], labels: Labels = None, **parameters: Any
    ) -> list[Classification]: ...
    def classify(
        self, prompt: Any, labels: Labels = None, **parameters: Any
    ) -> Classification | list[Classification]:
        """How likely each label is to follow a text or a conversation. A list gives a list.

        A checkpoint with a trained head takes no `labels`, and answers with its own.
        """
        prompts, several = parse_inputs(prompt, "prompt")
        checked = None if labels is None else check_labels(labels)
        asked = parse_parameters(parameters)
        found = self._service.complete(
            classify(self._service, with_local_images(prompts), checked, asked)
        )
        return found if several else found[0]

    def rerank(self, query: str, documents: Sequence[str], **parameters: Any) -> list[Ranked]:
        """Score how well each document answers a query, and list the best first."""
        asked = validate(Reranking, parameters, "parameter")
        return self._service.complete(rerank(self._service, query, documents, asked))

    def embed(self, text: Text | list[str] | list[list[int]], **parameters: Any) -> Floats:
        """A text's last hidden state, pooled: [width]. A list of texts gives [texts, width]."""
        texts, several = parse_texts(text, "text")
        asked = validate(Embedding, parameters, "parameter")
        vectors, _ = self._service.complete(embed(self._service, texts, asked))
        return vectors if several else vectors[0]

    def load_adapter(self, name: str, path: str | os.PathLike[str]) -> None:
        """Add a LoRA adapter for `adapter_id`, or replace it. Running calls keep the old one."""
        self._service.load_adapter(name, path)

    def unload_adapter(self, name: str) -> None:
        self._service.unload_adapter(name)

    def close(self) -> None:
        """Cancel what is running, free the model's memory, and refuse further calls."""
        self._service.loaded_weights.clear()
        self._service.engines.release()

    def _complete(
        self, prompts: tuple[Prompt, ...], several: bool, parameters: dict[str, Any]
    ) -> Completion | list[Completion]:
        request = Request(with_local_images(prompts), parse_parameters(parameters))
        completions = self._service.prepare(request).completions()
        return completions if several or request.samples > 1 else completions[0]


def service_of(llm: LLM) -> Service:
    """For Causeway's own layers. It is no part of the public API."""
    return llm._service
