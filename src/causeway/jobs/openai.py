"""OpenAI's batch format, in and out."""

from collections.abc import Mapping, Sequence
from typing import Any

from causeway.base.errors import must_be
from causeway.jobs.payloads import job_defaults
from causeway.jobs.rows import Row
from causeway.jobs.tasks import Record
from causeway.protocols.openai import embeddings
from causeway.protocols.openai.calls import Call
from causeway.protocols.openai.chat import ChatCall
from causeway.protocols.openai.completions import CompletionCall
from causeway.service.exchange import Exchange
from causeway.service.service import Service

_CALLS: dict[str, type[Call]] = {
    "/v1/chat/completions": ChatCall,
    "/v1/completions": CompletionCall,
}
_EMBEDDINGS = "/v1/embeddings"


class OpenAITask:
    columns: Sequence[str] = ("id", "custom_id", "response", "error")
    error_column = "error"

    def __init__(self, service: Service, parameters: Mapping[str, Any]) -> None:
        self.service = service
        self._parameters = parameters

    def run(self, row: Row, index: int) -> Exchange[Record]:
        url = row.fields.get("url")
        body = row.fields.get("body")
        if not isinstance(url, str) or url not in (*_CALLS, _EMBEDDINGS):
            raise must_be("url", " or ".join((*_CALLS, _EMBEDDINGS)), url)
        if not isinstance(body, dict) or body.get("stream"):
            raise must_be("body", "an object that does not ask for a stream", body)
        if url == _EMBEDDINGS:
            reply = yield from embeddings.exchange(body, self.service)
            response = {"status_code": 200, "request_id": f"embd-{index}", "body": reply}
            return self._record(row, index, response, None)
        call = _CALLS[url](body | job_defaults(body, self._parameters, index), self.service)
        reply = yield from call.exchange()
        # Nothing random, and nothing that depends on the cache: a resumed job writes the same.
        reply["id"] = f"{reply['id'].split('-')[0]}-{index}"
        del reply["usage"]["prompt_tokens_details"]
        return self._record(
            row, index, {"status_code": 200, "request_id": reply["id"], "body": reply}, None
        )

    def failure(self, row: Row, index: int, message: str) -> Record:
        return self._record(
            row, index, None, {"code": "invalid_request", "message": f"line {row.line}: {message}"}
        )

    def _record(self, row: Row, index: int, response: object, error: object) -> Record:
        values = (f"batch_req_{index}", row.fields.get("custom_id"), response, error)
        return dict(zip(self.columns, values, strict=True))
