"""The ticket: the `kv_transfer_params` that prefill returns, which tell decode where to fetch the KV."""

import contextlib
import hashlib
import hmac
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from atomlike import envs
from atomlike.config import KVTransferConfig
from atomlike.errors import RequestError
from atomlike.kv_transfer.channel import PeerError, connect, untrusted_reason
from atomlike.kv_transfer.pd import messages
from atomlike.kv_transfer.pd.messages import PeerIdentity, ReleaseLease
from atomlike.protocol.executor import WorkerInfo
from atomlike.protocol.kv_connector import Handoff

PROTOCOL_ADVICE = (
    'Unless "protocol" is set, a host with no usable RDMA NIC takes TCP, and its log says why. '
    'Mend that host, or set "protocol": "tcp" on both servers'
)

_Name = Annotated[str, Meta(min_length=1, max_length=255)]


class Ticket(PeerIdentity, frozen=True, kw_only=True):
    """Routers re-encode a ticket as JSON, which may round a float or a long integer, so it has neither.

    The signature covers the fields in this order, so their order is part of the wire format.
    """

    remote_host: _Name
    remote_handshake_port: Annotated[int, Meta(ge=1, le=65535)]
    remote_engine_id: _Name
    transfer_id: _Name
    lease_ms: Annotated[int, Meta(ge=1, lt=2**53)]
    prompt_sha256: _Name
    first_token_id: int
    handoff: bytes  # a Handoff in MessagePack


def identify(transfer: KVTransferConfig, info: WorkerInfo, protocol: str) -> PeerIdentity:
    """Build this server's identity. `protocol` is the one in use, since the config may only say "auto"."""
    return PeerIdentity(
        layout_version=messages.LAYOUT_VERSION,
        kv_connector=transfer.kv_connector,
        protocol=protocol,
        dtype=info.dtype,
        kv_cache_dtype=info.kv_cache_dtype,
        model=info.fingerprint,
    )


def check_compatible(prefill: PeerIdentity, decode: PeerIdentity) -> None:
    for field in PeerIdentity.__struct_fields__:
        if getattr(prefill, field) != getattr(decode, field):
            advice = f". {PROTOCOL_ADVICE}" if field == "protocol" else ""
            raise _refusal(field, _differs(getattr(prefill, field), getattr(decode, field)) + advice)


def digest(prompt: bytes) -> str:
    return hashlib.sha256(prompt).hexdigest()


def issue(ticket: Ticket) -> dict[str, Any]:
    params = {"do_remote_prefill": True, "do_remote_decode": False, **msgspec.to_builtins(ticket)}
    if secret := envs.PD_SECRET.get():
        params["signature"] = _signature(ticket, secret)
    return params


def read(params: Mapping[str, Any]) -> Ticket:
    """Parse and authenticate a ticket, or raise RequestError. Fields that a router has added are ignored."""
    if (version := params.get("layout_version")) not in (None, messages.LAYOUT_VERSION):
        raise _refusal("layout_version", _differs(version, messages.LAYOUT_VERSION))
    try:
        ticket = msgspec.convert(params, Ticket)
    except (msgspec.ValidationError, UnicodeError) as error:
        problem, _, field = str(error).partition(" - at `$.")
        raise _refusal(field.rstrip("`"), f"{problem}; send prefill's object as it came") from None
    if secret := envs.PD_SECRET.get():
        given = str(params.get("signature")).encode(errors="replace")
        if not hmac.compare_digest(given, _signature(ticket, secret).encode()):
            raise _refusal(
                "signature", f"the ticket was changed, or prefill has another {envs.PD_SECRET.name}"
            )
    if reason := untrusted_reason(ticket.remote_host):
        raise _refusal("remote_host", reason)
    return ticket


def read_handoff(ticket: Ticket, vocab_size: int) -> Handoff:
    try:
        handoff = msgspec.msgpack.decode(ticket.handoff, type=Handoff)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise _refusal("handoff", str(error)) from None
    sampled = [variant for first in handoff.first_tokens for variant in (first.masked, first.allowed)]
    scores = [variant.logprobs for variant in sampled if variant.logprobs] + (handoff.prompt_logprobs or [])
    ids = [variant.token for variant in sampled] + [token for score in scores for token in score.top_ids]
    if not sampled or not 0 <= min(ids) <= max(ids) < vocab_size:
        raise _refusal("handoff", f"it needs token ids from 0 to {vocab_size - 1}")
    if any(len(score.top_ids) != len(score.top_logprobs) for score in scores):
        raise _refusal("handoff", "its alternatives and their logprobs differ in number")
    if ticket.first_token_id != handoff.first_tokens[0].allowed.token:
        raise _refusal("first_token_id", "it is not the token that prefill sampled")
    return handoff


async def release(ticket: Ticket) -> None:
    """Tell prefill that no decode will come. If this fails, the lease runs out instead."""
    with contextlib.suppress(PeerError):
        channel = await connect(ticket.remote_host, ticket.remote_handshake_port, "prefill", messages.DIALECT)
        channel.send(ReleaseLease(ticket.transfer_id))
        channel.close()


def _signature(ticket: Ticket, secret: str) -> str:
    return hmac.new(secret.encode(), b"ticket" + msgspec.msgpack.encode(ticket), "sha256").hexdigest()


def _differs(prefill: object, decode: object) -> str:
    return f"prefill has {prefill!r:.80} and decode has {decode!r:.80}; they must be the same"


def _refusal(field: str, reason: str) -> RequestError:
    return RequestError(f"kv_transfer_params.{field}".rstrip("."), reason)
