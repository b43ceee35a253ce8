"""Whether a role fits its devices, and how fast it could decode there. Needs no weights and no GPU.

Shapes come from the real loader, and pools from the worker's own sizing rule.
"""

from dataclasses import dataclass
from functools import cached_property

from atomlike import envs, machine
from atomlike.deploy.hardware import CARDS
from atomlike.deploy.recipe import Recipe, RoleName
from atomlike.errors import ConfigError
from atomlike.models.loader.checkpoint import resolve_dtype
from atomlike.models.loader.footprint import RankFootprint, footprint
from atomlike.models.registry import read_spec
from atomlike.mono.admission import mono_refusals
from atomlike.protocol.cache_spec import ITEM_BYTES, CacheKind, capacity
from atomlike.worker.sizing import (
    CPU_SHARES,
    CPU_STEP_TOKENS,
    CPU_WORKING_BYTES,
    GPU_STEP_TOKENS,
    PoolSizes,
    RankMemory,
    block_bytes,
    cache_dtype,
    intermediates_held,
    size_pools,
)

GB = 1e9
ASSUMED_CPU_BANDWIDTH_GB_S = 25
# A GPU worker measures its working space. Here it is estimated: the runtime's, and a step's activations.
_GPU_RUNTIME_BYTES = 2 * GB
_ACTIVATION_BYTES_PER_FEATURE = 64


@dataclass(frozen=True)
class Rank:
    stage: int
    holds: RankFootprint

    @cached_property
    def block_bytes(self) -> list[tuple[CacheKind, int]]:
        return block_bytes(self.holds.cache_parts)


class RoleFit:
    """One replica of a role. `problems` lists why it could not start; without `sizes`, no pools fit."""

    def __init__(self, recipe: Recipe, name: RoleName) -> None:
        self.config = config = recipe.engine_config(name)
        self._recipe, self._switches = recipe, recipe.roles[name].switches
        model = recipe.model_config(name)
        self.spec = read_spec(model)
        self._dtype = resolve_dtype(self.spec, config)
        self.kv_dtype = cache_dtype(config.kv_cache_dtype, self._dtype, arch="")
        self.ranks = [
            Rank(stage, footprint(model, config, self.kv_dtype, stage, tp_rank))
            for stage in range(config.pipeline_parallel_size)
            for tp_rank in range(config.tensor_parallel_size)
        ]
        self.problems: list[str] = []
        self.sizes: PoolSizes | None = None
        try:
            self.sizes = self._size_pools()
        except ConfigError as error:
            self.problems.append(str(error))
        if self.mono_refusal and self._switches.get(envs.MONO_ENABLE.name) == "require":
            self.problems.append(f"{envs.MONO_ENABLE.name}=require, but {self.mono_refusal}")

    @property
    def memory(self) -> float:
        """Bytes of one rank's card, or its share of this machine."""
        hardware = self._recipe.hardware
        if self._recipe.on_gpu:
            return (hardware.memory_gb or CARDS[hardware.device].memory_gb) * GB
        whole = hardware.memory_gb * GB if hardware.memory_gb else machine.memory_limit()
        return whole * self._recipe.nodes / self._recipe.ranks()

    @property
    def bandwidth(self) -> float:
        hardware = self._recipe.hardware
        usual = CARDS[hardware.device].bandwidth_gb_s if self._recipe.on_gpu else ASSUMED_CPU_BANDWIDTH_GB_S
        return (hardware.bandwidth_gb_s or usual) * GB

    @property
    def _step_tokens(self) -> int:
        return self.config.max_num_batched_tokens or (
            GPU_STEP_TOKENS if self._recipe.on_gpu else CPU_STEP_TOKENS
        )

    @property
    def working_bytes(self) -> float:
        """The working space that every rank needs, whatever the layout."""
        if not self._recipe.on_gpu:
            return CPU_WORKING_BYTES
        return _GPU_RUNTIME_BYTES + self._step_tokens * self.spec.hidden_size * _ACTIVATION_BYTES_PER_FEATURE

    def exchange_bytes(self, rank: Rank) -> int:
        """What `rank` needs beyond that for the activations that it exchanges under PP and DCP."""
        sent = next(
            (other.holds.num_intermediate_tensors for other in self.ranks if other.stage == rank.stage + 1), 0
        )
        carries = intermediates_held(rank.holds.num_intermediate_tensors, sent) * self.spec.hidden_size
        item_bytes = ITEM_BYTES[self._dtype if self._recipe.on_gpu else "float32"]
        return self._step_tokens * (carries + rank.holds.dcp_features) * item_bytes

    def _size_pools(self) -> PoolSizes:
        config, on_gpu, trained = self.config, self._recipe.on_gpu, self.spec.max_position_embeddings
        if (config.max_model_len or 0) > trained:
            raise ConfigError(f"--max-model-len {config.max_model_len} is more than the model's {trained}")
        usable = self.memory * (config.gpu_memory_utilization if on_gpu else 1) - self.working_bytes
        free = [usable - self.exchange_bytes(rank) - rank.holds.weight_bytes for rank in self.ranks]
        if (least := min(free)) <= 0:
            weights = self.ranks[free.index(least)].holds.weight_bytes
            room = max(weights + least, 0)
            raise ConfigError(
                f"a rank's weights take {weights / GB:,.1f} GB, and only {room / GB:,.1f} GB "
                f"of its {self.memory / GB:,.1f} GB can be used; spread them over more ranks"
            )
        preferred, most = (1, 1) if on_gpu else CPU_SHARES
        rooms = [
            RankMemory(int(left * preferred), int(left * most), rank.block_bytes)
            for left, rank in zip(free, self.ranks, strict=True)
        ]
        depth = config.pipeline_parallel_size + on_gpu
        return size_pools(config, rooms, config.max_model_len or trained, self._step_tokens, depth)

    @property
    def mono_refusal(self) -> str | None:
        for switch, value in (envs.MONO_ENABLE, "0"), (envs.BACKEND, "reference"):
            if self._switches.get(switch.name) == value:
                return f"{switch.name}={value}"
        refusals = mono_refusals(self.spec.mono, self.config, self.config.device, self._dtype)
        return next((reason for refused, reason in refusals if refused), None)

    def pool_bytes(self, rank: Rank, *, recurrent: bool) -> int:
        blocks = {group.kind: group.blocks for group in self.sizes.groups} if self.sizes else {}
        chosen = [(kind, size) for kind, size in rank.block_bytes if (kind.name == "recurrent") == recurrent]
        return sum(blocks.get(kind, 0) * size for kind, size in chosen)

    def concurrency(self, context: int) -> int:
        """How many requests of `context` tokens fit at once, sharing nothing."""
        assert self.sizes is not None
        counts = [self.sizes.max_num_seqs]
        for group in self.sizes.groups:
            if group.kind.name != "recurrent":
                held = min(context, group.kind.window + group.block_tokens) if group.kind.window else context
                counts.append(group.blocks // -(-held // group.block_tokens))
        return min(counts)

    @property
    def longest_context(self) -> int:
        assert self.sizes is not None
        return min(self.spec.max_position_embeddings, capacity(self.sizes.groups))

    def cache_bytes(self, rank: Rank, context: int) -> float:
        """What one request of `context` tokens holds on `rank`."""
        block_tokens = self.config.block_size * self.config.decode_context_parallel_size
        return sum(
            part.nbytes
            * (
                1
                if part.kind.name == "recurrent"
                else min(context, part.kind.window or context) / block_tokens
            )
            for part in rank.holds.cache_parts
        )

    def transfer_bytes(self, prompt: int) -> float:
        """What the ranks receive for one prompt. Ranks that hold copies of a cache each get theirs."""
        return sum(self.cache_bytes(rank, prompt) for rank in self.ranks)

    def decode_ceiling(self, streams: int, context: int) -> float:
        """Tokens/s over all streams, if reading weights and caches were the only cost."""
        stages = self.config.pipeline_parallel_size
        rows = -(-streams // stages)  # a pipeline works on several batches at once
        read = [
            (r.stage, r.holds.decode_bytes(rows) + rows * self.cache_bytes(r, context)) for r in self.ranks
        ]
        slowest = [max(size for at, size in read if at == stage) for stage in range(stages)]
        return min(streams / sum(slowest), rows / max(slowest)) * self.bandwidth
