"""Takes one rank's part of each weight from a source, converts it, and places it on the device.

A weight is [n, k]: it has a row for each of its n outputs and a column for each of its k inputs.
"""

import logging
import math
import mmap
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Literal

import torch
from torch import Tensor

from atomlike.errors import ConfigError
from atomlike.layers.context import Heads, RotaryEmbedding
from atomlike.layers.linear import LinearLayer, MergedLinearLayer, RMSNormLayer
from atomlike.models.loader.checkpoint import Checkpoint
from atomlike.models.loader.dummy_weights import DummyWeights
from atomlike.models.loader.online_formats import ONLINE_FORMATS, OnlineFormat
from atomlike.models.loader.stored_matrix import Projection
from atomlike.models.loader.uploader import uploader_for
from atomlike.models.loader.weight_sources import SafetensorsWeights, WeightSource
from atomlike.models.loader.weight_transforms import (
    can_join,
    concat_into,
    dequantize,
    describe_format,
    format_of,
    scale_by,
    select_expert,
)
from atomlike.models.rope import RopeSpec
from atomlike.models.shard import Shard
from atomlike.ops.formats import FP8, INT4
from atomlike.ops.ops import Ops
from atomlike.ops.weights import Weight

# How much of a weight is read to decode a token: all of it, the chosen experts' part, or a single row.
WeightUse = Literal["dense", "experts", "lookup"]

logger = logging.getLogger(__name__)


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
        self.modules: set[str] = set()  # the names of the projections that have been read
        self.roundable: set[str] = set()  # those of them that can be quantized while they load
        self._placed: list[tuple[Weight | Tensor, str]] = []
        self._quantization, self._online_quant = checkpoint.quantization, checkpoint.online_quant
        self.kv_scales = checkpoint.kv_scales
        self._meta = ops.device.type == "meta"
        self._uploader = uploader_for(ops.device)
        self._copy = self._uploader.write if self._uploader else Tensor.copy_
        # This buffer is reused because touching fresh pages is slow. It comes from mmap because the heap
        # would keep it resident after loading.
        self._scratch = torch.empty(0, dtype=torch.uint8)
        self.source: WeightSource
        if checkpoint.tensors is None:
            self.source = DummyWeights(self.spec, self._meta)
        else:
            self.source = SafetensorsWeights(checkpoint.tensors, self.spec.quantization, self._meta)

    def take_placed(self) -> list[tuple[Weight | Tensor, str]]:
        """Returns the weights that have been placed since the last call, in order, each with its format."""
        placed, self._placed = self._placed, []
        return placed

    def heads(self, total: int) -> Heads:
        return Heads(*self.shard.heads(total))

    def local_inputs(self, opened: Projection) -> slice:
        """Returns this rank's slice of the inputs of a row-parallel projection."""
        stored, online = opened.matrix.weight, self._online_format(opened)
        group = stored.group if stored.g_idx is None else 0
        format, group = (online.format, online.group) if online else (stored.format, group)
        if format is INT4 and group:  # A cut inside a group gives finer groups, which have the same values.
            group = math.gcd(group, 32)
        # FP8's blocks are large, and its kernels take smaller groups as well, so balance comes first there.
        return self.shard.aligned_slice(stored.k, 1 if format is FP8 else group or 1)

    def open(
        self, module: str, n: int, k: int, bias: bool = False, *, unquantized: bool = False
    ) -> Projection:
        """`unquantized` marks a module that quantized checkpoints leave alone, as dummy weights then do."""
        matrix = self.source.matrix(module, (n, k), unquantized=unquantized, has_bias=bias)
        return Projection(module, matrix, self.source.bias(module, (n,)) if bias else None)

    def open_parts(
        self, modules: Sequence[str], sizes: Sequence[int], k: int, bias: bool
    ) -> list[Projection]:
        """Opens projections with `sizes` outputs, from a module each, or from one that holds them in turn."""
        if len(modules) > 1:
            return [self.open(module, n, k, bias) for module, n in zip(modules, sizes, strict=True)]
        fused = self.open(modules[0], sum(sizes), k, bias)
        return [fused.outputs(slice(*ends)) for ends in pairwise(accumulate(sizes, initial=0))]

    def linear(self, opened: Projection) -> LinearLayer:
        """Loads a projection that is replicated, or whose outputs have already been sliced."""
        return self._place_linear(self.convert(opened))

    def router(self, opened: Projection) -> LinearLayer:
        """Loads a router, which is never quantized here, because rounding changes which experts run.

        It is held in the activations' type however it is stored, so that any update's router fits its place.
        """
        weight = self._read(opened)
        if weight.scale is None and weight.data.dtype != self.ops.dtype:
            weight = Weight.plain(weight.data.to(self.dtype).to(self.ops.dtype))
        return self._place_linear(LinearLayer(weight, opened.bias))

    def merged_column_parallel(self, *opened: Projection) -> MergedLinearLayer:
        """Loads projections of one input, whose outputs have already been sliced, as few matrices."""
        runs: list[list[LinearLayer]] = []
        for part in map(self.convert, opened):
            if not runs or not can_join(runs[-1][0].weight, part.weight):
                runs.append([])
            runs[-1].append(part)
        merged = []
        for parts in runs:
            whole = self._staging_buffer(parts)
            concat_into(whole, parts, self._copy)
            merged.append((self._place_linear(whole), tuple(part.weight.n for part in parts)))
        return MergedLinearLayer(tuple(merged))

    def row_parallel(self, opened: Projection, inputs: slice) -> LinearLayer:
        """Loads a projection of this rank's `inputs`. Its results must be summed over the ranks."""
        return self._place_linear(self.convert(opened, inputs))

    def stack_experts(
        self, module: str, count: int, read: Callable[[int], Sequence[LinearLayer]]
    ) -> LinearLayer:
        """Loads experts one at a time. `read(i)` returns converted projections, whose rows are joined."""
        first = read(0)
        stack = self._staging_buffer(first, count)
        only_shapes = self._meta and isinstance(self.source, DummyWeights)
        for index in range(0 if only_shapes else count):
            parts = read(index) if index else first
            for part in parts:
                if format_of(part.weight) != format_of(stack.weight):
                    raise ConfigError(
                        f"the experts of a layer are stored in several formats; supported: one. {module} has "
                        f"{describe_format(first[0].weight)} and {describe_format(part.weight)}"
                    )
            if not all(can_join(parts[0].weight, part.weight) for part in parts[1:]):
                if not self._meta:
                    logger.warning("dequantizing gate and up in %s, because their g_idx differ", module)
                return self.stack_experts(module, count, lambda i: list(map(self._dequantized, read(i))))
            concat_into(select_expert(stack, index), parts, self._copy)
        return self._place_linear(stack, "experts")

    def convert(
        self, opened: Projection, inputs: slice | None = None, *, unquantized: bool = False
    ) -> LinearLayer:
        """Reads a projection in the format that it is held in. `unquantized` means that it is not rounded.

        `inputs` selects columns, and then only the rank that has the first column adds the bias.
        """
        stored, online = opened.matrix.weight, None if unquantized else self._online_format(opened)
        if not unquantized:
            self.roundable.add(opened.module)
        weight = self._read(opened, inputs, online)
        if stored.scale is None and online is None:
            weight = Weight.plain(weight.data.to(self.dtype))
        elif weight.format is INT4 and weight.g_idx is None and not unquantized:
            weight = replace(weight, int8_inputs=self._asked_format(opened.module) == "int4")
        elif self.ops.input_formats and not unquantized:
            stated = self.spec.quantization
            meant = stated.inputs_of(opened.module, weight.format.name) if stated else None
            meant = online.inputs if online else meant
            if meant and weight.format.is_quantized:  # a cut between ranks may have dequantized it
                weight = replace(weight, input_format=self.ops.input_formats[meant])
        bias = opened.bias if inputs is None or inputs.start == 0 else None
        return LinearLayer(scale_by(weight, opened.factor), bias)

    def is_excluded(self, module: str) -> bool:
        """Whether --online-quant-config leaves the module as it is stored."""
        return self._online_quant.excludes(module)

    def _read(
        self, opened: Projection, inputs: slice | None = None, online: OnlineFormat | None = None
    ) -> Weight:
        self.modules.add(opened.module)
        rows = slice(None) if opened.rows is None else opened.rows
        inputs = inputs or slice(0, opened.matrix.weight.k)
        if online:
            return online.read(opened.matrix, rows, inputs, self.ops.dtype)
        return opened.matrix.read(rows, inputs, self.ops.dtype)

    def _asked_format(self, module: str) -> str | None:
        return (
            None if self.is_excluded(module) else self._online_quant.format_of(module) or self._quantization
        )

    def _online_format(self, opened: Projection) -> OnlineFormat | None:
        """Returns the format that a projection is rounded to, or None if it keeps its values."""
        stored, online = opened.matrix.weight, ONLINE_FORMATS.get(self._asked_format(opened.module) or "")
        if online is None or not online.can_hold(stored.k):
            return None
        # As in ATOM, only FP8 is rounded again, and only for --online-quant-config.
        again = stored.format is FP8 and self._online_quant.format_of(opened.module)
        return online if stored.scale is None or (again and not online.is_format_of(stored)) else None

    def _dequantized(self, linear: LinearLayer) -> LinearLayer:
        return replace(linear, weight=Weight.plain(dequantize(linear.weight, self.ops.dtype)))

    def place(self, weight: Weight, use: WeightUse = "dense") -> Weight:
        """Packs a weight into device memory of its own. `weight` may be a view of a file or a buffer."""
        on_device = weight.map(lambda tensor: self._on_device(tensor).contiguous())
        placed = self.ops.pack(on_device)
        if placed is on_device and placed.data.is_cpu:
            placed = placed.map(torch.clone)
        self.bytes_by_use[use] += placed.nbytes
        self._placed.append((placed, describe_format(weight)))
        return placed

    def place_float32(self, values: Tensor) -> Tensor:
        """Copies a small tensor, such as a bias or a norm's weight, to the device as float32."""
        placed = self._copy_small(values)
        self._placed.append((placed, f"a {list(placed.shape)} tensor"))
        return placed

    def place_int32(self, values: Tensor) -> Tensor:
        placed = self._copy_small(values.int(), torch.int32)
        self._placed.append((placed, f"a {list(placed.shape)} table"))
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
            self.rotaries[rope] = RotaryEmbedding(self._copy_small(inv_freq), rope.scale)
        return self.rotaries[rope]

    def _on_device(self, values: Tensor) -> Tensor:
        """Every weight passes through here, which also completes the copies into a `_staging_buffer`."""
        return self._uploader.upload(values) if self._uploader else values.to(self.ops.device)

    def _copy_small(self, values: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        copy = self._on_device(values).to(dtype, copy=True).contiguous()
        self.bytes_by_use["dense" if dtype.is_floating_point else "lookup"] += copy.nbytes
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
            if self._uploader or self._meta or rows is not like.data:
                return rows.new_empty(shape, device=device)
            size = math.prod(shape) * rows.element_size()
            if size > len(self._scratch):
                self._scratch = torch.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), dtype=torch.uint8)
            return self._scratch[:size].view(rows.dtype).view(shape)

        g_idx = None if like.g_idx is None else like.g_idx.new_empty(*stack, like.k, device=device)
        bias = torch.zeros(*stack, n, device=device) if any(part.bias is not None for part in parts) else None
        return LinearLayer(replace(like.map_rows(rows_like), g_idx=g_idx), bias)
