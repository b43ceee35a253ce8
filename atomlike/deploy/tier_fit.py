"""Works out, for `atomlike plan`, what a role's KV tiers hold and whether the nodes have room for them."""

import contextlib
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from atomlike import machine
from atomlike.deploy import tiers
from atomlike.deploy.fit import GB, RoleFit
from atomlike.deploy.recipe import Recipe, RoleName
from atomlike.deploy.tiers import GIB, NodeSpace, TierSpace

_PROMPT_TOKENS = 8192  # Windows and recurrent states are saved once for a prompt, and not for each token.
_HOST_BYTES_PER_GPU_RANK = 8 * GIB


@dataclass(frozen=True)
class TierFit:
    space: TierSpace
    tokens: int
    prompt_tokens: int | None  # the length of the prompts, if `tokens` depends on it
    pools: float  # how many times the server's pool it holds
    needed: float  # bytes of memory or of disk, by all that is on the role's fullest node
    available: float | None  # what that node has, if it is known

    @property
    def is_too_large(self) -> bool:
        return self.available is not None and self.needed > self.available


def tier_fits(recipe: Recipe, name: RoleName, fit: RoleFit) -> Iterator[TierFit]:
    assert fit.sizes is not None
    length = min(_PROMPT_TOKENS, fit.sizes.max_model_len)
    per_token = [fit.cache_bytes(rank, length) / length for rank in fit.ranks]
    pools = [sum(fit.pool_bytes(rank, recurrent=each) for each in (False, True)) for rank in fit.ranks]
    pool_tokens = min(pool / size for pool, size in zip(pools, per_token, strict=True) if size)
    is_paged = all(group.kind.name == "paged" for group in fit.sizes.groups)
    nodes = [node for node in tiers.by_node(recipe) if name in node.roles]
    for space in tiers.spaces(recipe, name):
        # The ranks share a folder and the store. Otherwise they have equal shares, and one fills first.
        is_shared = space.tier in ("disk", "mooncake")
        tokens = space.nbytes / (sum(per_token) if is_shared else max(per_token) * len(per_token))
        if space.folder is None:
            needed, available = max(_memory_needed(recipe, node) for node in nodes), _memory(recipe)
        else:
            needed, available = max(sum(node.folders.values()) for node in nodes), _disk(recipe, space.folder)
        multiple = tokens / (pool_tokens * fit.config.data_parallel_size)
        yield TierFit(space, int(tokens), None if is_paged else length, multiple, needed, available)


def _memory_needed(recipe: Recipe, node: NodeSpace) -> float:
    """The bytes of the node's tiers and of its servers themselves."""

    def server_bytes(name: RoleName) -> float:
        if recipe.on_gpu:
            return recipe.replica_ranks(name) * _HOST_BYTES_PER_GPU_RANK
        fit = RoleFit(recipe, name)
        return fit.config.data_parallel_size * sum(
            rank.footprint.weight_bytes
            + sum(fit.pool_bytes(rank, recurrent=each) for each in (False, True))
            + fit.working_bytes
            + fit.extra_working_bytes(rank)
            for rank in fit.ranks
        )

    shares = {name: node.roles.count(name) / recipe.roles[name].nodes for name in node.roles}
    return node.memory + sum(share * server_bytes(name) for name, share in shares.items())


def _memory(recipe: Recipe) -> float | None:
    stated = recipe.hardware.host_memory_gb or (None if recipe.on_gpu else recipe.hardware.memory_gb)
    return stated * GB if stated else None if recipe.on_gpu else machine.memory_limit()


def _disk(recipe: Recipe, folder: str) -> float | None:
    """A CPU recipe is planned for this machine, unless it says otherwise."""
    if recipe.hardware.disk_gb or recipe.on_gpu:
        return recipe.hardware.disk_gb and recipe.hardware.disk_gb * GB
    path = Path(folder).expanduser().absolute()
    for nearest in path, *path.parents:
        with contextlib.suppress(OSError):
            return shutil.disk_usage(nearest).total
    return None
