"""A request inside the engine, and the state machine of each of its choices."""

import secrets
from enum import Enum, auto
from typing import Any

from atomlike.engine.batch import ScheduledBatch
from atomlike.engine.kv_cache.manager import KVCacheBlocks
from atomlike.engine.kv_cache.tokens import SequenceTokens
from atomlike.engine.structured_output.grammar import Matcher
from atomlike.protocol.engine_messages import AddRequest, EngineCoreOutput
from atomlike.protocol.executor import WorkerInfo, context_length
from atomlike.protocol.kv_connector import FirstTokenPair, Handoff
from atomlike.protocol.plan import Logprobs, SamplingExtras, SamplingMetadata
from atomlike.protocol.sampling import GREEDY_BELOW
from atomlike.protocol.token_ids import ID_BYTES

PARENT = -1  # the index of a sequence that computes or loads the prompt for all of a request's choices


class SequenceStatus(Enum):
    NEW = auto()  # waits for its grammar or its stem
    WAITING = auto()  # queued, with no blocks
    PARKED = auto()  # a transfer is filling its blocks
    READY = auto()  # has blocks, but no lane
    RUNNING = auto()
    FINISHED = auto()  # keeps its blocks and lane until its last plan in flight is back


_MOVES = {
    SequenceStatus.NEW: {SequenceStatus.WAITING, SequenceStatus.READY, SequenceStatus.FINISHED},
    SequenceStatus.WAITING: {SequenceStatus.RUNNING, SequenceStatus.PARKED, SequenceStatus.FINISHED},
    SequenceStatus.PARKED: {SequenceStatus.FINISHED},
    SequenceStatus.READY: {SequenceStatus.RUNNING, SequenceStatus.WAITING, SequenceStatus.FINISHED},
    SequenceStatus.RUNNING: {SequenceStatus.WAITING, SequenceStatus.FINISHED},
    SequenceStatus.FINISHED: set(),
}


class SequenceGroup:
    """What a request's choices share."""

    def __init__(self, add: AddRequest, info: WorkerInfo, stride: int) -> None:
        self.id = add.id
        self.arrived = add.arrived
        self.request = request = add.request
        self.params = params = request.params
        self.stride = stride
        self.length = len(request.prompt) // ID_BYTES
        self.seed = secrets.randbits(64) if params.seed is None else params.seed % 2**64
        self.exports = bool((request.kv_transfer_params or {}).get("do_remote_decode"))
        wanted = int(params.max_tokens != 0) if self.exports else params.max_tokens
        self.limit = context_length(info) if wanted is None else self.length + wanted  # on a choice's length
        self.stops = request.stop_ids(info.eos_token_ids)
        self.penalized = (
            params.repetition_penalty != 1 or params.presence_penalty != 0 or params.frequency_penalty != 0
        )
        self.cached_tokens: int | None = None  # set when the prompt first gets blocks
        self.scores: list[Logprobs] | None = None if params.prompt_logprobs is None else []
        self.answered = False  # a token has gone out
        self.stem: Sequence | None = None
        self.choices = [Sequence(self, index) for index in range(params.n)]
        self.open = params.n  # choices not yet finished
        self.first_tokens: dict[int, FirstTokenPair] = {}  # prefill: by choice
        self.ticket: dict[str, Any] | None = None  # prefill: the reply's kv_transfer_params
        self.handoff: Handoff | None = None  # decode: set while the prompt is expected from prefill
        self.landed_at: float | None = None

    @property
    def scoring(self) -> bool:
        """Whether some of the prompt's logprobs are still to be computed."""
        return self.scores is not None and len(self.scores) < self.length - 1

    def unfinished(self) -> list["Sequence"]:
        return [choice for choice in self.choices if choice.state is not SequenceStatus.FINISHED]


class Sequence:
    """There are no phases, only counts of positions: `committed <= scheduled`, and both catch up with
    `known`. `scheduled` passes `known` by drafts, or by a token that is still being sampled."""

    __slots__ = (
        "cache", "committed", "drafts", "in_flight", "index", "job", "known", "lane", "last_sent_at",
        "matcher", "prefill_end", "room", "runs_ahead", "scheduled", "seated", "state", "tokens", "unsent",
    )  # fmt: skip

    cache: KVCacheBlocks  # in PARKED, READY and RUNNING

    def __init__(self, job: SequenceGroup, index: int) -> None:
        self.job = job
        self.index = index
        self.state = SequenceStatus.NEW
        self.tokens = SequenceTokens(job.request.prompt, job.request.cache_salt, job.stride)
        self.known = job.length
        self.scheduled = 0
        self.committed = 0
        self.in_flight = 0  # plans
        self.lane = -1
        self.seated = False  # the workers have its Seat
        self.prefill_end = 0  # positions below this are prompt, or output that is being recomputed
        self.room = 0  # a position below this needs nothing in a plan but its row
        self.runs_ahead = False  # may be scheduled before its last token is known
        self.drafts: list[int] = []
        self.matcher: Matcher | None = None
        self.unsent: EngineCoreOutput | None = None
        self.last_sent_at: float | None = None

    def move(self, state: SequenceStatus) -> None:
        assert state in _MOVES[self.state], f"{self.state.name} cannot become {state.name}"
        self.state = state

    @property
    def plain(self) -> bool:
        """Whether sampling can do without the tokens so far."""
        return self.matcher is None and not self.job.penalized

    def describe(self, step: ScheduledBatch) -> None:
        """Add what the workers do not yet know about its settings and blocks."""
        if not self.seated:
            step.sampling_metadata.append(self._seat())
            self.seated = True
        for pages in self.cache.pages:
            pages.describe(self.lane, step)
        self.room = self.cache.room if self.plain else 0

    def grow(self, step: ScheduledBatch) -> bool:
        """Make room for one more position of a seated sequence, if no pool is empty."""
        cache = self.cache
        if cache.states and not cache.states.pool.available:
            return False
        for pages in cache.pages:
            if not pages.pool.available:
                return False
        for pages in cache.pages:
            if pages.room == self.room:
                pages.grow(self.lane, step)
        self.room = cache.room
        return True

    def _seat(self) -> SamplingMetadata:
        job, params = self.job, self.job.params
        if self.index == PARENT:
            return SamplingMetadata(req_pool_idx=self.lane, prompt_len=job.length)
        return SamplingMetadata(
            req_pool_idx=self.lane,
            prompt_len=job.length,
            temperature=params.temperature if params.temperature >= GREEDY_BELOW else 0.0,
            top_k=max(params.top_k, 0),
            top_p=params.top_p,
            min_p=params.min_p,
            repetition_penalty=params.repetition_penalty,
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            logit_bias=dict(params.logit_bias or {}),
            seed=job.seed,
            choice=self.index,
            stop_ids=tuple(sorted(job.stops)),
            # A grammar's masks carry min_tokens themselves, since it must yield when the grammar ends.
            stops_allowed_from=0 if self.matcher else job.length + params.min_tokens,
            logprobs=params.logprobs,
        )

    def extra(self, start: int, end: int, samples: int, drafts: bytes) -> SamplingExtras | None:
        """What a step over positions `start` to `end` needs beyond its rows."""
        job = self.job
        targets = job.request.prompt[(start + 1) * ID_BYTES : (end + 1) * ID_BYTES] if job.scoring else b""
        if not targets and (not samples or (self.plain and not job.exports)):
            return None
        return SamplingExtras(
            token_history=self.tokens.packed(0, self.known) + drafts if samples and job.penalized else None,
            grammar_bitmasks=self.matcher.masks(self.drafts[: samples - 1])
            if samples and self.matcher
            else None,
            prompt_logprob_ids=targets or None,
            num_prompt_logprobs=job.params.prompt_logprobs or 0,
            first_token_pair=bool(samples) and job.exports,
        )
