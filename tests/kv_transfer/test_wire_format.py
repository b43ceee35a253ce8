"""The bytes that a prefill and a decode exchange, as of layout version 1.

The two may run different releases, so the names here are spelled out and not taken from the code. If a rename
fails a test, give the class its old `tag`, or the field its old name with `msgspec.field(name=...)`.
A change that an older peer could not read needs a new LAYOUT_VERSION.
"""

import base64
import hashlib
import hmac
import socket

import msgspec
import pytest

from atomlike.kv_transfer.copy_list import BATCH_BYTES
from atomlike.kv_transfer.pd import messages
from atomlike.kv_transfer.pd import ticket as tickets
from atomlike.kv_transfer.pd.pools import SEAL_BYTES
from atomlike.protocol.kv_connector import BlockSpan, FirstTokenPair, Handoff, Released
from atomlike.protocol.plan import Logprobs, SampledToken
from tests.kv_transfer.rig import Side, prompt_of

SECRET = "shared secret"
IDENTITY = {
    "layout_version": 1,
    "kv_connector": "mooncake",
    "protocol": "rdma",
    "dtype": "bfloat16",
    "kv_cache_dtype": "float16",
    "model": "abc",
}
KIND = {"name": "windowed", "window": 24}
PART = {
    "kind": KIND,
    "layer": 3,
    "name": "k",
    "dtype": "float16",
    "rows": 16,
    "first_head": 2,
    "heads": 1,
    "total_heads": 4,
    "width": 8,
}
POOL_LAYOUT = {
    "kind": KIND,
    "parts": [PART],
    "offsets": [64],
    "block_bytes": 320,
    "blocks": 10,
    "address": 4096,
    "device": "cpu",
    "context_rank": 1,
    "context_size": 2,
    "shared_path": "/dev/shm/atomlike-pool",
}
REGION = {"name": "127.0.0.1:15000", "token": "a1", "address": 4096, "nbytes": 3200}
RANK = {
    "host": "node-1",
    "port": 7000,
    "place": "somewhere",
    "bound_host": "127.0.0.1",
    "layouts": [POOL_LAYOUT],
    "pools": [REGION, None],
    "scatters": True,
    "protocol": "rdma",
    "nics": ["ionic_0"],
}
SPANS = [[16, [4, 5]]]
FIELDS_BY_TAG = {
    "Ready": {},
    "Refused": {"reason": "no"},
    "Hello": {"identity": IDENTITY, "engine_id": "e", "session": "s", "receivers": [RANK], "checksum": True},
    "Pull": {"key": 1, "transfer_id": "t", "spans": SPANS},
    "Renew": {"transfer_ids": {1: "t"}},
    "Cancel": {"key": 1},
    "Progress": {},
    "Done": {"key": 1, "nbytes": 2, "error": "no"},
    "Release": {"transfer_id": "t"},
    "Pair": {"session": "s", "senders": [RANK], "receivers": [RANK], "checksum": True},
    "Send": {"key": 1, "length": 40, "held": SPANS, "wanted": SPANS},
    "Link": {"session": "s"},
    "Inbox": {"region": REGION},
    "Scatter": {"group": 1, "offsets": b"o", "lengths": b"l", "seal": b"s"},
    "Verify": {"group": 1, "offsets": b"o", "lengths": b"l", "checksum": 2},
    "Seal": {"seal": b"s", "reached": {1: 2}},
    "Admit": {"session": "s"},
    "Fence": {},
}
HANDOFF = msgspec.msgpack.encode([[[[7, None], [2, [-0.5, [3], [-0.25]]]]], [[-1.5, [4], [-1.0]]]])
# The signature covers these fields in this order.
TICKET = IDENTITY | {
    "remote_host": "127.0.0.1",
    "remote_handshake_port": 7000,
    "remote_engine_id": "e",
    "transfer_id": "t",
    "lease_ms": 30_000,
    "prompt_sha256": "p",
    "first_token_id": 2,
    "handoff": HANDOFF,
}


def decode_message(tag):
    return messages.DIALECT.decoder.decode(msgspec.msgpack.encode({"type": tag, **FIELDS_BY_TAG[tag]}))


@pytest.mark.parametrize("tag", FIELDS_BY_TAG)
def test_a_message_keeps_its_tag_and_its_field_names(tag):
    sent_again = msgspec.msgpack.decode(msgspec.msgpack.encode(decode_message(tag)))
    assert sent_again == {"type": tag, **FIELDS_BY_TAG[tag]}


def test_every_message_is_listed():
    tags = {kind.__struct_config__.tag for kind in messages.PDMessage.__subclasses__()}
    assert tags | {"Refused"} == FIELDS_BY_TAG.keys()


def test_a_block_span_keeps_the_order_of_its_fields():
    assert decode_message("Pull").spans == [BlockSpan(start=16, blocks=[4, 5])]


def test_a_ticket_keeps_its_fields_its_signature_and_its_handoff(monkeypatch):
    monkeypatch.setenv("ATOMLIKE_PD_SECRET", SECRET)
    params = TICKET | {
        "do_remote_prefill": True,
        "do_remote_decode": False,
        "handoff": base64.b64encode(HANDOFF).decode(),
        "signature": hmac.digest(SECRET.encode(), b"ticket" + msgspec.msgpack.encode(TICKET), "sha256").hex(),
    }
    ticket = tickets.read(params)
    assert tickets.issue(ticket) == params
    logprobs = Logprobs(logprob=-0.5, top_ids=[3], top_logprobs=[-0.25])
    pair = FirstTokenPair(masked=SampledToken(7, None), allowed=SampledToken(token=2, logprobs=logprobs))
    handoff = Handoff(first_tokens=[pair], prompt_logprobs=[Logprobs(-1.5, [4], [-1.0])])
    assert tickets.read_handoff(ticket, vocab_size=100) == handoff
    # A hand-off may gain fields at its end. An older decode skips them, as this one skips the last here.
    fields, with_hit = msgspec.msgpack.decode(HANDOFF), msgspec.structs.replace(handoff, num_cached_tokens=32)
    for scores in (fields[0][0][1][1], fields[1][0]):  # The same holds for logprobs, which gained a rank.
        scores.append(None)
    assert msgspec.msgpack.encode(with_hit) == msgspec.msgpack.encode([*fields, 32])
    assert msgspec.msgpack.decode(msgspec.msgpack.encode([*fields, 32, "later"]), type=Handoff) == with_hit


def test_a_prefill_understands_the_greeting_and_the_framing(monkeypatch):
    monkeypatch.setenv("ATOMLIKE_PD_SECRET", SECRET)
    prefill, prompt = Side("kv_producer"), prompt_of(5)
    held, ticket = prefill.hold(prompt)
    assert ticket.keys() - TICKET.keys() == {
        "do_remote_prefill",
        "do_remote_decode",
        "signature",
        "tp_size",
        "dp_rank",
    }
    assert ticket["prompt_sha256"] == hashlib.sha256(prompt).hexdigest()

    def mac(role, challenges, number, body):
        key = hmac.digest(SECRET.encode(), role + challenges, "sha256")
        return hmac.digest(key, number.to_bytes(8, "little") + body, "sha256")

    greeting, ours = b"atomlike-pd\x01\x00", bytes(range(16))
    address = ("127.0.0.1", ticket["remote_handshake_port"])
    with socket.create_connection(address, timeout=60) as connection, connection.makefile("rb") as reader:
        assert reader.read(len(greeting)) == greeting
        theirs = reader.read(16)
        connection.sendall(greeting + ours + mac(b"client", ours + theirs, 0, b""))
        assert reader.read(32) == mac(b"server", theirs + ours, 0, b"")
        body = msgspec.msgpack.encode({"type": "Release", "transfer_id": ticket["transfer_id"]})
        connection.sendall(len(body).to_bytes(4, "little") + body + mac(b"client", ours + theirs, 1, body))
        assert prefill.wait(held, timeout=20) == [Released(held)]


def test_the_seal_keeps_its_place_in_the_staging_buffer():
    assert (BATCH_BYTES, SEAL_BYTES) == (4 << 20, 16)
