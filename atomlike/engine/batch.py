"""A plan while it is being built, and then while it is in flight."""

from array import array
from typing import TYPE_CHECKING

from atomlike.protocol.plan import PENDING, BlockCopy, Extra, Plan, Seat, TableWrite

if TYPE_CHECKING:
    from atomlike.engine.sequence import Sequence


class Step:
    """The columns are those of `Plan`. The rest is what committing its result needs."""

    def __init__(self) -> None:
        self.sequences: list[Sequence] = []
        self.drafts: dict[int, list[int]] = {}  # by sequence index
        self.rows = 0
        self.prefill_rows = 0
        self.starts: list[int] = []
        self.counts: list[int] = []
        self.samples: list[int] = []
        self.tokens = array("i")
        self.seats: list[Seat] = []
        self.table_writes: list[TableWrite] = []
        self.copies: list[BlockCopy] = []
        self.state_reads: list[int] = []
        self.state_writes: list[tuple[int, int]] = []
        self.extras: dict[int, Extra] = {}

    def add(self, sequence: "Sequence", count: int, samples: int) -> None:
        """Schedule the sequence's next `count` positions. The caller adds their ids to `tokens`."""
        self.sequences.append(sequence)
        self.starts.append(sequence.scheduled)
        self.counts.append(count)
        self.samples.append(samples)
        self.rows += count
        sequence.scheduled += count
        sequence.in_flight += 1

    def add_decodes(self, sequences: "list[Sequence]") -> None:
        """One row for each, from its newest token."""
        self.sequences += sequences
        self.starts += [s.scheduled for s in sequences]
        self.counts += [1] * len(sequences)
        self.samples += [1] * len(sequences)
        self.tokens.fromlist([s.tokens.output[-1] if s.scheduled < s.known else PENDING for s in sequences])
        self.rows += len(sequences)
        for sequence in sequences:
            sequence.scheduled += 1
            sequence.in_flight += 1

    def plan(self) -> Plan:
        return Plan(
            lanes=[sequence.lane for sequence in self.sequences],
            starts=self.starts,
            counts=self.counts,
            samples=self.samples,
            tokens=self.tokens.tobytes(),
            seats=self.seats,
            table_writes=self.table_writes,
            copies=self.copies,
            state_reads=self.state_reads,
            state_writes=self.state_writes,
            extras=self.extras,
        )
