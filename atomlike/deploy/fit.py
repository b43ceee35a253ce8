"""Works out, for `atomlike plan`, whether a role fits its devices and how fast it could decode there.

It needs no weights and no GPU. Shapes come from the real loader, and pool sizes from the worker's own rule.
"""

import bisect
import copy
from dataclasses import dataclass
from functools import cached_property

from atomlike import envs, machine
from atomlike.deploy.hardware import GPU_SPECS
from atomlike.deploy.recipe import Recipe, RoleName
from atomlike.errors import ConfigError
from atomlike.models.loader.checkpoint import resolve_dtype
from atomlike.models.loader.footprint import RankFootprint, footprint
from atomlike.models.registry import read_spec
from atomlike.mono.admission import mono_refusals
from atomlike.ops import selection_scratch
from atomlike.protocol.cache_spec import ITEM_BYTES, CacheGroup, CacheKind, CachePart, capacity, fit_together
from atomlike.worker.gpu.mixed_graphs import mixed_sizes
from atomlike.worker.sizing import (
    CPU_SHARES,
    CPU_STEP_TOKENS,
    CPU_WORKING_BYTES,
    GPU_STEP_TOKENS,
    PoolSizes,
    RankMemory,
    block_bytes,
    block_strides,
    cache_dtype,
    intermediates_held,
    size_pools,
)

GB = 1e9
ASSUMED_CPU_BANDWIDTH_GB_S = 25
# A GPU worker measures its working space. Here it is estimated as a fixed amount for the runtime, plus an
# amount for each hidden feature of each token in a step.
_GPU_RUNTIME_BYTES = 2 * GB
_ACTIVATION_BYTES_PER_FEATURE = 64


@dataclass(frozen=True)
class PlannedRank:
    stage: int
    footprint: RankFootprint

    @cached_property
    def block_bytes(self) -> list[tuple[CacheKind, int]]:
        return block_bytes(self.footprint.cache_parts)


class RoleSettings:
    """What follows from a role's flags and switches, without loading its model's shapes."""

    def __init__(self, recipe: Recipe, name: RoleName) -> None:
        self.config = recipe.engine_config(name)
        self._recipe, self._switches = recipe, recipe.roles[name].switches
        self.spec = read_spec(recipe.model_config(name))
        self._dtype = resolve_dtype(self.spec, self.config)

    @property
    def bandwidth(self) -> float:
        hardware = self._recipe.hardware
        usual = (
            GPU_SPECS[hardware.device].bandwidth_gb_s if self._recipe.on_gpu else ASSUMED_CPU_BANDWIDTH_GB_S
        )
        return (hardware.bandwidth_gb_s or usual) * GB

    @property
    def step_tokens(self) -> int:
        return self.config.max_num_batched_tokens or (
            GPU_STEP_TOKENS if self._recipe.on_gpu else CPU_STEP_TOKENS
        )

    @property
    def mono_refusal(self) -> str | None:
        for switch, value in (envs.MONO_ENABLE, "0"), (envs.BACKEND, "reference"):
            if self._switches.get(switch.name) == value:
                return f"{switch.name}={value}"
        refusals = mono_refusals(self.spec.mono, self.config, self.config.device, self._dtype)
        return next((reason for refused, reason in refusals if refused), None)

    @property
    def asks_for_replayssm(self) -> bool:
        return self.config.method is not None and self._switches.get(envs.ENABLE_REPLAYSSM.name) == "1"


class RoleFit(RoleSettings):
    """One replica of a role. `problems` says why it could not start. `sizes` is None if no pools fit."""

    def __init__(self, recipe: Recipe, name: RoleName) -> None:
        super().__init__(recipe, name)
        config, model, drafter = self.config, recipe.model_config(name), recipe.draft_config(name)
        self.kv_dtype = cache_dtype(config.kv_cache_dtype, self._dtype, arch="")
        self.ranks = [
            PlannedRank(stage, footprint(model, config, self.kv_dtype, stage, tp_rank, drafter))
            for stage in range(config.pipeline_parallel_size)
            for tp_rank in range(config.tensor_parallel_size)
        ]
        self._check()

    def _check(self) -> None:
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
        """The bytes of one rank's GPU or, on a CPU, its share of the host's memory."""
        hardware = self._recipe.hardware
        if self._recipe.on_gpu:
            return (hardware.memory_gb or GPU_SPECS[hardware.device].memory_gb) * GB
        whole = hardware.memory_gb * GB if hardware.memory_gb else machine.memory_limit()
        return whole * self._recipe.nodes / self._recipe.ranks()

    @property
    def working_bytes(self) -> float:
        """The working space that every rank needs, whatever the layout."""
        if not self._recipe.on_gpu:
            return CPU_WORKING_BYTES
        graph_sizes = [] if self.config.enforce_eager else mixed_sizes(self.config, self.step_tokens)
        num_tokens = self.step_tokens + max(graph_sizes, default=0)  # Graphs have memory of their own.
        return _GPU_RUNTIME_BYTES + num_tokens * self.spec.hidden_size * _ACTIVATION_BYTES_PER_FEATURE

    @property
    def _activation_bytes(self) -> int:
        return ITEM_BYTES[self._dtype if self._recipe.on_gpu else "float32"]

    def _record_bytes(self, rank: PlannedRank) -> int:
        """Returns the bytes of one token's ReplaySSM records on `rank`, or 0 if it keeps none."""
        return rank.footprint.record_features * self._activation_bytes if self.asks_for_replayssm else 0

    @property
    def uses_replayssm(self) -> bool:
        return any(map(self._record_bytes, self.ranks))

    def with_replayssm(self, is_on: bool) -> "RoleFit":
        """Returns the same role with the switch set so, to compare with."""
        other = copy.copy(self)
        other._switches = self._switches | {envs.ENABLE_REPLAYSSM.name: str(int(is_on))}
        other._check()
        return other

    def extra_working_bytes(self, rank: PlannedRank) -> int:
        """Returns the further working space that `rank` needs for exchanges, for MLA and for an indexer."""
        next_stage = (other.footprint for other in self.ranks if other.stage == rank.stage + 1)
        sent = next((other.received_bytes for other in next_stage), 0)
        intermediates = intermediates_held(rank.footprint.received_bytes, sent)
        exchanged = self.step_tokens * (intermediates + rank.footprint.dcp_features * self._activation_bytes)
        if not self._recipe.on_gpu:
            return exchanged
        longest = self.config.max_model_len or self.spec.max_position_embeddings
        selecting = selection_scratch.reserved_bytes(
            rank.footprint.cache_parts, self.step_tokens, self.spec.mono.max_rows, longest
        )
        return exchanged + rank.footprint.expansion_bytes(self.step_tokens) + selecting

    def _size_pools(self) -> PoolSizes:
        config, on_gpu, model_max_len = self.config, self._recipe.on_gpu, self.spec.max_position_embeddings
        if (config.max_model_len or 0) > model_max_len:
            raise ConfigError(
                f"--max-model-len {config.max_model_len} is more than the model's {model_max_len}"
            )
        usable = self.memory * (config.gpu_memory_utilization if on_gpu else 1) - self.working_bytes
        free = [usable - self.extra_working_bytes(rank) - rank.footprint.weight_bytes for rank in self.ranks]
        if (least := min(free)) <= 0:
            weights = self.ranks[free.index(least)].footprint.weight_bytes
            available = max(weights + least, 0)
            raise ConfigError(
                f"a rank's weights take {weights / GB:,.1f} GB, and only {available / GB:,.1f} GB "
                f"of its {self.memory / GB:,.1f} GB can be used; spread them over more ranks"
            )
        preferred, most = (1, 1) if on_gpu else CPU_SHARES
        memories = [
            RankMemory(int(left * preferred), int(left * most), rank.block_bytes, self._record_bytes(rank))
            for left, rank in zip(free, self.ranks, strict=True)
        ]
        # The number of plans in flight: one for each stage, and on a GPU one more for async scheduling.
        depth = config.pipeline_parallel_size + on_gpu
        return size_pools(config, memories, config.max_model_len or model_max_len, self.step_tokens, depth)

    def pool_bytes(self, rank: PlannedRank, *, recurrent: bool) -> int:
        """Returns the bytes of the states of --max-num-seqs running sequences, or of the rest of the cache.

        The two share their memory, so either can use what the other leaves idle. ReplaySSM's rings of
        records count as state, but lie beside that memory.
        """
        if self.sizes is None:
            return 0
        by_group = list(
            zip(self.sizes.groups, block_strides(self.sizes.groups, rank.block_bytes), strict=True)
        )
        states = sum(
            min(self.sizes.max_num_seqs * group.states_per_sequence, group.blocks) * stride
            for group, stride in by_group
        )
        whole = max(group.addressable_blocks * stride for group, stride in by_group)
        return states + self.sizes.max_num_seqs * self._ring_bytes(rank) if recurrent else whole - states

    def _ring_bytes(self, rank: PlannedRank) -> int:
        assert self.sizes is not None
        return max(group.num_records for group in self.sizes.groups) * self._record_bytes(rank)

    @property
    def sequence_state_bytes(self) -> int:
        """The bytes of recurrent state that a running sequence takes, on the rank where that is most."""
        assert self.sizes is not None
        groups = self.sizes.groups

        def on(rank: PlannedRank) -> int:
            strides = zip(groups, block_strides(groups, rank.block_bytes), strict=True)
            return sum(group.states_per_sequence * size for group, size in strides) + self._ring_bytes(rank)

        return max(map(on, self.ranks))

    def concurrency(self, context: int) -> int:
        """Returns how many requests of `context` tokens fit at once, if they share no prefix."""
        assert self.sizes is not None
        groups = self.sizes.groups

        def blocks(group: CacheGroup) -> int:
            if group.kind.name == "recurrent":
                return group.states_per_sequence
            held = min(context, group.kind.window + group.block_tokens) if group.kind.window else context
            return group.blocks_for(held)

        def too_many(count: int) -> bool:
            return not fit_together(groups, [count * blocks(group) for group in groups])

        return bisect.bisect_left(range(1, self.sizes.max_num_seqs + 1), True, key=too_many)

    @property
    def longest_context(self) -> int:
        assert self.sizes is not None
        return min(self.spec.max_position_embeddings, capacity(self.sizes.groups))

    def cache_bytes(self, rank: PlannedRank, context: int, *, with_drafter: bool = True) -> float:
        """Returns the bytes of cache that one request of `context` tokens holds on `rank`."""
        parts = [part for part in rank.footprint.cache_parts if with_drafter or not part.for_drafter]
        return sum(self._part_bytes(part, context) for part in parts)

    def cache_bytes_read(self, rank: PlannedRank, context: int) -> float:
        """Returns the bytes of cache that a step without drafts reads on `rank` for one such request."""
        limits = rank.footprint.tokens_read.items()
        return sum(self._part_bytes(part, min(context, limit)) for part, limit in limits)

    def _part_bytes(self, part: CachePart, num_tokens: int) -> float:
        if (kind := part.kind).name == "recurrent":
            return part.nbytes
        block_tokens = kind.block_tokens(self.config.block_size, self.config.decode_context_parallel_size)
        return part.nbytes * min(num_tokens, kind.window or num_tokens) / block_tokens

    def transfer_bytes(self, prompt: int) -> float:
        """Returns the bytes that all ranks receive for `prompt` tokens. Each copy of a cache counts."""
        return sum(self.cache_bytes(rank, prompt) for rank in self.ranks)

    def decode_ceiling(self, streams: int, context: int) -> float:
        """Returns the tokens/s over all streams if reading weights and caches were the only cost.

        It is for plain decoding. What drafts add to it depends on how many of them are accepted.
        """
        stages = self.config.pipeline_parallel_size
        batch = -(-streams // stages)  # A pipeline works on one batch for each stage at once.
        bytes_read = [
            (rank.stage, rank.footprint.decode_bytes(batch) + batch * self.cache_bytes_read(rank, context))
            for rank in self.ranks
        ]
        slowest = [max(size for at, size in bytes_read if at == stage) for stage in range(stages)]
        return min(streams / sum(slowest), batch / max(slowest)) * self.bandwidth
