"""Finds how many of a step's drafts were right, without waiting for the device.

A sampled token depends only on its position and on the tokens before it. So the token sampled after a draft
is right as long as every draft so far equals the token that was sampled in its place.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from atomlike.protocol.plan import Plan
from atomlike.worker.input_batch import ToDevice


def count_rejected(plan: Plan, input_ids: Tensor, token_ids: Tensor, to_device: ToDevice) -> Tensor:
    """Returns int32 [B]: how many last rows of each sequence are void. `token_ids` are the sampled ones.

    Under forced acceptance, the drafts that count as accepted are written over the sampled tokens.
    """
    counts = _by_sequence(plan, plan.num_drafts)
    offsets = np.arange(counts.max(), dtype=np.int32)
    is_draft = offsets < counts[:, None]  # [B, most drafts], as are the next two
    draft_rows = ((np.cumsum(plan.query_lens) - counts)[:, None] + offsets) * is_draft
    sample_rows = ((np.cumsum(plan.num_samples) - counts - 1)[:, None] + offsets) * is_draft
    if plan.num_forced:
        forced = _by_sequence(plan, plan.num_forced)
        kept = offsets < forced[:, None]
        token_ids[to_device(sample_rows[kept])] = input_ids[to_device(draft_rows[kept])]
        return to_device(counts - forced)
    drafts, samples, mask = to_device(np.stack((draft_rows, sample_rows, is_draft)))
    is_accepted = ((input_ids[drafts] == token_ids[samples]) * mask).cumprod(1)
    return (mask - is_accepted).sum(1, dtype=torch.int32)


def _by_sequence(plan: Plan, values: dict[int, int]) -> NDArray[np.int32]:
    dense = np.zeros(len(plan.query_lens), np.int32)
    dense[list(values)] = list(values.values())
    return dense
