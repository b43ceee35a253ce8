"""Helpers for tests that run an app and its clients in one event loop."""

import asyncio
import functools


def in_a_loop(test):
    @functools.wraps(test)
    def run_it(*args, **kwargs):
        asyncio.run(asyncio.wait_for(test(*args, **kwargs), 60))

    return run_it


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)
