"""The Prometheus metrics that /metrics reports."""

from collections.abc import Iterator

from prometheus_client import Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CollectorRegistry, CounterMetricFamily, GaugeMetricFamily, Metric

from paddle_moe.engine.requests import Status

_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        self._status: Status | None = None
        registry.register(self)
        ProcessCollector(registry=registry)
        self.first_token, self.next_token = (
            Histogram(f"paddle_moe_{name}_seconds", text, buckets=_BUCKETS, registry=registry)
            for name, text in (
                ("time_to_first_token", "Time from a request's arrival to a choice's first token"),
                ("time_between_tokens", "Time between two tokens of a choice"),
            )
        )
        self.prompt_tokens, self.generated_tokens = (
            Counter(f"paddle_moe_{kind}_tokens", f"Total {kind} tokens", registry=registry)
            for kind in ("prompt", "generated")
        )
        self.finished = Counter(
            "paddle_moe_choices", "Choices that finished", ["reason"], registry=registry
        )
        self.errors = Counter("paddle_moe_errors", "Error responses", ["status"], registry=registry)

    def text(self, status: Status | None, num_choices: int) -> bytes:
        """`num_choices` includes the choices that have not reached the engine yet."""
        self._status = status and status._replace(waiting=max(num_choices - status.running, 0))
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        status = self._status
        yield GaugeMetricFamily("paddle_moe_engine_up", "0 if the engine failed", bool(status))
        if status is None:
            return
        for name, text, value in (
            ("queue_length", "Choices that wait for room in the batch", status.waiting),
            ("running", "Choices in the batch", status.running),
            ("cache_blocks", "Blocks of 64 tokens in the KV cache", status.blocks),
            ("cache_usage_ratio", "Share of the blocks in use", status.held_blocks / status.blocks),
        ):
            yield GaugeMetricFamily(f"paddle_moe_{name}", text, value)
        yield CounterMetricFamily(
            "paddle_moe_preemptions", "Times that a choice was preempted", status.preemptions
        )
        experts = CounterMetricFamily(
            "paddle_moe_expert_tokens", "Tokens routed to each expert", labels=["layer", "expert"]
        )
        for layer, counts in status.expert_tokens.items():
            for expert, count in enumerate(counts.tolist()):
                experts.add_metric([str(layer), str(expert)], count)
        yield experts
