"""Prometheus metrics of the resumable streams."""

from __future__ import annotations

from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from gateway.streams.registry import StreamRegistry


class StreamMetrics(Collector):
    def __init__(self, streams: StreamRegistry) -> None:
        self._streams = streams

    def collect(self) -> Iterator[Metric]:
        streams = self._streams
        yield GaugeMetricFamily("tidemill_streams", "Resumable streams held.", len(streams.streams))
        yield GaugeMetricFamily("tidemill_stream_bytes", "Their size.", streams.size)
        if store := streams.store:
            meaning = "0 once storing failed."
            yield GaugeMetricFamily("tidemill_stream_persistence", meaning, not store.failure)
