"""A loaded model, which takes requests. The Python API and every dialect are thin layers on it."""

import contextlib
import functools
import hashlib
import itertools
import json
import logging
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from causeway.base.errors import CausewayError, LoadError, RequestError, must_be
from causeway.base.machine import free_memory
from causeway.base.options import Options, read_options
from causeway.checkpoint.adapter import Adapter
from causeway.checkpoint.checkpoint import Checkpoint
from causeway.checkpoint.folder import Folder
from causeway.checkpoint.heads import Head
from causeway.checkpoint.pooling import MODULES, Pooling
from causeway.checkpoint.tokenizer import Codec, read_tokenizer
from causeway.engine.replicas import Replicas
from causeway.runners.base import LoadedWeights
from causeway.runners.choice import load_replicas
from causeway.service.adapters import Versions
from causeway.service.admission import Admission
from causeway.service.cost import BYTES_PER_CHARACTER, Budget, Cost, Prices
from causeway.service.decoding import Decoding
from causeway.service.defaults import ModelDefaults
from causeway.service.exchange import Exchange, ExchangePool, Pins, T
from causeway.service.generation import Generation
from causeway.service.images import Images
from causeway.service.request import Request
from causeway.service.sequences import SequenceMaker
from causeway.text.prompts import Prompter, images_of
from causeway.text.template import ChatTemplate
from causeway.text.vocabulary import Vocabulary

logger = logging.getLogger("causeway")

_LEAST_REQUEST_MEMORY = 64 * 2**20


class Service:
    def __init__(
        self,
        checkpoint: Checkpoint,
        options: Options,
        loaded_weights: list[LoadedWeights] | None = None,
    ) -> None:
        """`loaded_weights` were left by an earlier service of the same base, and are reused."""
        self.options = options
        self.checkpoint = checkpoint
        folder = checkpoint.folder
        self.name = folder.name
        self.public_name = folder.name if folder.on_hub else folder.path.resolve().name
        self.commit = folder.commit
        self.path = folder.path
        family = str(checkpoint.config.get("model_type"))
        files = read_tokenizer(checkpoint.tokenizer_folder, family, options.trust_remote_code)
        template = ChatTemplate(files, options.chat_template)
        self.vocabulary = Vocabulary(files)
        if checkpoint.draft:
            _check_same_tokenizer(checkpoint.draft, files.codec)
        overrides = options.override_generation_config
        self.defaults = ModelDefaults(checkpoint, overrides, self.vocabulary.eos)

        self.versions = Versions(checkpoint)

        runners = load_replicas(
            checkpoint, options, [] if loaded_weights is None else loaded_weights
        )
        self.loaded_weights = [runner.loaded_weights for runner in runners if runner.loaded_weights]
        self.runner = runners[0]
        self.capacity = replace(
            self.runner.capacity,
            context=min(runner.capacity.context for runner in runners),
            sequences=sum(runner.capacity.sequences for runner in runners),
        )
        self.prompter = Prompter(
            self.vocabulary, template, self.capacity.vocabulary, self.capacity.context
        )
        device = str(getattr(self.runner, "device", "cpu"))
        self.images = Images(checkpoint, options, template, self.capacity, device)
        self.prompter.images = self.images
        self._sequences = SequenceMaker(self.prompter, self.defaults.end_tokens)
        self.engines = Replicas(runners)
        memory = options.max_request_memory or max(free_memory() // 4, _LEAST_REQUEST_MEMORY)
        self._budget = Budget(memory, options.max_request_tokens)
        self._admission = Admission(memory)
        self.vocabulary.longest_text = memory // BYTES_PER_CHARACTER
        for runner in runners:
            logger.info("%s: %s, context %d", self.name, runner.description, self.capacity.context)

    @classmethod
    def load(cls, model: str | os.PathLike[str], options: Mapping[str, Any]) -> "Service":
        """Check the options, and load a model with them."""
        checked = read_options(options)
        return cls(Checkpoint.open(model, checked), checked)

    def prepare(
        self, request: Request, prices: Prices | None = None, pins: Pins | None = None
    ) -> Generation:
        """Check and tokenise a request. Any fault in it is raised here, not in a batch.

        With `prices`, it is held to the budget. A program's own calls of `LLM` are not.
        Requests with the same `pins` get the same version of an adapter.
        """
        pins, name = {} if pins is None else pins, request.parameters.adapter_id
        adapter = pins[name] = pins.get(name) or self.versions.find(name)
        decoding = Decoding(request, self.defaults, self.prompter, adapter.number)
        grammar = request.grammar or request.parameters.constraint()
        is_classifier = adapter.head is not None
        needs_logits = request.keep_logits or not request.keep_hidden
        if needs_logits and (is_classifier or not self.capacity.has_head):
            use = "classify or rerank" if is_classifier else "embed"
            raise RequestError(f"{self.public_name} has no language-model head: use it to {use}")

        cost = prices and Cost(self._budget, prices, request, self.capacity, bool(grammar))
        images = dict.fromkeys(image for prompt in request.prompts for image in images_of(prompt))
        if len(images) > (most := self.options.max_images):
            raise must_be("the number of images", f"at most {most} (max_images)", len(images))
        for image in images:
            picture = self.images.process(image, adapter, request.parameters.cache_salt or "")
            if cost:
                cost.add_image(picture.memory)
        fit = decoding.fit()
        prompts = []
        for index, prompt in enumerate(request.prompts):
            encoded = self.prompter.encode(prompt, fit)
            prompts.append((encoded, params := decoding.params(index, encoded)))
            if cost:
                cost.add(params)  # it raises at the first prompt that is over the budget

        generation = Generation(
            self.engines, self._admission, self.images, cost.reserved if cost else 0
        )
        generation.adapter_name = name
        for reply, sequence in self._sequences.make(request, decoding, grammar, prompts):
            reply.adapter = adapter
            generation.replies.append(reply)
            generation.sequences.append(sequence)
        return generation

    def complete(self, exchange: Exchange[T], prices: Prices | None = None) -> T:
        """Serve an exchange's requests one after another, and wait for its reply."""
        pool = ExchangePool[T](lambda request, pins: self.prepare(request, prices, pins))
        with contextlib.closing(pool):
            pool.advance(0, exchange)
            while pool.running:
                pool.wait()
        if isinstance(result := pool.results.pop(0), CausewayError):
            raise result
        return result

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the weights, tokenizer and precision, wherever their files lie."""
        options = self.options
        checkpoint = self.checkpoint
        shaping = [
            options.dtype,
            options.quantize,
            self.prompter.template.source,
            list(options.adapters),
            *filter(None, [options.override_generation_config]),
        ]
        folders = [checkpoint.base, *(adapter.folder for adapter in checkpoint.adapters.values())]
        folders += filter(None, [checkpoint.tokenizer])
        described = json.dumps([shaping, [folder.fingerprint() for folder in folders]])
        return hashlib.sha256(described.encode()).hexdigest()

    @functools.cached_property
    def pooling(self) -> Pooling:
        folder = self.checkpoint.folder
        folder = folder if folder.has(MODULES) else self.checkpoint.base
        return Pooling.read(folder, self.checkpoint.config)

    def head(self, adapter_id: str | None = None) -> Head | None:
        """Return the trained head that answers under an adapter, or None for a generator."""
        return self.versions.find(adapter_id).head

    @property
    def adapters(self) -> list[str]:
        return self.versions.names

    @property
    def has_named_adapters(self) -> bool:
        return self.versions.any_named

    def load_adapter(self, name: str, path: str | os.PathLike[str]) -> None:
        """Add an adapter, or replace the one of that name. If that fails, nothing has changed."""
        adapter = Adapter.read(Folder.find(path, hub=self.checkpoint.folder.hub))
        version = self.versions.read(name, adapter)
        if "vision_config" in self.checkpoint.config and version.changes_towers:
            self.images.tower_of(version)  # now, as its files may be written again
        self.engines.add_adapter(version.number, adapter)
        self.versions.set(name, version, self.engines)

    def unload_adapter(self, name: str) -> None:
        self.versions.set(name, None, self.engines)


def _check_same_tokenizer(draft: Checkpoint, codec: Codec) -> None:
    """Refuse a draft model with another vocabulary. Their added tokens may differ."""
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
