"""DSpark makes one pass over a block of rows for each sequence, and then picks the drafts in order.

The block always has its full size, because every row's draft depends on it. In the shapes below, B is the
number of sequences that draft.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from atomlike.layers.context import Caches
from atomlike.models.drafter import DSpark
from atomlike.mono.program import Program, bucket
from atomlike.ops.ops import Ops
from atomlike.worker.input_batch import InputBatch, ToDevice
from atomlike.worker.mono_runner import MonoRunner
from atomlike.worker.spec_decode.draft_runner import Anchors, DraftRunner, PaddedPass


class BlockDraftRunner(DraftRunner):
    _drafter: DSpark

    def __init__(
        self,
        drafter: DSpark,
        ops: Ops,
        step_inputs: InputBatch,
        caches: Caches,
        to_device: ToDevice,
        num_drafts: int,
    ) -> None:
        super().__init__(drafter, ops, step_inputs, caches, to_device, rows_per_sequence=num_drafts)
        self._anchor_ids = ops.empty(self._max_num_seqs, dtype=torch.int32).zero_()

    def _draft(
        self, anchors: Anchors, features: Tensor, count: int, mono: MonoRunner | None
    ) -> tuple[Tensor, Tensor | None]:
        num_seqs, width = len(anchors.positions), self._rows_per_sequence
        batch = self._fill_pass(anchors, 1, padded=bool(mono or self.replays))
        input_ids = self._inputs.input_ids[: num_seqs * width].view(num_seqs, width)
        input_ids.fill_(self._drafter.spec.mask_token_id)
        input_ids[:, 0] = self._anchor_ids[:num_seqs] = anchors.token_ids
        if mono:
            block, pick = self._draft_programs(mono, bucket(num_seqs))
            block.run(num_seqs * width)
            picked: Sequence[Tensor] = pick.run(num_seqs)
        elif self.replays:
            picked = self.replays[0](bucket(num_seqs), num_seqs)
        else:
            picked = self._pick(num_seqs, self._drafter.block(self._ops, batch(), self._caches), self._ops)
        confidences = torch.cat(tuple(picked[width:]), dim=1).sigmoid() if picked[width:] else None
        return self._drafter.target_ids[torch.stack(tuple(picked[:width]), dim=1)], confidences

    def _draft_programs(self, mono: MonoRunner, num_seqs: int) -> Sequence[Program]:
        block = mono.recorded(("block", num_seqs), partial(self._padded_block, num_seqs))
        return block, mono.recorded(("pick", num_seqs), partial(self._pick, num_seqs, block.outputs))

    @property
    def padded_passes(self) -> Sequence[PaddedPass]:
        return [self._padded_pass]

    def _padded_pass(self, num_seqs: int, ops: Ops) -> Sequence[Tensor]:
        return self._pick(num_seqs, self._padded_block(num_seqs, ops), ops)

    def _padded_block(self, num_seqs: int, ops: Ops) -> Sequence[Tensor]:
        batch = self._inputs.padded_batch(self._padded_rows(num_seqs), self._rows_per_sequence)
        return self._drafter.block(ops, batch, self._caches)

    def _pick(self, num_seqs: int, block: Sequence[Tensor], ops: Ops) -> Sequence[Tensor]:
        """Returns each row's drafts, which are [B], and then the logits of any confidences, [B, 1] each."""
        width = self._rows_per_sequence
        logits, hidden = (x[: num_seqs * width].unflatten(0, (num_seqs, width)) for x in block)
        token_ids, confidences = [self._anchor_ids[:num_seqs]], []
        for row in range(width):
            refined, *confidence = self._drafter.refine(ops, logits[:, row], hidden[:, row], token_ids[-1])
            token_ids.append(ops.sample(refined, self._greedy[:num_seqs]))
            confidences += confidence
        return [*token_ids[1:], *confidences]
