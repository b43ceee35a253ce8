"""All that the step loop knows about moving KV between servers. No method here blocks.

A transfer moves the KV of one request's prompt, whatever its number of choices. The engine names it with a
key that is never reused. After `hold` or `load`, the engine keeps the transfer's blocks until its one
`Released` event, and nothing else frees them. These are the possible courses of a transfer:

    prefill   hold ................................... Released
    decode    claim, load ... Landed, Released                        (in the same poll)
              claim, load ... LoadFailed ... [Quarantined] ... Released
              claim, cancel                                           (no blocks, and no event)
"""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Protocol

from msgspec import Meta, Struct

from atomlike.protocol.plan import Logprobs, SampledToken


class BlockSpan(Struct, frozen=True, array_like=True):
    """Where one cache group keeps a prompt from position `start` to its end.

    paged: prefill holds from 0, and decode loads from the end of its own prefix hit.
    windowed: prefill holds from `length - window + 1` or earlier, and decode loads from there or later.
    For both, `blocks[0]` is table entry `start // block_tokens`. Its rows before `start` are not written.
    recurrent: `start` is 0, and the one block has the state after the prompt's last token.
    A span with no blocks moves nothing.
    """

    start: int
    blocks: list[int]


class FirstTokenPair(Struct, frozen=True, array_like=True):
    """One choice's first token, sampled with stop tokens masked and with them allowed.

    Decode takes `masked` if the request's min_tokens is above zero.
    """

    masked: SampledToken
    allowed: SampledToken


class Handoff(Struct, frozen=True, array_like=True):
    """What prefill sampled. It travels in the ticket, and decode uses it only once the KV has landed."""

    first_tokens: list[FirstTokenPair]  # by choice
    prompt_logprobs: list[Logprobs] | None = None
    num_cached_tokens: Annotated[int, Meta(ge=0)] = 0  # prefill's prefix hit


class Landed(Struct, frozen=True):
    """The whole transfer has arrived: every rank has its part of the prompt's KV."""

    key: int
    at: float  # time.monotonic() when the transport saw the last part arrive


class LoadFailed(Struct, frozen=True):
    """The KV will not come. Its blocks may still be written, so compute the prompt in others."""

    key: int
    reason: str
    given_up: bool = False  # someone ended the request on prefill, so this is no fault


class Quarantined(Struct, frozen=True):
    """The sender of a failed load does not answer, so its blocks may stay out of use for a long time."""

    key: int


class Released(Struct, frozen=True):
    """Nothing will read or write the transfer's blocks again."""

    key: int
    nbytes: int = 0  # sent or received


TransferEvent = Landed | LoadFailed | Quarantined | Released


class KVConnector(Protocol):
    @property
    def info(self) -> dict[str, Any]:
        """The reply to /kv_transfer_info."""

    def hold(self, key: int, prompt: bytes, spans: Sequence[BlockSpan], handoff: Handoff) -> dict[str, Any]:
        """Prefill: offer a computed prompt, with a span per cache group, and return its `kv_transfer_params`.

        The hold ends when a decode has fetched it, has declined it, or has not renewed it in time.
        """

    def claim(self, key: int, prompt: bytes, kv_transfer_params: Mapping[str, Any]) -> Handoff | None:
        """Decode: check a ticket as its request arrives, and keep its lease alive until `load` or `cancel`.

        Raises RequestError for a ticket that must be refused. None means that it is for another prompt:
        nothing is claimed, and the request should run as a local one. Token ids in the result are in range,
        but the numbers of choices and logprobs are whatever prefill was asked for.
        """

    def load(self, key: int, spans: Sequence[BlockSpan]) -> None:
        """Decode: fetch a claimed prompt. No plan in flight may still touch the blocks."""

    def cancel(self, key: int) -> None:
        """Give up a hold, a claim or a load. A load still gets its events, and may still land.

        Does nothing for a key that has ended.
        """

    def set_fingerprint(self, fingerprint: str) -> None:
        """From now on, pair only with peers whose weights have this fingerprint."""

    def poll(self) -> list[TransferEvent]:
        """The events since the last call, in order. With none it makes no system call."""

    def fileno(self) -> int:
        """A descriptor that is readable exactly while `poll` has events."""

    def close(self) -> None: ...
