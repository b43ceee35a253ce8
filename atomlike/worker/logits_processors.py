"""The sampling options that change a row's logits before a token is drawn: penalties, bias and masks."""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from atomlike.protocol.plan import SamplingMetadata
from atomlike.protocol.token_ids import unpack_ids
from atomlike.protocol.token_masks import unpack_bitmask
from atomlike.worker.input_batch import ToDevice


class SamplingRow(NamedTuple):
    """All that decides the token of one row of logits."""

    metadata: SamplingMetadata
    position: int  # of the token that is to be sampled
    stops_masked: bool  # for min_tokens
    token_history: bytes | None  # packed ids; only penalties and bad words need them
    grammar_bitmask: bytes | None

    @property
    def needs_processing(self) -> bool:
        """`process_logits` is skipped unless this is true, so every option there needs a term here."""
        return bool(
            self.token_history
            or self.grammar_bitmask
            or (self.stops_masked and self.metadata.stop_ids)
            or self.metadata.logit_bias
            or self.metadata.token_masks
        )


def process_logits(logits: Tensor, row: SamplingRow, to_device: ToDevice) -> None:
    """Change one row's logits, float32 [vocab_size], in place and without waiting for the device."""
    metadata = row.metadata
    if row.token_history:
        # The history runs to the end of the step, so it includes any draft tokens that come after this row.
        _apply_penalties(logits, metadata, unpack_ids(row.token_history)[: row.position], to_device)
    if bias := metadata.logit_bias:
        biases = np.frombuffer(bias.biases, np.float32).copy()
        logits[to_device(unpack_ids(bias.token_ids).astype(np.int64))] += to_device(biases)
    if row.stops_masked and metadata.stop_ids:
        _ban(logits, metadata.stop_ids, to_device)
    if row.grammar_bitmask:
        _allow_only(logits, row.grammar_bitmask, to_device)
    if masks := metadata.token_masks:
        if masks.allowed:
            _allow_only(logits, masks.allowed, to_device)
        if banned := masks.banned_ids(row.token_history or b"", metadata.prompt_len, row.position):
            _ban(logits, banned, to_device)


def _ban(logits: Tensor, packed_ids: bytes, to_device: ToDevice) -> None:
    logits.index_fill_(0, to_device(unpack_ids(packed_ids).astype(np.int64)), -math.inf)


def _allow_only(logits: Tensor, bitmask: bytes, to_device: ToDevice) -> None:
    logits.masked_fill_(to_device(~unpack_bitmask(bitmask, len(logits))), -math.inf)


def _apply_penalties(
    logits: Tensor, metadata: SamplingMetadata, history: NDArray, to_device: ToDevice
) -> None:
    """The repetition penalty counts the prompt's tokens. The other two count only generated ones."""
    if (penalty := metadata.repetition_penalty) != 1:
        seen = to_device(np.flatnonzero(np.bincount(history)))
        values, limit = logits[seen], torch.finfo(torch.float32).max
        logits[seen] = torch.where(values > 0, values / penalty, values * penalty).clamp(-limit, limit)
    if metadata.presence_penalty or metadata.frequency_penalty:
        ids, counts = np.unique(history[metadata.prompt_len :], return_counts=True)
        cost = metadata.presence_penalty + metadata.frequency_penalty * counts
        logits[to_device(ids.astype(np.int64))] -= to_device(cost.astype(np.float32))
