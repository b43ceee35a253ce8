"""Puts a deployment's KV tiers into a known state before a cell measures them."""

import asyncio
import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

import aiohttp
from msgspec.structs import replace

from atomlike.bench.scrape import scrape
from atomlike.deploy.launch import Deployment
from atomlike.deploy.recipe import Recipe
from atomlike.errors import EngineError


@contextlib.contextmanager
def empty_disk_tiers(recipe: Recipe) -> Iterator[Recipe]:
    """Move each disk tier into a new folder under its own, or it would hold the prompts of earlier runs."""
    subfolder, roles = f"cell-{uuid.uuid4().hex}", dict(recipe.roles)
    with contextlib.ExitStack() as stack:
        for name, role in recipe.roles.items():
            if path := recipe.tiers(name).disk_path:
                folder = Path(path).expanduser() / subfolder
                stack.callback(shutil.rmtree, folder, ignore_errors=True)
                roles[name] = replace(role, tiers=role.tiers | {"disk_path": str(folder)})
        yield replace(recipe, roles=roles)


async def wait_for_saves(deployment: Deployment, quiet_s: float) -> None:
    """Return once no tier has saved anything for `quiet_s`."""

    async def saved_bytes() -> float:
        totals = await scrape(deployment.servers)
        return sum(total for name, total in totals.items() if name.startswith("kv_tier_saved_bytes"))

    before = None
    while (now := await saved_bytes()) != before:
        before = now
        await asyncio.sleep(quiet_s)


async def empty_pools(deployment: Deployment) -> None:
    headers = {"Authorization": f"Bearer {deployment.api_key}"} if deployment.api_key else {}
    for url in (server + "/reset_prefix_cache" for server in deployment.servers):
        try:
            async with aiohttp.request("POST", url, headers=headers) as reply:
                if reply.status != 200:
                    raise EngineError(f"{url} gave HTTP {reply.status}: {await reply.text()}")
        except (aiohttp.ClientError, TimeoutError) as error:
            raise EngineError(f"cannot reach {url}: {error}") from None


def drop_from_page_cache(recipe: Recipe) -> None:
    """Make the next read of each disk tier's files on this machine go to the disk."""
    for folder in filter(None, {recipe.tiers(name).disk_path for name in recipe.roles}):
        for path in filter(Path.is_file, Path(folder).rglob("*")):
            with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
                os.fsync(file.fileno())  # The kernel keeps any page that it has yet to write.
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
