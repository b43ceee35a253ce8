"""Which part of a model a rank holds, and which layouts can work at all."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING

from atomlike.config import EngineConfig
from atomlike.errors import ConfigError
from atomlike.models.spec import AttentionSpec, DeltaNetSpec, LatentAttentionSpec, ModelSpec, MoESpec

if TYPE_CHECKING:
    from atomlike.ops.calls import ProcessGroup

_GRAINS = (128, 32, 16)  # FP8 blocks, MXFP4 groups and packed panels
_IMBALANCE = 1.07  # how much more than its share a rank may take, to cut at a coarser grain


@dataclass(frozen=True)
class Shard:
    tp: "ProcessGroup | None" = None
    stage: int = 0
    stages: int = 1
    context: "ProcessGroup | None" = None  # adjacent TP ranks that split an MLA cache
    expert_parallel: bool = False

    @property
    def rank(self) -> int:
        return 0 if self.tp is None else self.tp.rank

    @property
    def size(self) -> int:
        return 1 if self.tp is None else self.tp.size

    def heads(self, total: int) -> tuple[int, int, int]:
        """This rank's first head, its count, and `total`. Ranks share a head if there are too few."""
        return self.rank * total // self.size, max(total // self.size, 1), total

    def run(self, total: int, grain: int = 1) -> slice:
        """This rank's run of `total` things, in whole grains."""
        grains = total // grain
        return slice(self.rank * grains // self.size * grain, (self.rank + 1) * grains // self.size * grain)

    def features(self, total: int, finest: int = 1) -> slice:
        """This rank's run of an inner dimension, at the coarsest grain that keeps the ranks even."""
        for grain in _GRAINS:
            if total % grain == 0 and total // grain >= self.size:
                most = -(-total // grain // self.size) * grain
                if grain == finest or most * self.size <= total * _IMBALANCE:
                    return self.run(total, grain)
        return self.run(total)


def stage_layers(spec: ModelSpec, stages: int) -> list[range]:
    """Each stage's layers, with parameters as even as they can be, counting the embedding and the head."""
    hidden, count = spec.hidden_size, len(spec.layers)
    sizes = [layer.mixer.parameters(hidden) + layer.feed_forward.parameters(hidden) for layer in spec.layers]
    sizes[0] += spec.vocab_size * hidden
    sizes[-1] += spec.vocab_size * hidden
    before = [0, *accumulate(sizes)]

    # By the number of layers placed: the least sum of squared stage sizes, and the cuts that give it.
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
    tp, pp, dcp = (
        config.tensor_parallel_size,
        config.pipeline_parallel_size,
        config.decode_context_parallel_size,
    )
    whole_experts = config.enable_expert_parallel
    if whole_experts and not any(isinstance(layer.feed_forward, MoESpec) for layer in spec.layers):
        raise ConfigError(
            f"--enable-expert-parallel needs a model with experts; {spec.architecture} has none"
        )
    if reason := next(_tp_refusals(spec, tp, whole_experts), None):
        candidates = range(1, spec.layers[0].mixer.heads + 1)
        sizes = [size for size in candidates if not any(_tp_refusals(spec, size, whole_experts))]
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


def _tp_refusals(spec: ModelSpec, size: int, whole_experts: bool) -> Iterator[str]:
    for layer in dict.fromkeys(spec.layers):
        mixer, block = layer.mixer, layer.feed_forward
        if mixer.heads % size:
            yield f"does not divide the model's {mixer.heads} attention heads"
        if (
            isinstance(mixer, AttentionSpec | DeltaNetSpec)
            and mixer.kv_heads % size
            and size % mixer.kv_heads
        ):
            yield f"neither divides nor is a multiple of the model's {mixer.kv_heads} KV heads"
        if isinstance(block, MoESpec) and whole_experts:
            if size > block.experts:
                yield f"is more than the model's {block.experts} experts"
        elif size > block.inner:
            yield f"is more than the {block.inner} features of the model's MLPs"
