"""A model for lm-evaluation-harness. Importing this package registers it as `causeway`."""

from typing import Any

from causeway.base.errors import LoadError, install_hint
from causeway.llm import LLM, service_of
from causeway.service.parameters import NEW_TOKENS, parse_parameters
from causeway.service.request import Request
from causeway.text.template import CONTINUE

try:
    import lm_eval.models  # noqa: F401 (the harness registers its own only while there are none)
    from lm_eval.api.model import TemplateLM
    from lm_eval.api.registry import register_model
except ImportError:
    raise LoadError(f"lm-evaluation-harness is missing: {install_hint('eval')}") from None

_AT_ONCE = 512  # requests, which bounds the memory that their results take


@register_model("causeway")
class CausewayLM(TemplateLM):  # type: ignore[misc]
    """`pretrained` is the model, and other arguments are engine options."""

    def __init__(
        self,
        pretrained: str,
        batch_size: object = None,
        max_batch_size: object = None,
        **options: Any,
    ) -> None:
        super().__init__()  # the harness always passes batch sizes, but the engine makes its own
        self.llm = LLM(pretrained, **options)
        self._service = service_of(self.llm)

    @property
    def eot_token_id(self) -> int:
        eos = self._service.vocabulary.eos
        return min(self._service.defaults.end_tokens, default=0) if eos is None else eos

    @property
    def prefix_token_id(self) -> int:
        bos = self._service.vocabulary.bos
        return self.eot_token_id if bos is None else bos

    @property
    def tokenizer_name(self) -> str:
        return self._service.name.replace("/", "__")

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        if add_special_tokens is False:
            return self._service.vocabulary.encode(string, framed=False)
        return self._service.prompter.tokenize(string, {})[1]

    def chat_template(self, chat_template: bool | str = False) -> str:
        return self._service.prompter.template.source if chat_template else ""

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        variables = {CONTINUE: not add_generation_prompt}
        return self._service.prompter.template.render(chat_history, variables)

    def _loglikelihood_tokens(
        self, requests: list[tuple[Any, list[int], list[int]]], **_: Any
    ) -> list[tuple[float, bool]]:
        results = []
        for first in range(0, len(requests), _AT_ONCE):
            keys, contexts, texts = zip(*requests[first : first + _AT_ONCE], strict=True)
            for key, scored in zip(
                keys, self.llm.score(list(texts), context=list(contexts)), strict=True
            ):
                results.append((scored.logprob, all(token.rank == 1 for token in scored.tokens)))
                if key is not None:
                    self.cache_hook.add_partial("loglikelihood", key, results[-1])
        return results

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        """Score whole texts in windows that do not overlap, as the harness's own models do."""
        texts = (self.tok_encode(request.args[0], add_special_tokens=False) for request in requests)
        options = {"context": [self.prefix_token_id], "stride": self._service.capacity.context - 1}
        return [self.llm.score(tokens, **options).logprob if tokens else 0.0 for tokens in texts]

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        alike: dict[str, list[int]] = {}
        for index, request in enumerate(requests):
            alike.setdefault(repr(request.args[1]), []).append(index)
        texts = [""] * len(requests)
        for indices in alike.values():
            names = {"until": "stop", "max_gen_toks": "max_new_tokens"}
            settings = {names.get(k, k): v for k, v in requests[indices[0]].args[1].items()}
            greedy = {} if settings.get("temperature") else {"do_sample": False}
            prompts = tuple(requests[index].args[0] for index in indices)
            asked = Request(
                prompts,
                parse_parameters({"max_new_tokens": NEW_TOKENS} | greedy, settings),
                trim="anything",
            )
            for index, reply in zip(
                indices, self._service.prepare(asked).completions(), strict=True
            ):
                texts[index] = reply.raise_error().text
                self.cache_hook.add_partial("generate_until", requests[index].args, texts[index])
        return texts
