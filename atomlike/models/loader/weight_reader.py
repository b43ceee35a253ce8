"""Takes one rank's part of each weight from a source, converts it, and places it on the device.

A weight is [n, k]: it has a row for each of its n outputs and a column for each of its k inputs.
"""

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
from atomlike.layers.context import Heads, RotaryEmbedding
from atomlike.layers.linear import LinearLayer, MergedLinearLayer, RMSNormLayer
from atomlike.models.loader.checkpoint import Checkpoint
from atomlike.models.loader.weight_sources import DummyWeights, SafetensorsWeights, WeightSource
from atomlike.models.loader.weight_transforms import (
    concat_into,
    format_of,
    quantize_per_row,
    select_expert,
    take_columns,
)
from atomlike.models.rope import RopeSpec
from atomlike.models.shard import Shard
from atomlike.ops.formats import FP8, INT8
from atomlike.ops.ops import Ops
from atomlike.ops.weights import Weight

# How much of a weight is read to decode a token: all of it, the chosen experts' part, or a single row.
WeightUse = Literal["dense", "experts", "lookup"]
_ONLINE_FORMATS = {"int8": INT8, "fp8": FP8}  # by the value of --quantization


class WeightReader:
    """A projection is loaded in two steps.

    `open` returns a view of the source, which can be sliced at no cost. Then `linear`, `router`,
    `merged_column_parallel`, `row_parallel` or `stack_experts` converts it and copies it to the device.
    """

    def __init__(self, checkpoint: Checkpoint, ops: Ops, shard: Shard) -> None:
        self.spec, self.shard, self.ops = checkpoint.spec, shard, ops
        self.hidden_size = self.spec.hidden_size
        self.dtype: torch.dtype = getattr(torch, checkpoint.dtype)
        self.bytes_by_use: Counter[WeightUse] = Counter()
        self.rotaries: dict[RopeSpec, RotaryEmbedding] = {}
        self._placed: list[Weight | Tensor] = []
        self._online_format = _ONLINE_FORMATS.get(checkpoint.quantization or "")
        self._meta = ops.device.type == "meta"
        # This buffer is reused because touching fresh pages is slow. It comes from mmap because the heap
        # would keep it resident after loading.
        self._scratch = torch.empty(0, dtype=torch.uint8)
        self.source: WeightSource
        if checkpoint.tensors is None:
            self.source = DummyWeights(self.spec.quantization, self.spec.norm_offset, self._meta)
        else:
            self.source = SafetensorsWeights(checkpoint.tensors, self.spec.quantization, self._meta)

    def take_placed(self) -> list[Weight | Tensor]:
        """Returns the checkpoint's weights that have been placed since the last call, in order."""
        placed, self._placed = self._placed, []
        return placed

    def heads(self, total: int) -> Heads:
        return Heads(*self.shard.heads(total))

    def local_inputs(self, weight: Weight) -> slice:
        """Returns this rank's slice of the inputs of a row-parallel weight."""
        return self.shard.aligned_slice(weight.k, weight.format.group or 1)

    def open(
        self, module: str, n: int, k: int, bias: bool = False, *, unquantized: bool = False
    ) -> LinearLayer:
        """`unquantized` marks a module that quantized checkpoints leave alone, as dummy weights then do."""
        weight = self.source.matrix(module, (n, k), unquantized=unquantized)
        return LinearLayer(weight, self.source.bias(module, (n,)) if bias else None)

    def linear(self, opened: LinearLayer) -> LinearLayer:
        """Loads a projection that is replicated, or whose outputs have already been sliced."""
        return self._place_linear(self.convert_linear(opened))

    def router(self, opened: LinearLayer) -> LinearLayer:
        """Loads a router, which is never quantized here, because rounding changes which experts run.

        It is held in the activations' type however it is stored, so that any update's router fits its place.
        """
        weight = opened.weight
        if weight.scale is None and weight.data.dtype != self.ops.dtype:
            weight = Weight.plain(weight.data.to(self.dtype).to(self.ops.dtype))
        return self._place_linear(replace(opened, weight=weight))

    def merged_column_parallel(self, *opened: LinearLayer) -> MergedLinearLayer:
        """Loads projections of one input, whose outputs have already been sliced, as few matrices."""
        by_format = groupby(map(self.convert_linear, opened), lambda part: format_of(part.weight))
        merged = []
        for parts in (list(group) for _, group in by_format):
            whole = self._staging_buffer(parts)
            concat_into(whole, parts)
            merged.append((self._place_linear(whole), tuple(part.weight.n for part in parts)))
        return MergedLinearLayer(tuple(merged))

    def row_parallel(self, opened: LinearLayer, inputs: slice) -> LinearLayer:
        """Loads a projection of this rank's `inputs`. Its results must be summed over the ranks."""
        return self._place_linear(self.convert_inputs(opened, inputs))

    def stack_experts(self, count: int, read: Callable[[int], Sequence[LinearLayer]]) -> LinearLayer:
        """Loads experts one at a time. `read(i)` returns converted projections, whose rows are joined."""
        first = read(0)
        stack = self._staging_buffer(first, count)
        only_shapes = self._meta and isinstance(self.source, DummyWeights)
        for index in range(0 if only_shapes else count):
            parts = read(index) if index else first
            if any(format_of(part.weight) != format_of(stack.weight) for part in parts):
                raise ConfigError("the experts of a layer are stored in several formats; supported: one")
            concat_into(select_expert(stack, index), parts)
        return self._place_linear(stack, "experts")

    def convert_inputs(self, opened: LinearLayer, inputs: slice) -> LinearLayer:
        """Converts the columns for some inputs. Only the rank with the first column adds the bias."""
        # Rows are quantized whole and sliced afterwards, so that the values do not depend on the TP size.
        weight = self.convert(opened.weight) if self._online_format else opened.weight
        weight = take_columns(weight, inputs, self.ops.dtype)
        if opened.weight.scale is None:
            weight = self.convert(weight)
        return LinearLayer(weight, opened.bias if inputs.start == 0 else None)

    def convert_linear(self, opened: LinearLayer) -> LinearLayer:
        return replace(opened, weight=self.convert(opened.weight))

    def convert(self, weight: Weight, *, unquantized: bool = False) -> Weight:
        """Applies --quantization, or else the model's dtype. A weight that is stored quantized is kept."""
        if weight.scale is not None:
            return weight
        if self._online_format and not unquantized:
            return quantize_per_row(weight.data, self._online_format)
        return Weight.plain(weight.data.to(self.dtype))

    def place(self, weight: Weight, use: WeightUse = "dense") -> Weight:
        """Packs a weight into device memory of its own. `weight` may be a view of a file or a buffer."""
        on_device = weight.map(lambda tensor: tensor.to(self.ops.device).contiguous())
        placed = self.ops.pack(on_device)
        if placed is on_device and placed.data.is_cpu:
            placed = placed.map(torch.clone)
        self.bytes_by_use[use] += placed.nbytes
        self._placed.append(placed)
        return placed

    def place_float32(self, values: Tensor) -> Tensor:
        """Copies a small tensor, such as a bias or a norm's weight, to the device as float32."""
        self._placed.append(placed := self._copy_float32(values))
        return placed

    def norm(
        self, module: str, size: int, *, eps: float = 0.0, add_offset: bool = True, scale: float = 1.0
    ) -> RMSNormLayer:
        """Loads a norm whose weight is (stored + `norm_offset`) * `scale`. `eps` defaults to the model's."""
        weight = self.source.tensor(f"{module}.weight", (size,))
        if not self._meta:
            weight = (weight.float() + (self.spec.norm_offset if add_offset else 0.0)) * scale
        return RMSNormLayer(self.place_float32(weight), eps or self.spec.rms_norm_eps)

    def rotary(self, rope: RopeSpec | None) -> RotaryEmbedding | None:
        if rope is None:
            return None
        if rope not in self.rotaries:
            # This is computed in float32, as it was in training, because the rounding shows at long range.
            pairs = len(rope.freq_factors)
            inv_freq = 1.0 / rope.theta ** (torch.arange(pairs) / pairs) * torch.tensor(rope.freq_factors)
            self.rotaries[rope] = RotaryEmbedding(self._copy_float32(inv_freq), rope.scale)
        return self.rotaries[rope]

    def _copy_float32(self, values: Tensor) -> Tensor:
        copy = values.to(self.ops.device, torch.float32, copy=True).contiguous()
        self.bytes_by_use["dense"] += copy.nbytes
        return copy

    def _place_linear(self, linear: LinearLayer, use: WeightUse = "dense") -> LinearLayer:
        return LinearLayer(
            self.place(linear.weight, use), None if linear.bias is None else self.place_float32(linear.bias)
        )

    def _staging_buffer(self, parts: Sequence[LinearLayer], *stack: int) -> LinearLayer:
        """Returns space for the rows of all `parts`. On a CPU it is valid only until the next call."""
        like, device = parts[0].weight, self.ops.device
        n = sum(part.weight.n for part in parts)

        def rows_like(rows: Tensor) -> Tensor:
            shape = (*stack, n, rows.shape[1])
            if device.type != "cpu" or rows is not like.data:
                return rows.new_empty(shape, device=device)
            size = math.prod(shape) * rows.element_size()
            if size > len(self._scratch):
                self._scratch = torch.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), dtype=torch.uint8)
            return self._scratch[:size].view(rows.dtype).view(shape)

        g_idx = None if like.g_idx is None else like.g_idx.new_empty(*stack, like.k, device=device)
        bias = torch.zeros(*stack, n, device=device) if any(part.bias is not None for part in parts) else None
        return LinearLayer(replace(like.map_rows(rows_like), g_idx=g_idx), bias)
