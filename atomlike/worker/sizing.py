"""How a rank's free memory is divided among its cache pools. No torch, so that recipes can be planned."""

import bisect
import itertools
import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from atomlike.config import EngineConfig
from atomlike.distributed import SEND_BUFFERS
from atomlike.errors import ConfigError
from atomlike.protocol.cache_spec import CacheGroup, CacheKind, CachePart

CPU_STEP_TOKENS, GPU_STEP_TOKENS = 512, 16384  # unless --max-num-batched-tokens is given
CPU_WORKING_BYTES = 256 << 20
CPU_SHARES = 0.5, 0.9  # of free memory, preferred and at most: other programs live there too
_ALIGNMENT = 64
_MOST_BLOCKS = 1 << 22
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RankMemory:
    """One rank's memory for pools, and the bytes that a block of each kind takes there."""

    preferred: int  # on a CPU, which other programs share, less than the most
    most: int
    block_bytes: Sequence[tuple[CacheKind, int]]


@dataclass(frozen=True)
class PoolSizes:
    groups: tuple[CacheGroup, ...]
    max_num_seqs: int
    max_model_len: int


def cache_dtype(asked: str, weights: str, arch: str) -> str:
    """The KV cache's type. `arch` names an AMD card: gfx942 has an FP8 of its own."""
    if asked == "fp8":
        return "float8_e4m3fnuz" if arch.startswith("gfx94") else "float8_e4m3fn"
    return {"auto": weights, "bf16": "bfloat16"}.get(asked, asked)


def intermediates_held(received: int, sent: int) -> int:
    """How many [rows, hidden] tensors a pipeline stage holds for carries of these many tensors.

    The incoming carry is held twice: in the buffer that receives it, and as the model's input.
    """
    return 2 * received + SEND_BUFFERS * sent


def part_offsets(parts: Iterable[CachePart]) -> list[int]:
    """Where each part starts in a block, and last the block's size."""
    return list(itertools.accumulate((part.nbytes + -part.nbytes % _ALIGNMENT for part in parts), initial=0))


def block_bytes(parts: Sequence[CachePart]) -> list[tuple[CacheKind, int]]:
    kinds = sorted({part.kind for part in parts})
    return [(kind, part_offsets(part for part in parts if part.kind == kind)[-1]) for kind in kinds]


def size_pools(
    config: EngineConfig, rooms: Sequence[RankMemory], context: int, step_tokens: int, depth: int
) -> PoolSizes:
    """Block counts that fit every rank. `context` is the longest wanted; less may be granted."""
    budget = _Budget(config, rooms, context, step_tokens, depth)
    lanes = budget.lanes()
    blocks = config.num_kv_blocks or budget.blocks(lanes)
    fitting = blocks * budget.block_tokens
    if fitting < context:
        if fitting == 0 or (config.max_model_len and not config.num_kv_blocks):
            advice = f"--max-model-len {fitting} would" if fitting else "nothing does"
            raise ConfigError(f"a context of {context} tokens does not fit the memory left for KV; {advice}")
        logger.warning(
            "the KV pool holds %d tokens, so that is the longest context, not %d", fitting, context
        )
    counts = budget.counts(lanes, blocks)
    if not budget.fits(counts):
        raise ConfigError(f"--num-kv-blocks {blocks} does not fit in memory; {budget.blocks(lanes)} would")
    groups = tuple(
        CacheGroup(kind=k, blocks=counts[k], block_tokens=budget.block_tokens) for k in budget.kinds
    )
    return PoolSizes(groups, lanes, min(context, fitting))


class _Budget:
    """A pool grows with the tokens held or, for recurrent state and most windows, with the lanes."""

    def __init__(
        self, config: EngineConfig, rooms: Sequence[RankMemory], context: int, step_tokens: int, depth: int
    ) -> None:
        self.kinds = sorted({kind for room in rooms for kind, _ in room.block_bytes})
        self.block_tokens = config.block_size * config.decode_context_parallel_size
        self._rooms, self._most_lanes = rooms, config.max_num_seqs
        self._context_blocks = -(-context // self.block_tokens)
        self._step_blocks = depth * (step_tokens // self.block_tokens + 1)
        drafts = config.num_speculative_tokens if config.method else 0
        self._lane_states = 2 + depth + drafts  # the committed state, a snapshot, and those being written
        self._has_paged = any(kind.name == "paged" for kind in self.kinds)

    def counts(self, lanes: int, blocks: int) -> dict[CacheKind, int]:
        counts = dict.fromkeys(self.kinds, blocks)
        for kind in self.kinds:
            if kind.name == "recurrent":
                counts[kind] = (lanes + 1) * self._lane_states
            elif kind.name == "windowed" and self._has_paged:
                running = lanes * (kind.window // self.block_tokens + 2) + self._step_blocks
                counts[kind] = min(blocks, 2 * running)  # the other half keeps prefixes
        return counts

    def fits(self, counts: Mapping[CacheKind, int], *, comfortably: bool = False, share: float = 1) -> bool:
        return all(
            sum(counts[kind] * size for kind, size in room.block_bytes)
            <= share * (room.preferred if comfortably else room.most)
            for room in self._rooms
        )

    def lanes(self) -> int:
        """As many as were asked for, unless their recurrent state would take over half the memory."""
        lanes = range(1, self._most_lanes + 1)
        crowded = lambda count: not self.fits(self.counts(count, 0), comfortably=True, share=0.5)  # noqa: E731
        return max(1, bisect.bisect_left(lanes, True, key=crowded))

    def blocks(self, lanes: int) -> int:
        """What fits comfortably, or more if one full context needs it."""

        def too_many(count: int) -> bool:
            return not self.fits(self.counts(lanes, count), comfortably=count > self._context_blocks)

        useful = min(lanes * self._context_blocks, _MOST_BLOCKS)
        return bisect.bisect_left(range(1, max(useful, 4096) + 1), True, key=too_many)
