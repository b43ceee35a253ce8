"""One step's sequences, while its plan is being built and then while it is in flight."""

from array import array
from functools import partial

from msgspec import Struct, field

from atomlike.engine.kv_cache.block_table import CacheUpdates
from atomlike.engine.sampling import sampling_metadata
from atomlike.engine.sequence import Sequence, mark_decodes_planned
from atomlike.protocol.plan import PLACEHOLDER_TOKEN, Plan, SamplingExtras, SamplingMetadata


class ScheduledBatch(Struct, eq=False):
    """The lists of a `Plan`, with what the engine needs in order to commit its result."""

    sequences: list[Sequence] = []
    started_at: float = 0.0  # when a speculator began to build it, by `time.perf_counter`
    num_tokens: int = 0
    num_prefill_tokens: int = 0
    max_steps: int = 1
    decodes: range = range(0)  # the indices of the sequences that `add_decodes` has added
    start_positions: list[int] = []
    query_lens: list[int] = []
    num_samples: list[int] = []
    token_ids: array = field(default_factory=partial(array, "i"))
    sampling_metadata: list[SamplingMetadata] = []
    extras: dict[int, SamplingExtras] = {}
    num_drafts: dict[int, int] = {}
    num_forced: dict[int, int] = {}
    num_to_draft: dict[int, int] = {}
    next_token_ids: dict[int, int] = {}
    cache_updates: CacheUpdates = field(default_factory=CacheUpdates)

    def add(
        self, sequence: Sequence, token_ids: array, num_samples: int, extras: SamplingExtras | None = None
    ) -> None:
        """Schedule the sequence's next tokens, and tell the workers of its new settings and blocks."""
        if extras:
            self.extras[len(self.sequences)] = extras
        self.sequences.append(sequence)
        self.start_positions.append(sequence.num_planned_tokens)
        self.query_lens.append(len(token_ids))
        self.num_samples.append(num_samples)
        self.token_ids += token_ids
        self.num_tokens += len(token_ids)
        sequence.mark_planned(len(token_ids))
        if not sequence.metadata_sent:
            self.sampling_metadata.append(sampling_metadata(sequence))
            sequence.metadata_sent = True
        sequence.blocks.write_updates(sequence.req_pool_idx, self.cache_updates)
        is_slow = sequence.depends_on_output or sequence.blocks.replayed_states
        sequence.fast_path_end = 0 if is_slow else sequence.blocks.capacity

    def add_decodes(self, sequences: list[Sequence]) -> None:
        """The fast path: one row for each sequence, which must need nothing but its newest token."""
        self.decodes = range(len(self.sequences), len(self.sequences) + len(sequences))
        self.sequences += sequences
        self.start_positions += [s.num_planned_tokens for s in sequences]
        self.query_lens += [1] * len(sequences)
        self.num_samples += [1] * len(sequences)
        self.token_ids.fromlist(
            [
                s.tokens.output[-1] if s.num_planned_tokens < s.num_tokens else PLACEHOLDER_TOKEN
                for s in sequences
            ]
        )
        self.num_tokens += len(sequences)
        mark_decodes_planned(sequences)

    def plan(self) -> Plan:
        updates = self.cache_updates
        return Plan(
            req_pool_indices=[sequence.req_pool_idx for sequence in self.sequences],
            start_positions=self.start_positions,
            query_lens=self.query_lens,
            num_samples=self.num_samples,
            token_ids=self.token_ids.tobytes(),
            sampling_metadata=self.sampling_metadata,
            block_table_updates=updates.block_table_updates,
            block_copies=updates.block_copies,
            state_reads=updates.state_reads,
            state_writes=updates.state_writes,
            state_replays=updates.state_replays,
            extras=self.extras,
            num_drafts=self.num_drafts,
            num_forced=self.num_forced,
            num_to_draft=self.num_to_draft,
            next_token_ids=self.next_token_ids,
            max_steps=self.max_steps,
        )
