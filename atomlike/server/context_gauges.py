"""ATOM's gauges with one series for each sequence, which `--enable-request-context-metrics` turns on."""

import itertools
import time
from collections import deque
from collections.abc import Iterator, Sequence

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from atomlike.frontend.input_processor import ProcessedRequest, is_prefill_only
from atomlike.protocol.metrics import PREFIX
from atomlike.protocol.token_ids import count_ids

MAX_SERIES = 1024  # Each gauge keeps only this many of the latest sequences.
_LABELS = ("request_id", "sequence_id", "started_at")
_Series = deque[tuple[tuple[str, str, str], int]]


class ContextGauges(Collector):
    def __init__(self) -> None:
        self._sequence_ids = itertools.count()
        self._prefill: _Series = deque(maxlen=MAX_SERIES)
        self._decode: _Series = deque(maxlen=MAX_SERIES)

    def record(self, request_id: str, batch: Sequence[ProcessedRequest]) -> None:
        """Add the sequences of a request that the engine has just accepted."""
        started_at = f"{time.time():.3f}"
        for request in (processed.request for processed in batch):
            length, transfer = count_ids(request.prompt), request.kv_transfer_params or {}
            for index in range(request.params.n):
                labels = request_id, str(next(self._sequence_ids)), started_at
                if index == 0 and not transfer.get("do_remote_prefill"):  # The choices share one prefill.
                    self._prefill.append((labels, length))
                if not is_prefill_only(transfer) and request.params.max_tokens not in (0, 1):
                    num_resumed = len(request.resume[index]) if request.resume else 0
                    self._decode.append((labels, length + num_resumed + 1))

    def collect(self) -> Iterator[Metric]:
        for phase, meaning, series in (
            ("prefill", "A prompt's tokens, cached ones included", self._prefill),
            ("decode", "A sequence's tokens in its first decode step", self._decode),
        ):
            family = GaugeMetricFamily(f"{PREFIX}{phase}_request_context_tokens", meaning, labels=_LABELS)
            for labels, num_tokens in series:
                family.add_metric(labels, num_tokens)
            yield family
