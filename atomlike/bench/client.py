"""Send one streamed request to an OpenAI-compatible server, and time what comes back."""

import itertools
import time
from collections.abc import AsyncIterator, Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Self

import aiohttp
import msgspec
from msgspec import Struct

from atomlike.bench.settings import Workload
from atomlike.bench.vocabulary import Content
from atomlike.bench.workloads import BenchTurn, Passage
from atomlike.errors import ConfigError

_QUOTED_CHARACTERS = 200
_SERVER_INFO_LIMIT_S = 10


@dataclass
class RequestResult:
    """One request's result. `arrivals` has the seconds from sending to each chunk that had tokens."""

    input_len: int
    output_len: int = 0
    cached_len: int = 0
    arrivals: list[float] = field(default_factory=list)
    latency: float = 0.0
    error: str = ""


class _ChunkChoice(Struct):
    text: str | None = None
    delta: dict[str, Any] | None = None
    token_ids: list[int] | None = None
    finish_reason: str | None = None

    def has_tokens(self) -> bool:
        """An empty chunk counts, since a token may have no text yet, unless it gives a role or a finish
        reason.
        """
        delta = self.delta or {}
        if self.text or self.token_ids or any(value for key, value in delta.items() if key != "role"):
            return True
        return self.finish_reason is None and not delta.get("role")


class _PromptDetails(Struct):
    cached_tokens: int | None = None


class _Usage(Struct):
    prompt_tokens: int
    completion_tokens: int
    prompt_tokens_details: _PromptDetails | None = None


class _Chunk(Struct):
    choices: list[_ChunkChoice] | None = None
    usage: _Usage | None = None
    error: Any = None


class _ForcedAcceptance(Struct):
    forced_acceptance_length: float | None = None


class _RequestFailed(Exception):
    pass


_decode_chunk = msgspec.json.Decoder(_Chunk).decode


class Client:
    def __init__(self, base_url: str, workload: Workload, api_key: str | None = None) -> None:
        if not base_url.startswith(("http://", "https://")):
            raise ConfigError(f"--base-url must begin with http:// or https://, unlike {base_url!r}")
        self.base_url = base_url.rstrip("/").removesuffix("/v1")
        self.workload = workload
        self._session = aiohttp.ClientSession(
            # An idle connection is dropped before a server would, so that no request races its closing.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=1),
            timeout=aiohttp.ClientTimeout(sock_connect=60, sock_read=workload.request_timeout),
            headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def served_model(self) -> str:
        url = self.base_url + "/v1/models"
        try:
            async with self._session.get(url, raise_for_status=True) as reply:
                return (await reply.json(content_type=None))["data"][0]["id"]
        except (aiohttp.ClientError, ValueError, LookupError, TypeError) as error:
            raise ConfigError(f"cannot learn the model's name from {url}: {error}") from None

    async def forced_acceptance_length(self) -> float | None:
        """What /server_info says. It is None for a server that does not say, as other engines do not."""
        timeout = aiohttp.ClientTimeout(total=_SERVER_INFO_LIMIT_S)
        try:
            async with self._session.get(self.base_url + "/server_info", timeout=timeout) as reply:
                return msgspec.json.decode(
                    await reply.read(), type=_ForcedAcceptance
                ).forced_acceptance_length
        except (aiohttp.ClientError, OSError, msgspec.DecodeError, UnicodeError):
            return None

    async def send(
        self, model: str, turn: BenchTurn, on_first_token: Callable[[], object] = object
    ) -> RequestResult:
        """Send one request. A failure is recorded in the result's `error`, and is not raised."""
        body = aiohttp.BytesPayload(
            msgspec.json.encode(self._body(model, turn)), content_type="application/json"
        )
        outcome = RequestResult(turn.input_len)
        sent = time.perf_counter()
        try:
            async with self._session.post(self.base_url + self.workload.endpoint, data=body) as reply:
                if reply.status != 200:
                    raise _RequestFailed(f"HTTP {reply.status}: {await reply.text(errors='replace')}")
                await _read_stream(reply, sent, outcome, on_first_token)
        except _RequestFailed as error:
            outcome.error = str(error)[:_QUOTED_CHARACTERS]
        except (aiohttp.ClientError, OSError, msgspec.DecodeError, UnicodeError) as error:
            outcome.error = f"{type(error).__name__}: {error}"[:_QUOTED_CHARACTERS]
        return outcome

    def _body(self, model: str, turn: BenchTurn) -> dict[str, Any]:
        body: dict[str, Any] = {
            "model": model,
            "max_tokens": turn.output_len,
            "temperature": self.workload.temperature,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        if self.workload.ignore_eos:
            body["ignore_eos"] = True
        if not self.workload.chat:
            return body | {"prompt": _join(turn.passages)}
        by_role = itertools.groupby(turn.passages, key=lambda passage: passage.role)
        return body | {"messages": [{"role": role, "content": _join(passages)} for role, passages in by_role]}


def _join(passages: Iterable[Passage]) -> Content:
    contents: list[Any] = [passage.content for passage in passages]
    return "".join(contents) if isinstance(contents[0], str) else list(itertools.chain(*contents))


async def _read_stream(
    reply: aiohttp.ClientResponse, sent: float, outcome: RequestResult, on_first_token: Callable[[], object]
) -> None:
    finished, usage = False, None
    async for arrived, data in _events(reply):
        chunk = _decode_chunk(data)
        if chunk.error is not None:
            raise _RequestFailed(f"error in the stream: {chunk.error}")
        usage = chunk.usage or usage
        for choice in chunk.choices or ():
            finished = finished or choice.finish_reason is not None
            outcome.latency = arrived - sent
            if choice.has_tokens() or (finished and not outcome.arrivals):
                if not outcome.arrivals:
                    on_first_token()
                outcome.arrivals.append(outcome.latency)
            if choice.finish_reason in ("abort", "error"):
                raise _RequestFailed(f"finish_reason {choice.finish_reason}")
    if not finished:
        raise _RequestFailed("the stream ended without a finish_reason")
    outcome.output_len = len(outcome.arrivals)
    if usage is not None:
        outcome.input_len, outcome.output_len = usage.prompt_tokens, usage.completion_tokens
        outcome.cached_len = (usage.prompt_tokens_details or _PromptDetails()).cached_tokens or 0


async def _events(reply: aiohttp.ClientResponse) -> AsyncIterator[tuple[float, bytes]]:
    """Each server-sent event's data, with the time at which it was read."""
    partial = b""
    async for received in reply.content.iter_any():
        now = time.perf_counter()
        *lines, partial = (partial + received).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and (data := line[5:].strip()) not in (b"", b"[DONE]"):
                yield now, data
