"""Seeds for the requests that have none, on an engine that has a seed."""

import hashlib
import zlib
from collections import Counter

from msgspec.structs import replace

from atomlike.protocol.engine_messages import EngineCoreRequest
from atomlike.protocol.sampling import GREEDY_BELOW

REMEMBERED_PROMPTS = 1 << 16


class RequestSeeds:
    """A request's seed depends on its prompt and on how often that has come before.

    Concurrent requests arrive in another order in each run, which one counter for all would not survive.
    """

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._counts: Counter[int] = Counter()
        self._round = 0  # This rises when the counts are forgotten, so that no seed is given twice.

    def seeded(self, request: EngineCoreRequest) -> EngineCoreRequest:
        if request.params.seed is not None or request.params.temperature < GREEDY_BELOW:
            return request
        # Prompts whose hashes collide share a count, and still get different seeds.
        prompt = zlib.crc32(request.prompt, zlib.crc32(request.cache_salt.encode()))
        if prompt not in self._counts and len(self._counts) >= REMEMBERED_PROMPTS:
            self._counts.clear()
            self._round += 1
        self._counts[prompt] += 1
        text = f"{self._seed} {self._round} {prompt} {self._counts[prompt]}"
        seed = int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())
        return replace(request, params=replace(request.params, seed=seed))
