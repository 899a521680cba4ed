"""A loaded model, which takes requests. The Python API and every dialect are thin layers on it."""

import logging
import os

from causeway.checkpoint.config import read_config
from causeway.checkpoint.folder import Folder
from causeway.checkpoint.tokenizer import read_tokenizer
from causeway.engine.loop import Loop
from causeway.engine.sequence import Sequence
from causeway.options import Options
from causeway.requests.defaults import ModelDefaults, Resolved
from causeway.requests.generation import Generation
from causeway.requests.reply import Reply
from causeway.requests.request import Request
from causeway.runners.choice import load_runner
from causeway.text.prompts import Prompter
from causeway.text.template import ChatTemplate
from causeway.text.vocabulary import Vocabulary

logger = logging.getLogger("causeway")


class Service:
    def __init__(self, model: str | os.PathLike[str], options: Options) -> None:
        self.options = options
        self.folder = Folder.find(model, options.revision, options.token)
        self.config = read_config(self.folder)
        files = read_tokenizer(self.folder, str(self.config.get("model_type")))
        template = ChatTemplate(files, options.chat_template)
        self.vocabulary = Vocabulary(files)
        generation = self.folder.read_json("generation_config.json")
        self.defaults = ModelDefaults(self.config, generation, self.vocabulary.eos)

        self.runner = load_runner(self.folder, self.config, options)
        self.capacity = self.runner.capacity
        self.prompter = Prompter(
            self.vocabulary, template, self.capacity.vocabulary, self.capacity.context
        )
        self.loop = Loop(self.runner)
        logger.info(
            "%s: %s, context %d", self.folder.name, self.runner.description, self.capacity.context
        )

    def prepare(self, request: Request) -> Generation:
        """Check and tokenise a request. Any fault in it is raised here, not in a batch."""
        resolved = Resolved(request, self.defaults, self.capacity.vocabulary, self.capacity.context)
        resolved.check_tokens(self.prompter)
        generation = Generation(self.loop)
        for prompt in request.prompts:
            encoded = self.prompter.encode(prompt, resolved.fit())
            for sample in range(request.samples):
                rules = resolved.rules(encoded, sample)
                reply = Reply(
                    len(generation.sequences),
                    encoded,
                    rules,
                    resolved.parameters,
                    request.strip,
                    self.vocabulary,
                    generation.deliver,
                )
                generation.sequences.append(Sequence(encoded.tokens, rules, reply))
        return generation
