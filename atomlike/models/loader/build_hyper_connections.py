"""Loads the weights by which a sublayer, or the LM head, reads a residual of several streams."""

from dataclasses import replace

from atomlike.layers.residual import PreNorm
from atomlike.models.loader.weight_reader import WeightReader
from atomlike.ops.calls import HyperConnection


def with_connection(reader: WeightReader, pre_norm: PreNorm, name: str, *, is_head: bool = False) -> PreNorm:
    """`name` begins the names of the three tensors. A model without hyper-connections has none."""
    if (spec := reader.spec.hyper_connections) is None:
        return pre_norm
    count = spec.num_streams
    size = count if is_head else count * (2 + count)
    shapes = {"fn": (size, count * reader.hidden_size), "scale": (1 if is_head else 3,), "base": (size,)}
    projection, scale, base = (
        reader.place_float32(reader.source.tensor(f"{name}_{part}", shape)) for part, shape in shapes.items()
    )
    return replace(
        pre_norm, connection=HyperConnection(projection, scale, base, spec.sinkhorn_iterations, spec.eps)
    )
