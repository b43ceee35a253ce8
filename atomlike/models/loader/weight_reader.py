"""Takes a rank's part of each weight from a source, converts it, and places it on the device."""

import math
import mmap
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Literal

import torch
from torch import Tensor

from atomlike.errors import ConfigError
from atomlike.layers.context import Heads, Rotary
from atomlike.layers.linear import LinearLayer, MergedLinearLayer, RMSNormLayer
from atomlike.models.loader.checkpoint import Checkpoint
from atomlike.models.loader.weight_sources import MadeUp, Source, Stored
from atomlike.models.loader.weight_transforms import (
    fill,
    format_of,
    is_mxfp4,
    quantized,
    select,
    take_columns,
)
from atomlike.models.rope import Rope
from atomlike.models.shard import Shard
from atomlike.ops.ops import Ops
from atomlike.ops.weights import MXFP4_GROUP, Weight

# How a decoded token uses a weight: all of it, the chosen experts' part, or a single row.
Use = Literal["dense", "experts", "lookup"]
_ONLINE = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}  # by --quantization


class Reader:
    """`open` gives a projection that still lies in the source. `linear`, `fused` and `summed` place it."""

    def __init__(self, checkpoint: Checkpoint, ops: Ops, shard: Shard) -> None:
        self.spec, self.shard, self.ops = checkpoint.spec, shard, ops
        self.hidden = self.spec.hidden_size
        self.dtype: torch.dtype = getattr(torch, checkpoint.dtype)
        self.bytes: Counter[Use] = Counter()
        self.rotaries: dict[Rope, Rotary] = {}
        self._online = _ONLINE.get(checkpoint.quantization or "")
        self._meta = ops.device.type == "meta"
        # Reused, since fresh pages are slow; mapped, since the heap would keep it resident afterwards.
        self._scratch = torch.empty(0, dtype=torch.uint8)
        self.source: Source
        if checkpoint.tensors is None:
            self.source = MadeUp(self.spec.quantization, self.spec.norm_offset, self._meta)
        else:
            self.source = Stored(checkpoint.tensors, self.spec.quantization, self._meta)

    def heads(self, total: int) -> Heads:
        return Heads(*self.shard.heads(total))

    def features(self, weight: Weight) -> slice:
        """This rank's run of a matrix's inputs."""
        return self.shard.features(weight.k, MXFP4_GROUP if is_mxfp4(weight) else 1)

    def open(self, module: str, n: int, k: int, bias: bool = False, *, exact: bool = False) -> LinearLayer:
        weight = self.source.matrix(module, (n, k), exact=exact)
        return LinearLayer(weight, self.source.bias(module, (n,)) if bias else None)

    def linear(self, opened: LinearLayer) -> LinearLayer:
        return self._placed(self.converted(opened))

    def router(self, opened: LinearLayer) -> LinearLayer:
        """Rounding a router changes which experts run, so it stays as exact as the activations are."""
        if opened.weight.data.dtype == self.ops.dtype:
            return self._placed(opened)
        return self._placed(replace(opened, weight=self.convert(opened.weight, exact=True)))

    def fused(self, *opened: LinearLayer) -> MergedLinearLayer:
        runs = groupby(map(self.converted, opened), lambda part: format_of(part.weight))
        products = []
        for parts in (list(run) for _, run in runs):
            whole = self._room(parts)
            fill(whole, parts)
            products.append((self._placed(whole), tuple(part.weight.n for part in parts)))
        return MergedLinearLayer(tuple(products))

    def summed(self, opened: LinearLayer, columns: slice) -> LinearLayer:
        """A projection of this rank's inputs, whose results the ranks add up."""
        return self._placed(self.inputs(opened, columns))

    def inputs(self, opened: LinearLayer, columns: slice) -> LinearLayer:
        """Convert some columns. Whole rows are quantized, so the values do not depend on the layout."""
        weight = self.convert(opened.weight) if self._online else opened.weight
        weight = take_columns(weight, columns, self.ops.dtype)
        if opened.weight.scale is None:
            weight = self.convert(weight)
        return LinearLayer(weight, opened.bias if columns.start == 0 else None)

    def stacked(self, count: int, read: Callable[[int], Sequence[LinearLayer]]) -> LinearLayer:
        """Experts, read one at a time. `read(i)` gives converted projections, whose rows are joined."""
        first = read(0)
        stack = self._room(first, count)
        only_shapes = self._meta and isinstance(self.source, MadeUp)
        for index in range(0 if only_shapes else count):
            parts = read(index) if index else first
            if any(format_of(part.weight) != format_of(stack.weight) for part in parts):
                raise ConfigError("the experts of a layer are stored in several formats; supported: one")
            fill(select(stack, index), parts)
        return self._placed(stack, "experts")

    def converted(self, opened: LinearLayer) -> LinearLayer:
        return replace(opened, weight=self.convert(opened.weight))

    def convert(self, weight: Weight, *, exact: bool = False) -> Weight:
        if weight.scale is not None:
            return weight
        if self._online and not exact:
            return quantized(weight.data, self._online)
        return Weight.plain(weight.data.to(self.dtype))

    def place(self, weight: Weight, use: Use = "dense") -> Weight:
        """The result has memory of its own, where `weight` may lie in a mapped file or the scratch space."""
        data = weight.data.to(self.ops.device).contiguous()
        scale = None if weight.scale is None else weight.scale.to(self.ops.device, copy=True).contiguous()
        placed = self.ops.pack(replace(weight, data=data, scale=scale))
        if placed.data is weight.data and placed.data.is_cpu:
            placed = replace(placed, data=data.clone())
        self.bytes[use] += placed.nbytes
        return placed

    def vector(self, values: Tensor) -> Tensor:
        placed = values.to(self.ops.device, torch.float32, copy=True).contiguous()
        self.bytes["dense"] += placed.nbytes
        return placed

    def norm(
        self, module: str, width: int, *, eps: float = 0.0, plain: bool = False, gain: float = 1.0
    ) -> RMSNormLayer:
        """A `plain` norm's weight is used as stored, whatever the model's `norm_offset`."""
        weight = self.source.tensor(f"{module}.weight", (width,))
        if not self._meta:
            weight = (weight.float() + (0.0 if plain else self.spec.norm_offset)) * gain
        return RMSNormLayer(self.vector(weight), eps or self.spec.eps)

    def rotary(self, rope: Rope | None) -> Rotary | None:
        if rope is None:
            return None
        if rope not in self.rotaries:
            pairs = len(rope.stretch)  # float32, as models were trained: at long range the rounding shows
            frequencies = 1.0 / rope.theta ** (torch.arange(pairs) / pairs) * torch.tensor(rope.stretch)
            self.rotaries[rope] = Rotary(self.vector(frequencies), rope.scale)
        return self.rotaries[rope]

    def _placed(self, linear: LinearLayer, use: Use = "dense") -> LinearLayer:
        return LinearLayer(
            self.place(linear.weight, use), None if linear.bias is None else self.vector(linear.bias)
        )

    def _room(self, parts: Sequence[LinearLayer], *stack: int) -> LinearLayer:
        """Space for the rows of all `parts`, which on a CPU lasts only until the next call."""
        like, device = parts[0].weight, self.ops.device
        n = sum(part.weight.n for part in parts)
        shape = (*stack, n, like.data.shape[1])
        if device.type == "cpu":
            size = math.prod(shape) * like.data.element_size()
            if size > len(self._scratch):
                self._scratch = torch.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), dtype=torch.uint8)
            data = self._scratch[:size].view(like.data.dtype).view(shape)
        else:
            data = like.data.new_empty(shape, device=device)
        scale = (
            None
            if like.scale is None
            else like.scale.new_empty(*stack, n, like.scale.shape[1], device=device)
        )
        bias = torch.zeros(*stack, n, device=device) if any(part.bias is not None for part in parts) else None
        return LinearLayer(replace(like, data=data, n=n, scale=scale), bias)
