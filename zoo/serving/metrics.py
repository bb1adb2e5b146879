"""The server's Prometheus metrics."""

from collections.abc import Mapping

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from zoo.serving.worker import Worker


class Metrics:
    """The metrics of one server, in a registry of their own. `workers` maps model names to their workers."""

    def __init__(self, workers: Mapping[str, Worker]) -> None:
        registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.registry = registry
        self.requests = Counter("zoo_requests", "HTTP requests answered.", ["path", "status"], registry=registry)
        self.tokens = Counter("zoo_tokens", "Prompt and completion tokens.", ["model", "kind"], registry=registry)
        self.time_to_first_token = Histogram(
            "zoo_first_token_seconds", "Time to the first token.", ["model"], registry=registry
        )
        sequences = Gauge("zoo_sequences", "Sequences that are running or waiting.", ["model"], registry=registry)
        slots = Gauge("zoo_busy_slots", "KV cache slots in use.", ["model"], registry=registry)
        for model_name, worker in workers.items():
            sequences.labels(model_name).set_function(worker.count_sequences)
            slots.labels(model_name).set_function(worker.count_active_slots)
