"""Running several coroutines as one."""

import asyncio
from collections.abc import Coroutine, Sequence
from typing import Any, TypeVar

T = TypeVar("T")


async def all_or_none(coroutines: Sequence[Coroutine[Any, Any, T]]) -> list[T]:
    """Run the coroutines as tasks. The first exception cancels the others, and is raised unwrapped."""
    # A cancelled TaskGroup leaves a reference cycle, which would keep the prompts until a full collection.
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        return await asyncio.gather(*tasks)
    finally:
        while tasks:
            tasks.pop().cancel()
