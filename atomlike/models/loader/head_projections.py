"""Loads this rank's heads of the projections and vectors that every kind of attention has."""

from dataclasses import replace

import torch
from torch import Tensor

from atomlike.layers.context import Heads
from atomlike.layers.linear import LinearLayer, MergedLinearLayer
from atomlike.models.loader.stored_matrix import Projection
from atomlike.models.loader.weight_reader import WeightReader


def input_projection(
    reader: WeightReader, query_apart: bool, q: Projection, *rest: Projection
) -> MergedLinearLayer:
    merges = [(q,), rest] if query_apart else [(q, *rest)]
    return MergedLinearLayer(sum((reader.merged_column_parallel(*each).matmuls for each in merges), ()))


def open_heads(
    reader: WeightReader, module: str, heads: Heads, head_dim: int, in_features: int = 0, bias: bool = False
) -> Projection:
    """Opens this rank's heads of a column-parallel projection. `in_features` defaults to hidden_size."""
    whole = reader.open(module, heads.total * head_dim, in_features or reader.hidden_size, bias)
    return whole.outputs(heads.features(head_dim))


def output_projection(
    reader: WeightReader,
    module: str,
    heads: Heads,
    head_dim: int,
    bias: bool = False,
    input_scale: float = 1.0,
) -> LinearLayer:
    """Loads the row-parallel projection from this rank's heads to the hidden state."""
    whole = reader.open(module, reader.hidden_size, heads.total * head_dim, bias)
    return reader.row_parallel(replace(whole, factor=input_scale), heads.features(head_dim))


def per_head(reader: WeightReader, name: str, heads: Heads, size: int = 1) -> Tensor:
    """Returns this rank's part, [heads.count, size], of a tensor that has `size` values for each head."""
    return heads.split(reader.source.tensor(name, (heads.total * size,))[heads.features(size)])


def head_rows(heads: Heads, head_dim: int, features: Tensor) -> Tensor:
    """Returns the indices of the weight rows that hold `features` of each of this rank's heads."""
    return (torch.arange(heads.first, heads.first + heads.count)[:, None] * head_dim + features).flatten()
