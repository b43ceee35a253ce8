"""The memory and the volumes that a pod needs for its servers' KV tiers."""

import math
import re
from collections.abc import Callable, Iterator
from typing import Any

from atomlike.deploy import tiers
from atomlike.deploy.recipe import Recipe, RoleName
from atomlike.deploy.tiers import GIB
from atomlike.errors import ConfigError

CACHE = "/cache"  # where the image keeps checkpoints and compiled kernels
_FILE_OVERHEAD = 1.1  # A tier's limit counts the sizes of its files, and not the disk blocks that they take.


class PodTiers:
    def __init__(self, recipe: Recipe, roles: list[RoleName]) -> None:
        """`roles` has the role of each server in the pod."""
        self._settings, space = recipe.kubernetes, tiers.on_node(recipe, roles)
        self.memory_gib = math.ceil(space.memory / GIB)
        self.has_store = any(recipe.tiers(name).mooncake_master for name in roles)
        self._gib_by_folder: dict[str, int] = {}
        for folder, nbytes in space.folders.items():
            if not folder.startswith("/") or folder in ("/", CACHE):
                raise ConfigError(
                    f"in a pod, a disk tier needs an absolute folder of its own, not {folder!r}"
                )
            if not (self._settings.cache_volume and folder.startswith(CACHE + "/")):
                self._gib_by_folder[folder] = math.ceil(nbytes * _FILE_OVERHEAD / GIB)
        for key, stated in ("resources", self._settings.resources), ("requests", self._settings.requests):
            if space.memory and _quantity(stated.get("memory", "")) <= space.memory:
                raise ConfigError(
                    f"kubernetes.{key}.memory is {stated['memory']}, "
                    f"but a pod's KV tiers alone take {space.memory / GIB:g} GiB"
                )

    def volumes(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yields each folder with its volume. That of a claim has only its name."""
        for number, folder in enumerate(self._gib_by_folder):
            sources: dict[str, dict[str, Any]] = {
                "empty_dir": {"emptyDir": {}},
                "host_path": {"hostPath": {"path": folder, "type": "DirectoryOrCreate"}},
                "claim": {},
            }
            yield folder, {"name": f"kv-tier-{number}"} | sources[self._settings.tier_volume]

    def claims(self, quoted: Callable[[str], str]) -> list[dict[str, Any]]:
        """Returns the StatefulSet's claim templates, with the user's text passed through `quoted`."""
        if self._settings.tier_volume != "claim":
            return []
        storage_class = self._settings.tier_storage_class
        spec = {"accessModes": ["ReadWriteOnce"]} | (
            {"storageClassName": quoted(storage_class)} if storage_class else {}
        )
        return [
            {"metadata": volume, "spec": {**spec, "resources": {"requests": {"storage": f"{gib}Gi"}}}}
            for (_, volume), gib in zip(self.volumes(), self._gib_by_folder.values(), strict=True)
        ]

    def requests(self) -> dict[str, str]:
        """An emptyDir is on the node's own disk, so the scheduler must be told its size."""
        gib = sum(self._gib_by_folder.values()) if self._settings.tier_volume == "empty_dir" else 0
        return {"ephemeral-storage": f"{gib}Gi"} if gib else {}


def _quantity(text: str) -> float:
    """Returns the bytes of a Kubernetes quantity, or infinity for what is left to Kubernetes to read."""
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?)(?:([kKMGTP])(i?))?", text)):
        return math.inf
    power = 1 + "KMGTP".index(match[2].upper()) if match[2] else 0
    return float(match[1]) * (1024 if match[3] else 1000) ** power
