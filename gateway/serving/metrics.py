"""Prometheus metrics, under vLLM's names where it has one."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import product

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from backends.runtime.ledger import LEDGER
from gateway.serving.memory import RequestMemory
from gateway.serving.model_entry import ModelEntry
from scheduler.stats import Stats

LABELS = ("model_name", "engine")
_SHORT_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5)
_SECONDS = (*_SHORT_SECONDS, 1, 2.5, 5, 10, 20, 40, 80, 160, 640)
_TOKENS = (1, 2, 5, 10, 20, 50, 100, 200, 500, 1000, 2000, 5000, 10000, 50000, 200000)

_GAUGES = {
    "vllm:num_requests_running": ("running", "Sequences in the running batch."),
    "vllm:num_requests_waiting": ("waiting", "Sequences that wait for their turn."),
    "tidemill_kv_blocks_in_use": ("blocks_in_use", "KV blocks held by running sequences."),
    "tidemill_window_blocks_in_use": ("window_blocks_in_use", "The same, for sliding windows."),
    "tidemill_states_in_use": ("states_in_use", "Slots of recurrent state that are held."),
    "tidemill_state_snapshots": ("snapshots", "Recurrent states in the prefix cache."),
}
_COUNTERS = {
    "vllm:prompt_tokens": ("prompt_tokens", "Prompt tokens admitted."),
    "vllm:generation_tokens": ("generation_tokens", "Tokens generated."),
    "vllm:prefix_cache_queries": ("prefix_cache_queries", "Prompt tokens looked up in the cache."),
    "vllm:prefix_cache_hits": ("prefix_cache_hits", "Prompt tokens found in the cache."),
    "vllm:num_preemptions": ("preemptions", "Sequences put back to wait for KV blocks."),
    "vllm:spec_decode_num_drafts": ("drafts", "Drafts verified."),
    "vllm:spec_decode_num_draft_tokens": ("draft_tokens", "Tokens drafted."),
    "vllm:spec_decode_num_accepted_tokens": ("accepted_tokens", "Drafted tokens kept."),
    "tidemill_computed_tokens": ("computed_tokens", "Rows that went through the model."),
    "tidemill_steps": ("steps", "Steps completed."),
    "tidemill_failed_steps": ("failed_steps", "Steps that raised an error."),
    "tidemill_disk_restored_tokens": ("disk_restored_tokens", "Tokens that kv_cache_dir spared."),
    "tidemill_disk_written_bytes": ("disk_written_bytes", "Bytes written to kv_cache_dir."),
    "tidemill_disk_errors": ("disk_errors", "Its files that were damaged or could not be written."),
}
_STATES: dict[str, tuple[Callable[[ModelEntry, Stats], float], str]] = {
    "vllm:kv_cache_usage_perc": (
        lambda _, counts: counts.cache_usage,
        "The share of the cache in use, from 0 to 1.",
    ),
    "tidemill_backend_ready": (lambda entry, _: entry.can_serve, "1 if the backend can serve."),
    "tidemill_backend_loaded": (lambda entry, _: entry.loaded, "1 while its model is loaded."),
    "tidemill_requests_awaiting_load": (
        lambda entry, _: entry.awaiting_load,
        "Requests that wait for its model to load, or to make way for another.",
    ),
    "tidemill_breaker_open": (lambda entry, _: entry.breaker.is_open, "1 after repeated failures."),
    "tidemill_cpu_fallback": (
        lambda entry, _: entry.loaded and bool(entry.backend.info().fallback_reason),
        "1 while the CPU stands in for a GPU.",
    ),
}


def labels_of(entry: ModelEntry) -> tuple[str, str]:
    return entry.name, str(entry.index)


class Metrics(Collector):
    """Has the histograms and counters of requests, and collects the backends' own counts."""

    def __init__(self, entries: list[ModelEntry], memory: RequestMemory) -> None:
        self._memory = memory
        self._histograms = list[Histogram]()
        self.registry = registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)

        def histogram(name: str, meaning: str, buckets: tuple[float, ...] = _SECONDS) -> Histogram:
            metric = Histogram(f"vllm:{name}", meaning, LABELS, buckets=buckets, registry=registry)
            self._histograms.append(metric)
            return metric

        self.first_token = histogram("time_to_first_token_seconds", "Time to the first token.")
        self.inter_token = histogram("inter_token_latency_seconds", "Time between two tokens.")
        self.end_to_end = histogram("e2e_request_latency_seconds", "Time to the last token.")
        self.queue_time = histogram("request_queue_time_seconds", "Time spent waiting.")
        self.prefill_time = histogram("request_prefill_time_seconds", "Then to the first token.")
        self.decode_time = histogram("request_decode_time_seconds", "From it to the last token.")
        self.time_per_token = histogram(
            "request_time_per_output_token_seconds", "A reply's mean time between two tokens."
        )
        self.prompt_size = histogram("request_prompt_tokens", "Prompt length.", _TOKENS)
        self.reply_size = histogram("request_generation_tokens", "Reply length.", _TOKENS)
        self.finished = Counter(
            "vllm:request_success",
            "Choices that finished.",
            (*LABELS, "finished_reason"),
            registry=registry,
        )
        self.failovers = Counter(
            "tidemill_failovers", "Requests that a backend passed on.", LABELS, registry=registry
        )
        self.continuations = Counter(
            "tidemill_continuations",
            "Replies that a backend broke off, by whether another went on with them.",
            (*LABELS, "outcome"),
            registry=registry,
        )
        self.responses = Counter(
            "tidemill_http_responses", "HTTP responses.", ("route", "status"), registry=registry
        )
        self.follow(entries)

    def follow(self, entries: list[ModelEntry]) -> None:
        """Report on these entries. Their series begin at 0, so a first request shows as a rise."""
        self._entries = entries
        for entry, histogram in product(entries, self._histograms):
            histogram.labels(*labels_of(entry))
        for entry, outcome in product(entries, ("continued", "lost")):
            self.continuations.labels(*labels_of(entry), outcome)

    def collect(self) -> Iterator[Metric]:
        stats = {entry: entry.stats() for entry in self._entries}
        for family_type, table in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for name, (attribute, meaning) in table.items():
                family = family_type(name, meaning, labels=LABELS)
                for entry, counts in stats.items():
                    family.add_metric(labels_of(entry), getattr(counts, attribute))
                yield family
        for name, (measure, meaning) in _STATES.items():
            gauge = GaugeMetricFamily(name, meaning, labels=LABELS)
            for entry, counts in stats.items():
                gauge.add_metric(labels_of(entry), measure(entry, counts))
            yield gauge
        yield self._cache_config()
        meaning = "What requests hold, as counted against request_memory."
        yield GaugeMetricFamily("tidemill_request_memory_bytes", meaning, self._memory.total)
        meaning = "The weights and caches of the models in main memory."
        yield GaugeMetricFamily("tidemill_model_memory_bytes", meaning, LEDGER.booked)

    def _cache_config(self) -> Metric:
        names = (*LABELS, "block_size", "num_gpu_blocks", "enable_prefix_caching")
        family = GaugeMetricFamily("vllm:cache_config_info", "The KV cache.", labels=names)
        for entry in self._entries:
            config = entry.info.details.get("scheduler")
            if entry.loaded and config:
                values = (config[key] for key in ("block_size", "blocks", "enable_prefix_caching"))
                family.add_metric((*labels_of(entry), *map(str, values)), 1)
        return family
