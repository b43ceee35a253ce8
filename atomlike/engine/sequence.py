"""A request inside the engine, and the state of each of its choices.

A sequence's token counters are written only in this module. Everything else calls its methods.
"""

import secrets
from array import array
from enum import Enum, auto
from typing import Any

from atomlike.engine.kv_cache.manager import KVCacheBlocks
from atomlike.engine.kv_cache.state_blocks import commit_decodes
from atomlike.engine.kv_cache.tokens import SequenceTokens
from atomlike.engine.pooling import Pooler
from atomlike.engine.structured_output.grammar import GrammarMatcher
from atomlike.protocol.engine_messages import AddRequest, EngineCoreOutput, FinishReason
from atomlike.protocol.executor import WorkerInfo, context_length
from atomlike.protocol.kv_connector import FirstTokenPair, Handoff
from atomlike.protocol.plan import LogitBias, Logprobs
from atomlike.protocol.token_ids import count_ids

# The index of a parent sequence. It computes or loads a request's prompt once, and the choices fork from it.
PARENT = -1


class SequenceStatus(Enum):
    NEW = auto()  # waits for its grammar to compile, or for its parent to have the prompt
    WAITING = auto()  # is in the queue, and has no blocks
    WAITING_FOR_REMOTE_KVS = auto()  # a KV transfer, or a load from a tier, is filling its blocks
    READY = auto()  # has its blocks from its parent or from a tier, but no request-pool index yet
    RUNNING = auto()
    FINISHED = auto()  # keeps its blocks and its index until the last plan that includes it is back


_TRANSITIONS = {
    SequenceStatus.NEW: {SequenceStatus.WAITING, SequenceStatus.READY},
    SequenceStatus.WAITING: {SequenceStatus.RUNNING, SequenceStatus.WAITING_FOR_REMOTE_KVS},
    SequenceStatus.WAITING_FOR_REMOTE_KVS: {SequenceStatus.READY, SequenceStatus.WAITING},
    SequenceStatus.READY: {SequenceStatus.RUNNING, SequenceStatus.WAITING},
    SequenceStatus.RUNNING: {SequenceStatus.WAITING},
}  # Each of these can also become FINISHED.


class SequenceGroup:
    """One request: what its `n` choices share."""

    def __init__(
        self, command: AddRequest, info: WorkerInfo, hash_block_size: int, hash_lookahead: int
    ) -> None:
        self.id = command.id
        self.arrival_time = command.arrival_time
        self.request = request = command.request
        self.params = params = request.params
        self.hash_block_size, self.hash_lookahead = hash_block_size, hash_lookahead
        self.prompt_len = count_ids(request.prompt)
        self.seed = secrets.randbits(64) if params.seed is None else params.seed % 2**64
        # If so, this server only computes the prompt and the first token, and a decode server does the rest.
        self.do_remote_decode = bool((request.kv_transfer_params or {}).get("do_remote_decode"))
        max_tokens = int(params.max_tokens != 0) if self.do_remote_decode else params.max_tokens
        self.pooler: Pooler | None = None
        if request.pooling:
            self.pooler, max_tokens = Pooler(request.pooling, self.prompt_len), 0
        self.max_len = context_length(info) if max_tokens is None else self.prompt_len + max_tokens
        self.stop_ids = request.stop_ids(info.eos_token_ids)
        # These are packed once, for all the choices.
        self.packed_stop_ids = array("i", [i for i in self.stop_ids if i < info.vocab_size]).tobytes()
        self.logit_bias = LogitBias.pack(params.logit_bias) if params.logit_bias else None
        # If so, each plan carries all of a choice's tokens to the sampler. Penalties and bad words need that.
        self.needs_token_history = (
            params.repetition_penalty != 1
            or params.presence_penalty != 0
            or params.frequency_penalty != 0
            or bool(request.token_masks and request.token_masks.lookback)
        )
        self.num_cached_tokens: int | None = None  # the prefix hit; set when the prompt first gets blocks
        self.prompt_logprobs: list[Logprobs] | None = None if params.prompt_logprobs is None else []
        self.has_left_queue = False
        self.has_been_scheduled = False
        self.prompt_logprobs_sent = False
        self.first_token_sent = False
        self.parent: Sequence | None = None
        self.choices = [Sequence(self, index) for index in range(params.n)]
        self.num_unfinished = params.n
        # On a prefill server.
        self.first_tokens: dict[int, FirstTokenPair] = {}  # by choice
        self.ticket: dict[str, Any] | None = None  # the reply's kv_transfer_params
        # On a decode server.
        self.handoff: Handoff | None = None  # set for as long as the prompt's KV is expected from prefill
        self.landed_at: float | None = None
        self.num_cached_at_prefill: int | None = None  # prefill's prefix hit, if the request has a ticket

    @property
    def num_uncomputed_tokens(self) -> int:
        """The prompt tokens that no server computed for this request, which a reply calls `cached_tokens`."""
        here, at_prefill = self.num_cached_tokens or 0, self.num_cached_at_prefill
        if at_prefill is None:
            return here
        return min(here, at_prefill) if self.landed_at is None else min(at_prefill, self.prompt_len)

    @property
    def needs_prompt_logprobs(self) -> bool:
        """Whether some of the prompt's logprobs are still to be computed."""
        return self.prompt_logprobs is not None and len(self.prompt_logprobs) < self.prompt_len - 1

    def record_prefix_hit(self, length: int) -> None:
        """Only the first counts. A later one is of another choice, or follows a preemption."""
        if self.num_cached_tokens is None:
            self.num_cached_tokens = min(length, self.prompt_len)

    def unfinished(self) -> list["Sequence"]:
        return [choice for choice in self.choices if choice.status is not SequenceStatus.FINISHED]


class Sequence:
    """One choice, or a parent. It has no prefill phase and no decode phase, only three counters.

    `num_tokens` counts the tokens that are known: the prompt, and the output so far.
    `num_planned_tokens` counts those that some plan has covered, whether it is back or still in flight.
    `num_computed_tokens` counts those whose KV is in the cache, so it is never more than the planned ones.

    Each step schedules `num_tokens - num_planned_tokens` rows, up to its budget. A prefix hit or a KV
    transfer raises the second number without computing anything. Draft tokens, and under async scheduling
    a token that is still being sampled, let the second number pass the first for a while.
    """

    __slots__ = (
        "blocks", "can_run_ahead", "deferred_output", "draft_token_ids", "fast_path_end", "index",
        "last_output_time", "matcher", "metadata_sent", "num_computed_tokens", "num_planned_tokens",
        "num_plans_in_flight", "num_tokens", "prefill_end", "prefill_start", "req_pool_idx", "seq_group",
        "status", "tokens", "turn",
    )  # fmt: skip

    blocks: KVCacheBlocks  # set by `start_from`, and deleted when the blocks are freed

    def __init__(self, seq_group: SequenceGroup, index: int, num_tokens: int | None = None) -> None:
        """`num_tokens` defaults to the whole prompt."""
        self.seq_group = seq_group
        self.index = index
        self.status = SequenceStatus.NEW
        request = seq_group.request
        self.tokens = SequenceTokens(
            request.prompt, request.cache_salt, seq_group.hash_block_size, seq_group.hash_lookahead
        )
        self.num_tokens = seq_group.prompt_len if num_tokens is None else num_tokens
        self.num_planned_tokens = 0
        self.num_computed_tokens = 0
        self.num_plans_in_flight = 0
        self.req_pool_idx = -1
        self.turn = 0  # how many sequences had left the queue before it, or its parent, last did
        self.metadata_sent = False  # whether the workers have its SamplingMetadata
        self.prefill_start = 0  # the tokens that it had in the cache when it began to run
        self.prefill_end = 0  # earlier positions are prompt, or output that is being recomputed
        self.fast_path_end = 0  # below this position, a decode needs no new block and no sampling extras
        self.can_run_ahead = False  # whether it may be scheduled before its last token is known
        self.draft_token_ids: list[int] = []
        self.matcher: GrammarMatcher | None = None
        self.deferred_output: EngineCoreOutput | None = None
        self.last_output_time: float | None = None

    def set_status(self, status: SequenceStatus) -> None:
        allowed = _TRANSITIONS.get(self.status)
        assert allowed is not None and (status is SequenceStatus.FINISHED or status in allowed), (
            f"{self.status.name} cannot become {status.name}"
        )
        self.status = status

    @property
    def samples(self) -> bool:
        """Whether a token is sampled after its last known one. A parent and an embedding only compute."""
        return self.index != PARENT and self.seq_group.pooler is None

    @property
    def max_prefix_hit(self) -> int:
        """The most tokens that it may take from the prefix cache, which yields no hidden states."""
        seq_group = self.seq_group
        if seq_group.pooler:
            return seq_group.pooler.next_position
        if seq_group.needs_prompt_logprobs:
            return len(seq_group.prompt_logprobs or ())
        return self.num_tokens - 1

    @property
    def depends_on_output(self) -> bool:
        """Whether sampling depends on the tokens so far, so that a step needs SamplingExtras."""
        return self.matcher is not None or self.seq_group.needs_token_history

    def append_tokens(self, token_ids: list[int]) -> tuple[int, FinishReason | None]:
        """Append output tokens until one ends the choice. Returns how many were taken, and why it ended."""
        seq_group, output, matcher = self.seq_group, self.tokens.output, self.matcher
        if self.num_tokens >= seq_group.max_len:  # max_tokens is 0
            return 0, "length"
        for taken, token in enumerate(token_ids, 1):
            output.append(token)
            self.num_tokens += 1
            if token in seq_group.stop_ids:
                return taken, "stop"
            if matcher and not matcher.advance(token):
                return taken, "error" if matcher.error else "stop"
            if self.num_tokens >= seq_group.max_len:
                return taken, "length"
        return len(token_ids), None

    def start_from(self, blocks: KVCacheBlocks, num_computed_tokens: int) -> None:
        """Take these blocks, which already hold the KV of that many tokens."""
        self.blocks = blocks
        self.num_planned_tokens = self.num_computed_tokens = num_computed_tokens

    def mark_planned(self, num_tokens: int) -> None:
        """A new plan covers that many more tokens."""
        self.num_planned_tokens += num_tokens
        self.num_plans_in_flight += 1

    def mark_computed(self, num_tokens: int, end: int) -> None:
        """A step or a transfer has written KV up to position `end`, and the first `num_tokens` are right.

        The rest belongs to rejected draft tokens. A plan in flight begins that much earlier than it says.
        """
        self.num_computed_tokens = num_tokens
        self.num_planned_tokens = max(self.num_planned_tokens - (end - num_tokens), num_tokens)
        blocks = self.blocks
        if num_tokens >= blocks.next_commit or blocks.states:
            blocks.commit(num_tokens, end, self.tokens)

    def follow(self, target: "Sequence") -> None:
        """For a draft model's copy of `target`: know the tokens that it knows."""
        self.tokens, self.num_tokens = target.tokens, target.num_tokens


# These run over every sequence of every step, so they avoid a call for each.


def mark_decodes_planned(sequences: list[Sequence]) -> None:
    """`mark_planned(1)` for each."""
    for sequence in sequences:
        sequence.num_planned_tokens += 1
        sequence.num_plans_in_flight += 1


def mark_plan_returned(sequences: list[Sequence]) -> None:
    for sequence in sequences:
        sequence.num_plans_in_flight -= 1


def not_plain(sequences: list[Sequence], last_token_ids: list[int], count: int) -> list[int]:
    """Each has decoded `count` tokens, of which only the last can be a stop token.

    Returns the indices of those for which there is more to do than to append the tokens and to send them.
    """
    finished = SequenceStatus.FINISHED
    return [
        index
        for index, sequence in enumerate(sequences)
        if sequence.status is finished
        or sequence.last_output_time is None
        or sequence.num_tokens + count >= sequence.seq_group.max_len
        or last_token_ids[index] in sequence.seq_group.stop_ids
        or sequence.seq_group.params.logprobs is not None
    ]


def append_plain_tokens(sequences: list[Sequence], token_ids: list[int]) -> None:
    """`append_tokens` of an equal share for each. The tokens must not end any of them."""
    count = len(token_ids) // len(sequences)
    for step in range(count):
        for sequence, token in zip(sequences, token_ids[step::count], strict=True):
            sequence.tokens.output.append(token)
            sequence.num_tokens += 1


def mark_decodes_computed(sequences: list[Sequence]) -> None:
    """`mark_computed` for each, of all its tokens but the last, which has just been sampled."""
    states = []
    for sequence in sequences:
        end = sequence.num_computed_tokens = sequence.num_tokens - 1
        if sequence.num_planned_tokens < end:
            sequence.num_planned_tokens = end
        blocks = sequence.blocks
        if end >= blocks.next_commit:
            blocks.commit(end, end, sequence.tokens)
        elif blocks.states:
            states.append(blocks.states)
    if states:
        commit_decodes(states)
