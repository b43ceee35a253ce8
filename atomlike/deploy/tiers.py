"""The memory and the disk that a recipe's KV tiers take, on each server and on each node."""

import math
import posixpath
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from atomlike.config import TierName
from atomlike.deploy.recipe import Recipe, RoleName
from atomlike.errors import ConfigError

GIB = 2**30
_LMCACHE_MEMORY_GIB = 5  # LMCache's default


@dataclass(frozen=True)
class TierSpace:
    """What one server's tier takes of memory or, if it has a `folder`, of a disk."""

    tier: TierName
    nbytes: float
    folder: str | None = None  # not resolved here, because it is a path on the server's node


def spaces(recipe: Recipe, name: RoleName) -> Iterator[TierSpace]:
    tiers = recipe.tiers(name)
    if tiers.host_gib:
        yield TierSpace("host", tiers.host_gib * GIB)
    if tiers.disk_path:
        written = recipe.flags(name)["kv_offload_config"]["disk_path"]
        yield TierSpace("disk", tiers.disk_gib * GIB, posixpath.normpath(written))
    if tiers.lmcache is not None:
        yield from _lmcache_spaces(recipe, name, tiers.lmcache)
    if tiers.mooncake_master:
        yield TierSpace("mooncake", tiers.mooncake_gib * GIB)


def _lmcache_spaces(recipe: Recipe, name: RoleName, settings: dict[str, Any]) -> Iterator[TierSpace]:
    """LMCache's sizes are for each rank. A file that LMCACHE_CONFIG_FILE names is not read."""

    def setting(key: str, default: object) -> Any:
        return settings.get(key, recipe.roles[name].env.get(f"LMCACHE_{key.upper()}", default))

    def size(key: str, default: float) -> float:
        try:
            gib = float(setting(key, default))
        except (TypeError, ValueError):
            gib = math.nan
        if not 0 <= gib <= GIB:
            raise ConfigError(f"LMCache's {key} for {name} must be a number of GiB")
        return gib * GIB * recipe.replica_ranks(name)

    yield TierSpace("lmcache", size("max_local_cpu_size", _LMCACHE_MEMORY_GIB))
    folders = [each.strip() for each in str(setting("local_disk", "") or "").split(",") if each.strip()]
    for folder in folders:
        nbytes = size("max_local_disk_size", 0) / len(folders)
        yield TierSpace("lmcache", nbytes, posixpath.normpath(folder.removeprefix("file://")))


@dataclass(frozen=True)
class NodeSpace:
    """What the tiers of some servers take on a node that they share."""

    roles: list[RoleName]  # of each server
    memory: float
    folders: dict[str, float]


def on_node(recipe: Recipe, roles: Iterable[RoleName]) -> NodeSpace:
    servers, memory = list(roles), 0.0
    own: dict[str, float] = defaultdict(float)
    shared: dict[str, float] = {}
    for name in servers:
        for space in spaces(recipe, name):
            if space.folder is None:
                memory += space.nbytes / recipe.roles[name].nodes
            elif space.tier == "disk":  # Its limit is for the whole folder, whoever writes there.
                shared[space.folder] = max(shared.get(space.folder, 0), space.nbytes)
            else:
                own[space.folder] += space.nbytes / recipe.roles[name].nodes
    return NodeSpace(servers, memory, {key: own[key] + shared.get(key, 0) for key in (*shared, *own)})


def by_node(recipe: Recipe) -> list[NodeSpace]:
    servers = recipe.server_roles
    if recipe.needs_one_host:
        return [on_node(recipe, servers)]
    placed = list(zip(servers, recipe.placements, strict=True))
    return [
        on_node(recipe, (name for name, placement in placed if node in placement.nodes))
        for node in range(recipe.nodes)
    ]


def masters(recipe: Recipe) -> list[str]:
    """Returns the address of each Mooncake Store that the recipe names."""
    return list(dict.fromkeys(filter(None, (recipe.tiers(name).mooncake_master for name in recipe.roles))))


def needs(recipe: Recipe) -> Iterator[str]:
    """Yields a sentence for each thing that the tiers need of the cluster."""
    nodes = by_node(recipe)
    if memory := max(node.memory for node in nodes):
        yield f"The KV tiers take up to {memory / GIB:,.10g} GiB of a node's memory."
    if disk := max(sum(node.folders.values()) for node in nodes):
        yield f"The KV tiers take up to {disk / GIB:,.10g} GiB of a node's disk."
    for master in masters(recipe):
        yield (
            f"This does not start Mooncake Store's master, which must be running at {master}: "
            f"mooncake_master --rpc_port={master.rpartition(':')[2]}"
        )
