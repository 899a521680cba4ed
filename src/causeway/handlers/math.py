"""The dialect of models that were tuned to solve a problem and box the answer."""

import logging
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any, ClassVar, Literal

from causeway.base.errors import RequestError
from causeway.handlers.base import Handler
from causeway.handlers.dialect import Call, GeneratingDialect
from causeway.handlers.payload import warn_once
from causeway.handlers.preset import Preset
from causeway.llm import LLM
from causeway.math.calibration import FILE_NAME, Calibration
from causeway.math.solving import Attempt, Method, Solution, solve
from causeway.service.exchange import Exchange
from causeway.service.parameters import Parameters
from causeway.service.request import Request
from causeway.service.results import Completion
from causeway.service.view import ModelView
from causeway.text.prompts import Chat, Prompt

logger = logging.getLogger("causeway")

# Models were tuned on exactly these words.
SYSTEM_PROMPT = (
    "Please reason step by step, and put your final answer within \\boxed{}. "
    "Then, give your confidence level in percentage regarding your answer."
)
_MISSING = "Input prompt is missing."  # clients match on these words
_REPORTING_ONLY = {
    "seed",
    "details",
    "decoder_input_details",
    "top_n_tokens",
    "return_full_text",
    "num_return_sequences",
    "cache_salt",
}


CalibrationFile = str | os.PathLike[str] | Literal[False] | None


class MathDialect(GeneratingDialect):
    columns = (
        *("answer", "num_new_tokens", "speed", "final_answer", "stated_confidence"),
        *("finish_reason", "answer_probability", "confidence", "confidence_source", "abstained"),
        *("votes", "agreement", "total_new_tokens", "comparison_timeouts"),
    )
    optional_columns: ClassVar = {"return_solutions": "solutions"}
    defaults = Parameters(max_new_tokens=1024, do_sample=True, temperature=1.0, top_p=0.9)
    extras = Method

    def __init__(
        self, model: ModelView, preset: Preset | None = None, calibration: CalibrationFile = None
    ) -> None:
        super().__init__(model, preset)
        beside = model.path / FILE_NAME
        if calibration is None:
            calibration = (
                os.environ.get("CAUSEWAY_CALIBRATION") or (beside.exists() and beside) or False
            )
        self.calibration = Calibration.read(Path(calibration)) if calibration else None
        self._unfit: str | None = None
        if self.calibration and self.calibration.model != model.fingerprint:
            self._unfit = "it was made for another model or precision"
            logger.warning("not using %s: %s", calibration, self._unfit)
            self.calibration = None

    def exchange(self, data: object) -> Exchange[Any]:
        call = self.parse(data)
        attempts = yield from solve(self._model, call.request, call.extras)
        replies = [self._report(call, attempt) for attempt in attempts]
        return replies if call.several else replies[0]

    def stream_request(self, data: object) -> Request:
        call = self.parse(data)
        if given := call.extras.model_dump(exclude_defaults=True):
            raise RequestError(
                f"a stream is one plain solution: leave out stream, or else {', '.join(given)}",
                "stream",
            )
        return call.request

    def parse(self, data: object) -> Call:
        if isinstance(data, Mapping) and data.get("inputs") in (None, "", []):
            raise RequestError(_MISSING, "inputs")
        call = super().parse(data)
        if call.extras.samples > 1 and call.request.samples > 1:
            raise RequestError("samples votes for one reply, and n asks for several: give one", "n")
        prompts = tuple(map(self._instruct, call.request.prompts))
        return replace(call, request=replace(call.request, prompts=prompts))

    def _instruct(self, problem: Prompt) -> Prompt:
        if isinstance(problem, tuple):
            raise RequestError("inputs must be a problem in words, got token ids", "inputs")
        if isinstance(problem, str):
            if not problem.strip():
                raise RequestError(_MISSING, "inputs")
            problem = Chat.of_text(problem)
        return problem.with_system(SYSTEM_PROMPT)

    def _fields(self, completion: Completion) -> dict[str, Any]:
        return {
            "answer": completion.text,
            "num_new_tokens": len(completion.tokens),
            "speed": len(completion.tokens) / completion.seconds,
            "finish_reason": completion.finish_reason,
        }

    def _report(self, call: Call, attempt: Attempt) -> dict[str, Any]:
        method = call.extras
        vote = attempt.vote
        best = attempt.winners[0]
        chances = [s.probability for s in attempt.winners if s.probability is not None]
        reply = self._reply_to(call, best.completion) | {
            "final_answer": best.reading.answer,
            "stated_confidence": best.reading.confidence,
            "answer_probability": fmean(chances) if chances else None,
        }
        if method.samples > 1:
            reply["votes"] = [
                {"answer": g.answer, "count": len(g.samples), "samples": g.samples}
                for g in vote.groups
            ]
            reply["agreement"] = vote.agreement
            reply["total_new_tokens"] = sum(len(s.completion.tokens) for s in attempt.solutions)
            reply["comparison_timeouts"] = vote.timeouts
        if method.return_solutions:
            reply["solutions"] = list(map(_described, attempt.solutions))
        reply["confidence"], reply["confidence_source"] = self._confidence(call, attempt, reply)
        if method.min_confidence is not None:
            reply["abstained"] = (reply["confidence"] or 0.0) < method.min_confidence
        return reply

    def _confidence(
        self, call: Call, attempt: Attempt, reply: dict[str, Any]
    ) -> tuple[float | None, str | None]:
        if reply["final_answer"] is None:
            return None, None
        unfit = self._unfit
        if fit := self.calibration:
            settings = self.settings(call)
            # The fit reads the signals of the winning answer, however a tie was broken.
            fitted = {key: value for key, value in fit.settings.items() if key != "break_ties"}
            if settings == fitted:
                return float(fit.predict([reply])[0]), "calibrated"
            keys = sorted(settings.keys() | fitted.keys())
            differing = (f"{k}={fitted.get(k)}" for k in keys if settings.get(k) != fitted.get(k))
            unfit = f"it was made with {', '.join(differing)}"
            warn_once(f"not using the calibration here: {unfit}")
        if unfit and call.extras.return_solutions:
            reply["calibration_unused"] = unfit
        # Agreement among copies, as at temperature 0, is no evidence.
        if len({solution.completion.text for solution in attempt.solutions}) > 1:
            return reply["agreement"], "agreement"
        stated = reply["stated_confidence"]
        return stated, None if stated is None else "stated"

    def settings(self, call: Call) -> dict[str, Any]:
        """What a calibration holds for, as its file spells it."""
        method = call.extras
        settings: dict[str, Any] = {}
        for layer in (self._model.defaults.parameters, self.defaults, call.request.parameters):
            settings |= layer.model_dump(mode="json", exclude_unset=True, exclude=_REPORTING_ONLY)
        if self.preset.system:
            settings["system"] = self.preset.system
        wave = min(method.samples, method.samples_per_wave)
        return settings | {
            "samples": method.samples,
            "samples_per_wave": wave,
            "force_answer": method.force_answer,
        }


def _described(solution: Solution) -> dict[str, Any]:
    return {
        "answer": solution.completion.text,
        "final_answer": solution.reading.answer,
        "forced": solution.forced,
        "finish_reason": solution.completion.finish_reason,
        "num_new_tokens": len(solution.completion.tokens),
        "stated_confidence": solution.reading.confidence,
        "answer_probability": solution.probability,
    }


class MathHandler(Handler):
    """Solves a problem, perhaps by a vote, and says how likely the answer is to be right.

    `calibration` is a file that `causeway calibrate` wrote; by default, the model's own.
    """

    _dialect_type = MathDialect

    def __init__(
        self,
        path: str | os.PathLike[str] | LLM = "",
        calibration: CalibrationFile = None,
        **engine_options: Any,
    ) -> None:
        preset = self._load(path, engine_options)
        self._dialect = MathDialect(self._service, preset, calibration)
