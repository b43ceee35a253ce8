"""The engine's side of prefill/decode disaggregation (P/D).

It passes requests to the KV connector, and keeps a reference on every block that a transfer may still read
or write. `protocol/kv_connector.py` describes a transfer's events.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass

from atomlike.config import KVTransferConfig
from atomlike.engine.connectors import Connector
from atomlike.engine.forecasts import LoadForecast
from atomlike.engine.scheduler import Scheduler
from atomlike.engine.sequence import Sequence, SequenceGroup
from atomlike.errors import RequestError
from atomlike.protocol import metrics
from atomlike.protocol.kv_connector import (
    FirstTokenPair,
    Handoff,
    KVConnector,
    Landed,
    LoadFailed,
    Quarantined,
    TransferEvent,
)
from atomlike.protocol.metrics import SharedStats
from atomlike.protocol.plan import FAILED_TOKEN, Logprobs, SampledToken
from atomlike.protocol.worker_control import WorkerState

_ROLES = {"do_remote_decode": "kv_producer", "do_remote_prefill": "kv_consumer"}


def pick_first_token(seq_group: SequenceGroup, pair: FirstTokenPair) -> SampledToken:
    return pair.masked if seq_group.params.min_tokens else pair.allowed


@dataclass(frozen=True)
class KVLoad:
    size: int  # one more than its number of blocks, so that even an empty load has a size
    started_at: float
    expected_at: float  # when it should have landed


class TransferManager(Connector):
    """A transfer's key is its request's id. With no connector, this only refuses P/D requests."""

    def __init__(
        self,
        config: KVTransferConfig | None,
        connector: KVConnector | None,
        scheduler: Scheduler,
        stats: SharedStats,
        on_event: Callable[[TransferEvent], None],
    ) -> None:
        """`on_event` is called with each event, after it has been counted."""
        self._on_event = on_event
        self.connector = connector
        self.loading: dict[int, KVLoad] = {}  # the loads that have not yet landed, failed or been cancelled
        self._role = config.kv_role if config and connector else None
        self.is_consumer = self._role == "kv_consumer"
        self._forecast = LoadForecast()
        self._scheduler = scheduler
        self._stats = stats
        self._pinned = scheduler.kv_cache.pinned

    def fileno(self) -> int:
        assert self.connector is not None
        return self.connector.fileno()

    @property
    def is_awaited(self) -> bool:
        return bool(self.loading)

    def take_events(self) -> int:
        events = self.connector.poll() if self.connector else []
        for event in events:
            self._record(event)
            self._on_event(event)
        return sum(isinstance(event, Landed) for event in events)

    def set_weights(self, state: WorkerState) -> None:
        if self.connector:
            self.connector.set_fingerprint(state.fingerprint)

    def claim(self, seq_group: SequenceGroup) -> None:
        """Check what a new request asks of P/D, and claim its ticket if it has one."""
        asked = seq_group.request.kv_transfer_params or {}
        for flag, role in _ROLES.items():
            if asked.get(flag) and self._role != role:
                raise RequestError("kv_transfer_params", f"{flag} needs a server whose kv_role is {role}")
        if self.connector and asked.get("do_remote_prefill"):
            seq_group.handoff = self.connector.claim(seq_group.id, seq_group.request.prompt, asked)
            if seq_group.handoff:
                seq_group.num_cached_at_prefill = seq_group.handoff.num_cached_tokens

    def on_request(self, seq_group: SequenceGroup) -> None:
        """If prefill did not sample what this request needs, give up the ticket and compute locally."""
        if seq_group.handoff and not _is_usable(seq_group.handoff, seq_group):
            self.cancel(seq_group.id)
            seq_group.handoff = None

    def on_request_ended(self, seq_group: SequenceGroup) -> None:
        if seq_group.handoff:
            self.cancel(seq_group.id)

    def cancel(self, key: int) -> None:
        if self.connector:
            self.loading.pop(key, None)
            self.connector.cancel(key)

    def start_loads(self) -> None:
        """Ask for the KV of the prompts at the head of the queue."""
        while self.connector and (allocated := self._scheduler.allocate_for_remote_kvs()):
            parent, spans = allocated
            seq_group, now = parent.seq_group, time.monotonic()
            self._pinned.pin(seq_group.id, spans)
            self.connector.load(seq_group.id, spans)
            size = 1 + sum(len(span.blocks) for span in spans)
            self.loading[seq_group.id] = KVLoad(size, now, now + self._forecast.predict(size))
            self._stats.observe(metrics.QUEUE_TIME, now - seq_group.arrival_time)
            seq_group.has_left_queue = True

    def offer(self, choice: Sequence, pair: FirstTokenPair) -> SampledToken:
        """On prefill: keep a choice's first token, and offer the prompt's KV once every choice has one.

        Returns the token for this server's own reply.
        """
        seq_group = choice.seq_group
        if (
            pair.masked.token == FAILED_TOKEN
        ):  # only a stop token can come next, as when a grammar is complete
            pair = FirstTokenPair(pair.allowed, pair.allowed)
        first_tokens = seq_group.first_tokens
        first_tokens[choice.index] = pair
        if self.connector and len(first_tokens) == seq_group.params.n:
            spans = choice.blocks.spans(seq_group.prompt_len)
            handoff = Handoff(
                [first_tokens[index] for index in sorted(first_tokens)],
                seq_group.prompt_logprobs,
                seq_group.num_cached_tokens or 0,
            )
            self._pinned.pin(seq_group.id, spans)
            self._stats.add(metrics.HOLDS)
            seq_group.ticket = self.connector.hold(seq_group.id, seq_group.request.prompt, spans, handoff)
        return pick_first_token(seq_group, pair)

    def _record(self, event: TransferEvent) -> None:
        """Count an event, and drop the transfer's references to its blocks if it is `Released`."""
        if isinstance(event, Landed):
            if load := self.loading.pop(event.key, None):
                self._forecast.record(load.size, event.at - load.started_at)
                self._stats.observe(metrics.LOAD_TIME, event.at - load.started_at)
        elif isinstance(event, LoadFailed):
            if self.loading.pop(event.key, None) and not event.given_up:
                self._stats.add(metrics.FAILED_LOADS)
        elif event.key not in self._pinned:
            return  # the transfer has been released already
        elif isinstance(event, Quarantined):
            self._pinned.quarantine(event.key)
        else:
            self._pinned.release(event.key)
            self._stats.add(metrics.TRANSFER_BYTES, event.nbytes)
            if self._role == "kv_producer":
                self._stats.add(metrics.HOLDS, -1)


def _is_usable(handoff: Handoff, seq_group: SequenceGroup) -> bool:
    """Whether the hand-off has a first token for each choice, with the logprobs that the request asks for."""
    params = seq_group.params
    if len(handoff.first_tokens) < params.n:
        return False
    if params.prompt_logprobs is not None:
        logprobs = handoff.prompt_logprobs
        if logprobs is None or len(logprobs) != seq_group.prompt_len - 1:
            return False
        if logprobs and not _has_alternatives(logprobs[0], params.prompt_logprobs):
            return False
    for choice in seq_group.unfinished():
        if choice.tokens.output:
            continue  # a resumed choice has had its first token from another server
        sampled = pick_first_token(seq_group, handoff.first_tokens[choice.index])
        if params.logprobs is not None and not _has_alternatives(sampled.logprobs, params.logprobs):
            return False
        if choice.matcher and not choice.matcher.allows(sampled.token):
            return False
        if (masks := seq_group.request.token_masks) and not masks.may_start_with(sampled.token):
            return False
    return True


def _has_alternatives(logprobs: Logprobs | None, count: int) -> bool:
    return logprobs is not None and len(logprobs.top_ids) == count
