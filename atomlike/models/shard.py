"""Which part of a model a rank holds, and which parallel layouts a model allows."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING

from atomlike.config import EngineConfig
from atomlike.errors import ConfigError
from atomlike.models.spec import (
    AttentionSpec,
    CompressedAttentionSpec,
    DeltaNetSpec,
    LatentAttentionSpec,
    ModelSpec,
    MoESpec,
)

if TYPE_CHECKING:
    from atomlike.ops.calls import ProcessGroup

_ALIGNMENTS = (128, 32, 16)  # the sizes of an FP8 block, an MXFP4 group and a panel of packed weights
_MAX_IMBALANCE = 1.07  # how far a rank's slice may exceed an even share, for a coarser alignment


@dataclass(frozen=True)
class Shard:
    """One rank's position in the parallel layout. `rank` and `size` refer to its TP group."""

    tp_group: "ProcessGroup | None" = None
    pp_rank: int = 0  # its pipeline stage
    pp_size: int = 1
    dcp_group: "ProcessGroup | None" = None  # adjacent TP ranks that split an MLA cache
    expert_parallel: bool = False

    @property
    def rank(self) -> int:
        return 0 if self.tp_group is None else self.tp_group.rank

    @property
    def size(self) -> int:
        return 1 if self.tp_group is None else self.tp_group.size

    def heads(self, total: int) -> tuple[int, int, int]:
        """Returns this rank's first head, its head count and `total`. Too few heads are replicated."""
        return self.rank * total // self.size, max(total // self.size, 1), total

    def kv_heads(self, total: int, layer: int) -> tuple[int, int, int]:
        """`heads` for at least as many KV heads as ranks, which need not divide evenly.

        The ranks take turns, layer by layer, to hold one more, so their weights and caches stay balanced.
        """
        each, spare = divmod(total, self.size)
        counts = [each + ((rank - layer * spare) % self.size < spare) for rank in range(self.size)]
        return sum(counts[: self.rank]), counts[self.rank], total

    def even_slice(self, total: int, alignment: int = 1) -> slice:
        """Returns this rank's slice of `total` items, cut at multiples of `alignment`."""
        units = total // alignment
        return slice(
            self.rank * units // self.size * alignment, (self.rank + 1) * units // self.size * alignment
        )

    def aligned_slice(self, total: int, min_alignment: int = 1) -> slice:
        """Returns this rank's slice of a matrix axis, at the coarsest alignment that keeps ranks balanced.

        `min_alignment` is accepted even if it leaves them unbalanced.
        """
        for alignment in sorted({*_ALIGNMENTS, min_alignment}, reverse=True):
            if total % alignment == 0 and total // alignment >= self.size:
                largest = -(-total // alignment // self.size) * alignment
                if alignment == min_alignment or largest * self.size <= total * _MAX_IMBALANCE:
                    return self.even_slice(total, alignment)
        return self.even_slice(total)


def stage_layers(spec: ModelSpec, stages: int) -> list[range]:
    """Splits the layers into pipeline stages with balanced parameters, counting embedding and LM head."""
    hidden_size, count = spec.hidden_size, len(spec.layers)
    sizes = [
        layer.mixer.num_params(hidden_size) + layer.feed_forward.num_params(hidden_size)
        for layer in spec.layers
    ]
    sizes[0] += spec.vocab_size * hidden_size
    sizes[-1] += spec.vocab_size * hidden_size
    before = [0, *accumulate(sizes)]

    # Dynamic programming over the stages. best[n] holds the least sum of squared stage sizes for the first
    # n layers, and the boundaries that give it.
    best: dict[int, tuple[int, tuple[int, ...]]] = {0: (0, (0,))}
    for stage in range(1, stages + 1):
        best = {
            end: min(
                (cost + (before[end] - before[start]) ** 2, (*cuts, end))
                for start, (cost, cuts) in best.items()
                if start < end
            )
            for end in range(stage, count - stages + stage + 1)
        }
    return [range(start, end) for start, end in pairwise(best[count][1])]


def check_layout(spec: ModelSpec, config: EngineConfig) -> None:
    """Raises a ConfigError, which lists sizes that would work, if the model cannot be split this way."""
    tp, pp, dcp = (
        config.tensor_parallel_size,
        config.pipeline_parallel_size,
        config.decode_context_parallel_size,
    )
    expert_parallel = config.enable_expert_parallel
    if expert_parallel and not any(isinstance(layer.feed_forward, MoESpec) for layer in spec.layers):
        raise ConfigError(
            f"--enable-expert-parallel needs a model with experts; {spec.architecture} has none"
        )
    if reason := next(_tp_refusals(spec, tp, expert_parallel), None):
        candidates = range(1, spec.layers[0].mixer.num_heads + 1)
        sizes = [size for size in candidates if not any(_tp_refusals(spec, size, expert_parallel))]
        raise ConfigError(f"tensor parallel size (-tp) {tp} {reason}; sizes that would work: {sizes}")
    if pp > len(spec.layers):
        raise ConfigError(
            f"pipeline parallel size (-pp) {pp} is more than the model's {len(spec.layers)} layers; "
            f"sizes that would work: 1 to {len(spec.layers)}"
        )
    if dcp > 1 and not any(isinstance(layer.mixer, LatentAttentionSpec) for layer in spec.layers):
        raise ConfigError(
            f"decode context parallel size (-dcp) {dcp} needs an MLA cache to split, and {spec.architecture} "
            "has none; sizes that would work: [1]"
        )


def _tp_refusals(spec: ModelSpec, size: int, expert_parallel: bool) -> Iterator[str]:
    for layer in dict.fromkeys(spec.layers):
        mixer, feed_forward = layer.mixer, layer.feed_forward
        # See `Shard.kv_heads`. A layer that reuses another's selection must have that layer's heads.
        by_kv_heads = (
            isinstance(mixer, AttentionSpec) and mixer.num_kv_heads >= size and not mixer.shared_reads
        )
        if mixer.num_heads % size and not by_kv_heads:
            yield f"does not divide the model's {mixer.num_heads} attention heads"
        if isinstance(mixer, AttentionSpec | DeltaNetSpec) and not by_kv_heads:
            num_kv_heads = mixer.num_kv_heads if isinstance(mixer, AttentionSpec) else mixer.num_k_heads
            if num_kv_heads % size and size % num_kv_heads:
                yield f"neither divides nor is a multiple of the model's {num_kv_heads} KV heads"
        if isinstance(mixer, CompressedAttentionSpec) and mixer.o_groups % size and size % mixer.o_groups:
            yield f"neither divides nor is a multiple of the model's {mixer.o_groups} groups of heads"
        if isinstance(feed_forward, MoESpec) and expert_parallel:
            if size > feed_forward.num_experts:
                yield f"is more than the model's {feed_forward.num_experts} experts"
        elif size > feed_forward.intermediate_size:
            yield f"is more than the {feed_forward.intermediate_size} features of the model's MLPs"
