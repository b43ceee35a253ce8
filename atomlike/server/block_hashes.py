"""/block_hashes tells a router under which hashes this server would cache a request's prompt.

The hashes cover the chat template's output, the salt and the caller's API key. By asking, a router gets
exactly the server's own, and needs no tokenizer or model files.
"""

import asyncio

from atomlike.engine.kv_cache.tokens import SequenceTokens
from atomlike.errors import RequestError
from atomlike.protocol.engine_messages import EngineCoreRequest
from atomlike.protocol.kv_events import BlockHashing, short_hashes
from atomlike.server.http.openapi import Operation
from atomlike.server.http.request import RawRequest
from atomlike.server.routes import ROUTES

HASH_DTYPE = "<u8"
BLOCK_HASHES = Operation(
    "POST",
    "/block_hashes",
    "The block hashes of a request to the path in `?route=`, as little-endian uint64",
    request=dict[str, object],
    response=bytes,
    media_type="application/octet-stream",
    any_origin=True,
)
_BLOCKS_PER_YIELD = 1024  # Hashing this many takes about a millisecond.


def named_route(request: RawRequest) -> str:
    paths = [path for path, route in ROUTES.items() if route.runs_model]
    if (path := request.query_params.get("route", "")) not in paths:
        raise RequestError("route", f"must be in the URL's query, as one of {', '.join(paths)}")
    return path


async def hash_prompt(request: EngineCoreRequest, hashing: BlockHashing) -> bytes:
    """The hash of each block that could be part of a prefix hit, which leaves out the prompt's last token."""
    size = hashing.block_size
    tokens = SequenceTokens(request.prompt, request.cache_salt, size, hashing.lookahead)
    ends = range(size, tokens.prompt_len, size)
    parts = []
    for first in range(0, len(ends), _BLOCKS_PER_YIELD):
        hashes = short_hashes(tokens.block_hashes(ends[first : first + _BLOCKS_PER_YIELD]))
        parts.append(hashes.astype(HASH_DTYPE).tobytes())
        await asyncio.sleep(0)
    return b"".join(parts)
