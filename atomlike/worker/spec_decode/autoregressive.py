"""MTP and EAGLE3 make one pass for each draft. The first pass repeats the anchor's own cache entry.

If later passes reuse something of the first, as GLM-5.2's do its selection, they are a second kind of pass.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from atomlike.layers.context import Caches
from atomlike.models.decoder import empty_tensors
from atomlike.models.drafter import AutoregressiveDrafter
from atomlike.mono.program import Program, bucket
from atomlike.ops.batch import ForwardBatch
from atomlike.ops.ops import Ops
from atomlike.worker.input_batch import InputBatch, ToDevice
from atomlike.worker.mono_runner import MonoRunner
from atomlike.worker.spec_decode.draft_runner import Anchors, DraftRunner, PaddedPass


class AutoregressiveDraftRunner(DraftRunner):
    _drafter: AutoregressiveDrafter

    def __init__(
        self,
        drafter: AutoregressiveDrafter,
        ops: Ops,
        step_inputs: InputBatch,
        caches: Caches,
        to_device: ToDevice,
    ) -> None:
        super().__init__(drafter, ops, step_inputs, caches, to_device, rows_per_sequence=1)
        self._features = ops.empty(self._max_num_seqs, drafter.spec.feature_size).zero_()
        self._reused = [each.zero_() for each in empty_tensors(ops, drafter.spec.reused, self._max_num_seqs)]

    def _draft(
        self, anchors: Anchors, features: Tensor, count: int, mono: MonoRunner | None
    ) -> tuple[Tensor, None]:
        num_seqs, features, token_ids = len(anchors.positions), features[anchors.rows], [anchors.token_ids]
        for offset in range(count):
            batch = self._fill_pass(anchors, offset, padded=bool(mono or self.replays))
            self._inputs.input_ids[:num_seqs], self._features[:num_seqs] = token_ids[-1], features
            reuses = bool(offset and self._reused)
            if mono:
                outputs: Sequence[Tensor] = self._draft_programs(mono, bucket(num_seqs))[reuses].run(num_seqs)
            elif self.replays:
                outputs = self.replays[reuses](bucket(num_seqs), num_seqs)
            else:
                outputs = self._pass(reuses, batch(), self._ops)
            drawn, features, *made = outputs
            for kept, tensor in zip(self._reused, made, strict=False):
                kept[:num_seqs] = tensor
            token_ids.append(self._drafter.target_ids[drawn])
        return torch.stack(token_ids[1:], dim=1), None

    def _draft_programs(self, mono: MonoRunner, num_seqs: int) -> Sequence[Program]:
        passes = enumerate(self.padded_passes)
        return [mono.recorded((f"draft {kind}", num_seqs), partial(each, num_seqs)) for kind, each in passes]

    @property
    def padded_passes(self) -> Sequence[PaddedPass]:
        return [partial(self._padded_pass, reuses) for reuses in ([False, True] if self._reused else [False])]

    def _padded_pass(self, reuses: bool, num_seqs: int, ops: Ops) -> Sequence[Tensor]:
        return self._pass(reuses, self._inputs.padded_batch(num_seqs, 1), ops)

    def _pass(self, reuses: bool, batch: ForwardBatch, ops: Ops) -> Sequence[Tensor]:
        num_seqs = len(batch.input_ids)
        reused = [each[:num_seqs] for each in self._reused] if reuses else []
        logits, *passed_on = self._drafter.draft(ops, batch, self._caches, self._features[:num_seqs], reused)
        return ops.sample(logits, self._greedy[:num_seqs]), *passed_on
