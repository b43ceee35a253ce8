"""Sums final hidden states for embeddings. `engine/pooling.py` turns the sums into an embedding."""

import torch
from torch import Tensor

# Each value is rounded to a multiple of one over this, which moves it by at most 3e-8. float64 adds such
# numbers exactly while their total is below 2**29, so the order of the additions cannot matter.
_GRID = 2.0**24
_CHUNK_ROWS = 256  # this many rows at a time are held as float64


def sum_rows(hidden: Tensor, logit_scale: float) -> Tensor:
    """[rows, hidden_size] -> float64 [hidden_size], without the `logit_scale` that the final norm applies."""
    factor = _GRID / logit_scale
    sums = [(chunk.double() * factor).round_().sum(0) for chunk in hidden.split(_CHUNK_ROWS)]
    return torch.stack(sums).sum(0) / _GRID
