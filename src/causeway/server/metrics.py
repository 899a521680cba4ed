"""The server's Prometheus metrics."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from causeway.engine.replicas import Replicas
from causeway.service.results import Completion

_SECONDS = (0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 60, 120)


class Metrics:
    def __init__(
        self,
        queued: Callable[[], float],
        running: Callable[[], float],
        engines: Replicas | None = None,
    ) -> None:
        registry = self._registry = CollectorRegistry()
        gauges = {  # which the autoscaler of Inference Endpoints reads
            "inf_queue_size": ("Sequences that are waiting.", queued),
            "inf_batch_current_size": ("Sequences in the batch.", running),
        }
        if engines:
            gauges |= {
                "causeway_kv_blocks": (
                    "Blocks in the KV cache.",
                    lambda: sum(scheduler.memory.blocks for scheduler in engines.schedulers),
                ),
                "causeway_kv_blocks_used": (
                    "Blocks that sequences hold.",
                    lambda: sum(s.memory.blocks - s.memory.free_blocks for s in engines.schedulers),
                ),
                "causeway_preemptions": (
                    "Sequences preempted so far.",
                    lambda: sum(scheduler.preemptions for scheduler in engines.schedulers),
                ),
            }
        for name, (meaning, read) in gauges.items():
            Gauge(name, meaning, registry=registry).set_function(read)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"causeway_{name}", meaning, labels, registry=registry)

        def seconds(name: str, meaning: str) -> Histogram:
            return Histogram(
                f"causeway_{name}_seconds", meaning, buckets=_SECONDS, registry=registry
            )

        self._requests = counter("requests", "Requests answered.", "route", "status")
        self._errors = counter("errors", "Requests that were refused or failed.", "status")
        self._replies = counter("replies", "Sequences that ended.", "finish_reason")
        self._prompt = counter("prompt_tokens", "Tokens in prompts.")
        self._cached = counter("cached_tokens", "Tokens in prompts that the prefix cache supplied.")
        self._generated = counter("generated_tokens", "Tokens generated.")
        self._adapter_replies = counter("adapter_replies", "Sequences that ended.", "adapter")
        self._adapter_tokens = counter("adapter_generated_tokens", "Tokens generated.", "adapter")
        self._first_token = seconds("first_token", "From submission to the first token.")
        self._per_token = seconds("token", "A reply's mean time for each token after its first.")

    def count_request(self, route: str, status: int) -> None:
        self._requests.labels(route, status).inc()
        if status >= 400:
            self._errors.labels(status).inc()

    def count_reply(self, reply: Completion, adapter: str | None) -> None:
        if adapter:
            self._adapter_replies.labels(adapter).inc()
            self._adapter_tokens.labels(adapter).inc(len(reply.tokens))
        self._replies.labels(reply.finish_reason).inc()
        self._prompt.inc(reply.prompt_length)
        self._cached.inc(reply.cached_length)
        self._generated.inc(len(reply.tokens))
        if reply.tokens:
            self._first_token.observe(reply.first_token_seconds)
        if later := len(reply.tokens[1:]):
            self._per_token.observe((reply.seconds - reply.first_token_seconds) / later)

    def render(self) -> bytes:
        return generate_latest(self._registry)
