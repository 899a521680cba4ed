"""The dialect of models that were tuned to solve a problem and box the answer."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from causeway.errors import RequestError
from causeway.handlers.base import Call, GeneratingHandler
from causeway.reasoning.answers import final_answer, stated_confidence
from causeway.requests.parameters import Parameters
from causeway.requests.results import Completion
from causeway.text.prompts import Chat, Prompt
from causeway.text.template import TemplateRefusal

# Models were tuned on exactly these words.
SYSTEM_PROMPT = (
    "Please reason step by step, and put your final answer within \\boxed{}. "
    "Then, give your confidence level in percentage regarding your answer."
)
_MISSING = "Input prompt is missing."  # clients match on these words


class MathHandler(GeneratingHandler):
    """Solves a problem, and reads the answer and the stated confidence out of the solution."""

    _columns = (
        "answer",
        "num_new_tokens",
        "speed",
        "final_answer",
        "stated_confidence",
        "finish_reason",
    )
    _defaults = Parameters(max_new_tokens=1024, do_sample=True, temperature=1.0, top_p=0.9)

    def _parse(self, data: object) -> Call:
        if isinstance(data, Mapping) and data.get("inputs") in (None, "", []):
            raise RequestError(_MISSING, "inputs")
        call = super()._parse(data)
        variables = call.request.parameters.chat_template_kwargs or {}
        prompts = tuple(self._instruct(prompt, variables) for prompt in call.request.prompts)
        return replace(call, request=replace(call.request, prompts=prompts))

    def _instruct(self, problem: Prompt, variables: Mapping[str, Any]) -> Prompt:
        if isinstance(problem, tuple):
            raise RequestError("inputs must be a problem in words, got token ids", "inputs")
        if isinstance(problem, str):
            if not problem.strip():
                raise RequestError(_MISSING, "inputs")
            problem = Chat(({"role": "user", "content": problem},))
        first, *rest = problem.messages
        if first["role"] == "system":
            return problem
        instructed = Chat(({"role": "system", "content": SYSTEM_PROMPT}, first, *rest))
        try:
            if SYSTEM_PROMPT in self._service.prompter.template.render(
                instructed.messages, variables
            ):
                return instructed
        except TemplateRefusal:
            pass
        return Chat(({**first, "content": f"{SYSTEM_PROMPT}\n\n{first['content']}"}, *rest))

    def _fields(self, completion: Completion) -> dict[str, Any]:
        return {
            "answer": completion.text,
            "num_new_tokens": len(completion.tokens),
            "speed": len(completion.tokens) / completion.seconds,
            "final_answer": final_answer(completion.text),
            "stated_confidence": stated_confidence(completion.text),
            "finish_reason": completion.finish_reason,
        }
