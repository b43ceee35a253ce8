"""The engine's side of P/D: tickets, and the leases that transfers hold on blocks."""

from dataclasses import dataclass

from atomlike.config import KVTransferConfig
from atomlike.engine.kv_cache.block_pool import BlockPool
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

_ROLES = {"do_remote_decode": "kv_producer", "do_remote_prefill": "kv_consumer"}


def first_token(job: SequenceGroup, both: FirstTokenPair) -> SampledToken:
    return both.masked if job.params.min_tokens else both.allowed


@dataclass
class _Lease:
    blocks: list[tuple[BlockPool, list[int]]]
    quarantined: int = 0


class Transfers:
    """A transfer's key is its job's id. With no connector, this only refuses P/D requests."""

    def __init__(
        self,
        config: KVTransferConfig | None,
        connector: KVConnector | None,
        scheduler: Scheduler,
        board: SharedStats,
    ) -> None:
        self.connector = connector
        self.loading: set[int] = set()  # neither landed nor failed yet
        self.quarantined = 0  # blocks
        self._role = config.kv_role if config and connector else None
        self._scheduler = scheduler
        self._board = board
        self._leases: dict[int, _Lease] = {}

    def claim(self, job: SequenceGroup) -> None:
        """Check what a new request asks of P/D, and claim its ticket if it has one."""
        asked = job.request.kv_transfer_params or {}
        for flag, role in _ROLES.items():
            if asked.get(flag) and self._role != role:
                raise RequestError("kv_transfer_params", f"{flag} needs a server whose kv_role is {role}")
        if self.connector and asked.get("do_remote_prefill"):
            job.handoff = self.connector.claim(job.id, job.request.prompt, asked)

    def vet(self, job: SequenceGroup) -> None:
        """Decline a ticket that does not answer this request, which then runs as a local one."""
        if job.handoff and not _answers(job.handoff, job):
            self.cancel(job.id)
            job.handoff = None

    def cancel(self, key: int) -> None:
        if self.connector:
            self.connector.cancel(key)

    def start_loads(self) -> bool:
        """Park the prompts at the head of the queue, and ask for their KV. Returns whether there were any."""
        started = False
        while self.connector and (parked := self._scheduler.park()):
            stem, spans = parked
            self._lease(stem.job.id, [span.blocks for span in spans])
            self.loading.add(stem.job.id)
            self.connector.load(stem.job.id, spans)
            started = True
        return started

    def export(self, choice: Sequence, both: FirstTokenPair) -> SampledToken:
        """Prefill has sampled a choice's T0. With the last of them, offer the prompt. Returns its own T0."""
        job = choice.job
        if both.masked.token == FAILED_TOKEN:  # only a stop can come next, as when a grammar is complete
            both = FirstTokenPair(both.allowed, both.allowed)
        job.first_tokens[choice.index] = both
        if self.connector and len(job.first_tokens) == job.params.n:
            spans = choice.cache.spans(job.length)
            handoff = Handoff([job.first_tokens[index] for index in range(job.params.n)], job.scores)
            self._lease(job.id, [span.blocks for span in spans])
            self._board.add(metrics.HOLDS)
            job.ticket = self.connector.hold(job.id, job.request.prompt, spans, handoff)
        return first_token(job, both)

    def account(self, event: TransferEvent) -> None:
        if isinstance(event, Landed | LoadFailed):
            if isinstance(event, LoadFailed) and event.key in self.loading:
                self._board.add(metrics.FAILED_LOADS)
            self.loading.discard(event.key)
        elif event.key not in self._leases:
            return  # a repeat
        elif isinstance(event, Quarantined):
            lease = self._leases[event.key]
            count = sum(len(blocks) for _, blocks in lease.blocks)
            self.quarantined += count - lease.quarantined
            lease.quarantined = count
        else:
            lease = self._leases.pop(event.key)
            self.quarantined -= lease.quarantined
            for pool, blocks in lease.blocks:
                pool.release(reversed(blocks))
            self._board.add(metrics.TRANSFER_BYTES, event.nbytes)
            if self._role == "kv_producer":
                self._board.add(metrics.HOLDS, -1)

    def _lease(self, key: int, blocks: list[list[int]]) -> None:
        lease = self._leases[key] = _Lease(list(zip(self._scheduler.memory.pools, blocks, strict=True)))
        for pool, held in lease.blocks:
            pool.lease(held)


def _answers(handoff: Handoff, job: SequenceGroup) -> bool:
    params = job.params
    if len(handoff.first_tokens) < params.n:
        return False
    if params.prompt_logprobs is not None:
        scores = handoff.prompt_logprobs
        if scores is None or len(scores) != job.length - 1:
            return False
        if scores and not _has(scores[0], params.prompt_logprobs):
            return False
    for choice in job.unfinished():
        if choice.tokens.output:
            continue  # resumed, so its T0 is long gone
        sampled = first_token(job, handoff.first_tokens[choice.index])
        if params.logprobs is not None and not _has(sampled.logprobs, params.logprobs):
            return False
        if choice.matcher and not choice.matcher.allows(sampled.token):
            return False
    return True


def _has(logprobs: Logprobs | None, alternatives: int) -> bool:
    return logprobs is not None and len(logprobs.top_ids) == alternatives
