"""Divides a rank's free memory among its KV pools.

This module loads no torch, so that `atomlike plan` can apply the same rules to a recipe.
"""

import bisect
import itertools
import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from atomlike.config import EngineConfig
from atomlike.distributed import SEND_BUFFERS
from atomlike.errors import ConfigError
from atomlike.protocol.cache_spec import CacheGroup, CacheKind, CachePart

CPU_STEP_TOKENS, GPU_STEP_TOKENS = 512, 16384  # the defaults of --max-num-batched-tokens
CPU_WORKING_BYTES = 256 << 20  # kept free for a step's activations
# The shares of a host's free memory that the pools should take, and may take. Other programs need some too.
CPU_SHARES = 0.5, 0.9
_ALIGNMENT = 64
_MAX_BLOCKS = 1 << 22
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RankMemory:
    """The bytes that one rank has for pools, and those that a block of each kind takes on that rank."""

    preferred: int  # what the pools should take; on a GPU this equals `most`
    most: int  # what they may take, if one full context or --num-kv-blocks needs it
    block_bytes: Sequence[tuple[CacheKind, int]]


@dataclass(frozen=True)
class PoolSizes:
    groups: tuple[CacheGroup, ...]
    max_num_seqs: int
    max_model_len: int


def cache_dtype(setting: str, weight_dtype: str, arch: str) -> str:
    """The type that --kv-cache-dtype stands for on the architecture `arch`. gfx942 has its own FP8."""
    if setting == "fp8":
        return "float8_e4m3fnuz" if arch.startswith("gfx94") else "float8_e4m3fn"
    return {"auto": weight_dtype, "bf16": "bfloat16"}.get(setting, setting)


def intermediates_held(received: int, sent: int) -> int:
    """How many [num_tokens, hidden_size] tensors a pipeline stage holds, if it receives and sends so many.

    A received tensor is held twice: in the buffer that receives it, and as the model's input.
    """
    return 2 * received + SEND_BUFFERS * sent


def part_offsets(parts: Iterable[CachePart]) -> list[int]:
    """The byte offset of each part in a block, followed by the block's size."""
    return list(itertools.accumulate((part.nbytes + -part.nbytes % _ALIGNMENT for part in parts), initial=0))


def block_bytes(parts: Sequence[CachePart]) -> list[tuple[CacheKind, int]]:
    kinds = sorted({part.kind for part in parts})
    return [(kind, part_offsets(part for part in parts if part.kind == kind)[-1]) for kind in kinds]


def size_pools(
    config: EngineConfig,
    ranks: Sequence[RankMemory],
    max_model_len: int,
    max_num_batched_tokens: int,
    depth: int,
) -> PoolSizes:
    """Pool sizes that fit every rank, with `depth` plans in flight.

    The result's `max_model_len` and `max_num_seqs` may be lower than those that were asked for.
    """
    budget = _Budget(config, ranks, max_model_len, max_num_batched_tokens, depth)
    num_seqs = budget.num_seqs()
    blocks = config.num_kv_blocks or budget.blocks(num_seqs)
    capacity = blocks * budget.block_tokens
    if capacity < max_model_len:
        if capacity == 0 or (config.max_model_len and not config.num_kv_blocks):
            advice = f"--max-model-len {capacity} would" if capacity else "nothing does"
            raise ConfigError(
                f"a context of {max_model_len} tokens does not fit the memory left for KV; {advice}"
            )
        # --num-kv-blocks wins even over an explicit --max-model-len. Both are the user's own choice, and
        # shrinking only the pool is the usual way to try an existing command line with less memory.
        warning = f"the KV pool holds {capacity} tokens, so that is the longest context, not {max_model_len}"
        if config.max_model_len:
            needed = -(-max_model_len // budget.block_tokens)
            warning += f"; --max-model-len {max_model_len} needs --num-kv-blocks {needed}"
        logger.warning(warning)
    counts = budget.counts(num_seqs, blocks)
    if not budget.fits(counts):
        raise ConfigError(f"--num-kv-blocks {blocks} does not fit in memory; {budget.blocks(num_seqs)} would")
    groups = tuple(
        CacheGroup(kind=k, blocks=counts[k], block_tokens=budget.block_tokens) for k in budget.kinds
    )
    return PoolSizes(groups, num_seqs, min(max_model_len, capacity))


class _Budget:
    """Finds the numbers of sequences and of blocks that fit.

    A paged pool's size follows the number of tokens. A recurrent pool's follows the number of sequences, and
    so does a windowed pool's if the model has a paged one too.
    """

    def __init__(
        self,
        config: EngineConfig,
        ranks: Sequence[RankMemory],
        max_model_len: int,
        max_num_batched_tokens: int,
        depth: int,
    ) -> None:
        self.kinds = sorted({kind for rank in ranks for kind, _ in rank.block_bytes})
        self.block_tokens = config.block_size * config.decode_context_parallel_size
        self._ranks, self._max_num_seqs = ranks, config.max_num_seqs
        self._context_blocks = -(-max_model_len // self.block_tokens)
        self._step_blocks = depth * (max_num_batched_tokens // self.block_tokens + 1)
        drafts = config.num_speculative_tokens if config.method else 0
        # A sequence has its committed state, a snapshot for the prefix cache, and the states being written.
        self._states_per_seq = 2 + depth + drafts
        self._has_paged = any(kind.name == "paged" for kind in self.kinds)

    def counts(self, num_seqs: int, blocks: int) -> dict[CacheKind, int]:
        """The number of blocks in each pool, if a paged pool has `blocks`."""
        counts = dict.fromkeys(self.kinds, blocks)
        for kind in self.kinds:
            if kind.name == "recurrent":
                counts[kind] = (num_seqs + 1) * self._states_per_seq
            elif kind.name == "windowed" and self._has_paged:
                running = num_seqs * (kind.window // self.block_tokens + 2) + self._step_blocks
                counts[kind] = min(blocks, 2 * running)  # the second half is for the prefix cache
        return counts

    def fits(self, counts: Mapping[CacheKind, int], *, preferred: bool = False, share: float = 1) -> bool:
        return all(
            sum(counts[kind] * size for kind, size in rank.block_bytes)
            <= share * (rank.preferred if preferred else rank.most)
            for rank in self._ranks
        )

    def num_seqs(self) -> int:
        """--max-num-seqs, or fewer if their recurrent state would take over half of the preferred memory."""

        def too_many(count: int) -> bool:
            return not self.fits(self.counts(count, 0), preferred=True, share=0.5)

        return max(1, bisect.bisect_left(range(1, self._max_num_seqs + 1), True, key=too_many))

    def blocks(self, num_seqs: int) -> int:
        """As many blocks as the preferred memory holds, or more if one full context needs them."""

        def too_many(count: int) -> bool:
            return not self.fits(self.counts(num_seqs, count), preferred=count > self._context_blocks)

        useful = min(num_seqs * self._context_blocks, _MAX_BLOCKS)
        return bisect.bisect_left(range(1, max(useful, 4096) + 1), True, key=too_many)
