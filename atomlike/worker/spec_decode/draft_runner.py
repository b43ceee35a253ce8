"""Runs a drafter after each step of the target model, without waiting for the device.

First the drafter's cache gets an entry for every row of the step. Then the sequences that the plan names
draft from their last kept row. Each pass is a function of `Ops`, so mono records it, and a GPU captures it,
as it does a decode step. In the shapes below, B is the number of sequences that draft.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from atomlike.layers.context import Caches
from atomlike.models.drafter import AutoregressiveDrafter, Drafter
from atomlike.mono.program import Program, bucket
from atomlike.ops.batch import ForwardBatch
from atomlike.ops.calls import Call
from atomlike.ops.ops import Ops
from atomlike.ops.record import record
from atomlike.protocol.plan import Plan
from atomlike.protocol.token_ids import ID_BYTES
from atomlike.worker.input_batch import InputBatch, LogitsIndices, ToDevice
from atomlike.worker.mono_runner import MonoRunner
from atomlike.worker.sampler import NUM_SAMPLE_SETTINGS
from atomlike.worker.sampler_output import SamplerOutput

# Runs every op of one pass for so many sequences, on whatever the inputs hold.
# Each result has a row for each sequence.
PaddedPass = Callable[[int, Ops], Sequence[Tensor]]


@dataclass(frozen=True)
class Anchors:
    """Where each drafting sequence stands: at its last kept row, and the token that was sampled there."""

    req_pool_indices: list[int]
    positions: list[int]  # of that row, if no draft of this step or of the one before it was rejected
    rewind: Tensor | None  # [B]: how far before `positions` the rows really are
    rows: Tensor  # [B]: in the step
    token_ids: Tensor  # [B]


class DraftRunner(ABC):
    def __init__(
        self,
        drafter: Drafter,
        ops: Ops,
        step_inputs: InputBatch,
        caches: Caches,
        to_device: ToDevice,
        rows_per_sequence: int,
    ) -> None:
        """`step_inputs` are the target's. A pass has `rows_per_sequence` rows for each sequence."""
        self._drafter, self._ops, self._caches, self._to_device = drafter, ops, caches, to_device
        self._step_inputs, self._rows_per_sequence = step_inputs, rows_per_sequence
        self._max_num_seqs = bucket(step_inputs.max_num_seqs)
        self._inputs = step_inputs.for_drafts(self._padded_rows(self._max_num_seqs), rows_per_sequence)
        self._next_ids = torch.zeros_like(step_inputs.input_ids)
        # The settings of greedy sampling. A draft is the drafter's likeliest token, at any temperature.
        self._greedy = torch.zeros(self._max_num_seqs, NUM_SAMPLE_SETTINGS, device=ops.device)
        self.graph_sizes = [1 << power for power in range(self._max_num_seqs.bit_length())]
        # If `padded_passes` have been captured, each of these replays one for a bucket, and returns that
        # many first rows.
        self.replays: list[Callable[[int, int], Sequence[Tensor]]] = []

    def run(self, plan: Plan, features: Tensor, output: SamplerOutput, mono: MonoRunner | None) -> None:
        """`features` is [T, feature_size], from the step that gave `output`. The drafts are added to that."""
        num_tokens = plan.num_tokens
        self._fill_next_ids(plan, output)
        if mono and output.mono:
            self._context_program(mono, bucket(num_tokens)).run(num_tokens)
        else:
            batch, next_ids = self._step_inputs.batch(plan, None), self._next_ids[:num_tokens]
            self._drafter.write_context(self._ops, batch, self._caches, features, next_ids)
        if plan.num_to_draft:
            on_mono = mono if mono and self._fits(mono, len(plan.num_to_draft)) else None
            anchors, count = self._anchors(plan, output), max(plan.num_to_draft.values())
            output.drafted = list(plan.num_to_draft)
            output.draft_token_ids, output.draft_confidences = self._draft(anchors, features, count, on_mono)

    def build_programs(self, mono: MonoRunner, num_tokens: int) -> None:
        """Builds what may follow a mono step of this bucket. Otherwise it is built on first use."""
        self._context_program(mono, num_tokens)
        if num_tokens <= self._max_num_seqs and self._fits(mono, num_tokens):
            self._draft_programs(mono, num_tokens)

    def context_calls(self, features: Tensor, next_ids: Tensor) -> list[Call]:
        """The calls that write the cache entries of a padded decode step with these results."""
        return record(self._ops, partial(self._write_padded_context, features, next_ids)).calls

    def example_calls(self) -> list[Call]:
        """The calls of a step in which one sequence drafts. None of them is run."""
        features = self._ops.empty(1, self._drafter.spec.feature_size)
        return self.context_calls(features, self._next_ids[:1]) + self.pass_calls(1)

    def pass_calls(self, num_seqs: int) -> list[Call]:
        return [
            call for each in self.padded_passes for call in record(self._ops, partial(each, num_seqs)).calls
        ]

    def fill_padding(self, num_seqs: int) -> None:
        """Writes inputs for `padded_passes` with which they change no cache."""
        self._inputs.fill_padding(self._padded_rows(num_seqs))

    @property
    @abstractmethod
    def padded_passes(self) -> Sequence[PaddedPass]:
        """One for each kind of pass."""

    @abstractmethod
    def _draft(
        self, anchors: Anchors, features: Tensor, count: int, mono: MonoRunner | None
    ) -> tuple[Tensor, Tensor | None]:
        """Returns int32 [B, count or more] drafts, and float32 confidences of that shape if there are any."""

    @abstractmethod
    def _draft_programs(self, mono: MonoRunner, num_seqs: int) -> Sequence[Program]:
        """`num_seqs` is a bucket."""

    def _padded_rows(self, num_seqs: int) -> int:
        return bucket(bucket(num_seqs) * self._rows_per_sequence)

    def _fits(self, mono: MonoRunner, num_seqs: int) -> bool:
        return self._padded_rows(num_seqs) <= mono.info.max_rows

    def _context_program(self, mono: MonoRunner, padded: int) -> Program:
        features, next_ids = mono.program(padded).outputs[-1], self._next_ids[:padded]
        return mono.recorded(("context", padded), partial(self._write_padded_context, features, next_ids))

    def _write_padded_context(self, features: Tensor, next_ids: Tensor, ops: Ops) -> Sequence[Tensor]:
        batch = self._step_inputs.padded_batch(len(features), 1)
        self._drafter.write_context(ops, batch, self._caches, features, next_ids)
        return ()

    def _fill_next_ids(self, plan: Plan, output: SamplerOutput) -> None:
        """A row that has sampled is followed by its sample, and any other by the prompt's next token."""
        if not isinstance(self._drafter, AutoregressiveDrafter):
            return
        num_tokens = plan.num_tokens
        if plan.query_lens == plan.num_samples:
            self._next_ids[:num_tokens] = output.sampled()[:num_tokens]
            return
        self._next_ids[:num_tokens] = self._step_inputs.input_ids[1 : num_tokens + 1]
        if rows := LogitsIndices(plan).sampled:
            self._next_ids[self._to_device(np.array(rows))] = output.sampled()[: len(rows)]
        if plan.next_token_ids:
            last_rows = np.cumsum(plan.query_lens)[list(plan.next_token_ids)] - 1
            token_ids = np.array(list(plan.next_token_ids.values()), np.int32)
            self._next_ids[self._to_device(last_rows)] = self._to_device(token_ids)

    def _anchors(self, plan: Plan, output: SamplerOutput) -> Anchors:
        chosen = list(plan.num_to_draft)
        last = np.cumsum([plan.query_lens, plan.num_samples], axis=1)[:, chosen] - 1
        sequences, rows, samples = self._to_device(np.vstack((chosen, last)))
        rewind = None if self._step_inputs.rewound is None else self._step_inputs.rewound[sequences]
        if output.num_rejected is not None:
            rejected = output.num_rejected[sequences]
            rows, samples = rows - rejected, samples - rejected
            rewind = rejected if rewind is None else rewind + rejected
        return Anchors(
            [plan.req_pool_indices[i] for i in chosen],
            [plan.start_positions[i] + plan.query_lens[i] - 1 for i in chosen],
            rewind,
            rows,
            output.sampled()[samples],
        )

    def _fill_pass(self, anchors: Anchors, offset: int, padded: bool) -> Callable[[], ForwardBatch]:
        """Writes a pass's inputs, except for its ids. Its rows begin `offset` positions after the anchors'.

        Returns a function that gives them as a batch without padding.
        """
        num_seqs, width = len(anchors.positions), self._rows_per_sequence
        plan = Plan(
            req_pool_indices=anchors.req_pool_indices,
            start_positions=[position + offset for position in anchors.positions],
            query_lens=[width] * num_seqs,
            num_samples=[width] * num_seqs,
            token_ids=bytes(num_seqs * width * ID_BYTES),
        )
        self._inputs.fill(plan, self._padded_rows(num_seqs) if padded else 0)
        if anchors.rewind is not None:
            self._inputs.rewind(plan, anchors.rewind)
        return partial(self._inputs.batch, plan, None)
