"""A plan while it is being built, and then while it is in flight."""

from array import array
from typing import TYPE_CHECKING

from atomlike.protocol.plan import (
    PLACEHOLDER_TOKEN,
    BlockCopy,
    BlockTableUpdate,
    Plan,
    SamplingExtras,
    SamplingMetadata,
)

if TYPE_CHECKING:
    from atomlike.engine.sequence import Sequence


class ScheduledBatch:
    """The columns are those of `Plan`. The rest is what committing its result needs."""

    def __init__(self) -> None:
        self.sequences: list[Sequence] = []
        self.drafts: dict[int, list[int]] = {}  # by sequence index
        self.rows = 0
        self.prefill_rows = 0
        self.start_positions: list[int] = []
        self.query_lens: list[int] = []
        self.num_samples: list[int] = []
        self.token_ids = array("i")
        self.sampling_metadata: list[SamplingMetadata] = []
        self.block_table_updates: list[BlockTableUpdate] = []
        self.block_copies: list[BlockCopy] = []
        self.state_reads: list[int] = []
        self.state_writes: list[tuple[int, int]] = []
        self.extras: dict[int, SamplingExtras] = {}

    def add(self, sequence: "Sequence", count: int, samples: int) -> None:
        """Schedule the sequence's next `count` positions. The caller adds their ids to `tokens`."""
        self.sequences.append(sequence)
        self.start_positions.append(sequence.scheduled)
        self.query_lens.append(count)
        self.num_samples.append(samples)
        self.rows += count
        sequence.scheduled += count
        sequence.in_flight += 1

    def add_decodes(self, sequences: "list[Sequence]") -> None:
        """One row for each, from its newest token."""
        self.sequences += sequences
        self.start_positions += [s.scheduled for s in sequences]
        self.query_lens += [1] * len(sequences)
        self.num_samples += [1] * len(sequences)
        self.token_ids.fromlist(
            [s.tokens.output[-1] if s.scheduled < s.known else PLACEHOLDER_TOKEN for s in sequences]
        )
        self.rows += len(sequences)
        for sequence in sequences:
            sequence.scheduled += 1
            sequence.in_flight += 1

    def plan(self) -> Plan:
        return Plan(
            req_pool_indices=[sequence.lane for sequence in self.sequences],
            start_positions=self.start_positions,
            query_lens=self.query_lens,
            num_samples=self.num_samples,
            token_ids=self.token_ids.tobytes(),
            sampling_metadata=self.sampling_metadata,
            block_table_updates=self.block_table_updates,
            block_copies=self.block_copies,
            state_reads=self.state_reads,
            state_writes=self.state_writes,
            extras=self.extras,
        )
