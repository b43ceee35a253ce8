"""Peers that die, freeze, lie or restart, and messages that come late, twice or never."""

import asyncio
import random
import signal
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from subprocess import PIPE, Popen

import msgspec
import pytest
import torch

from atomlike.config import KVTransferConfig
from atomlike.errors import ConfigError
from atomlike.kv_transfer import channel
from atomlike.kv_transfer.channel import PeerError, connect, run_in_background
from atomlike.kv_transfer.copy_list import BATCH_BYTES, CopyList
from atomlike.kv_transfer.pd import consumer, messages, prefault, receiver, sender
from atomlike.kv_transfer.pd.messages import Ack, OpenLink
from atomlike.kv_transfer.pd.producer import Producer
from atomlike.kv_transfer.transports import MemoryRegion, TransportError
from atomlike.kv_transfer.transports.mooncake import MooncakeTransport
from atomlike.kv_transfer.transports.shm import ShmTransport
from atomlike.protocol.kv_connector import BlockSpan, Landed, LoadFailed, Quarantined, Released
from tests.kv_transfer import flaky
from tests.kv_transfer.layouts import Shape
from tests.kv_transfer.rig import BLOCKS, RemotePrefill, Side, prompt_of
from tests.support.mooncake import need_mooncake, need_no_nic
from tests.support.processes import environment, free_port, wait_until

PROMPT = prompt_of(100)


def fetch(decode, ticket, prompt=PROMPT):
    """Load a ticket and return the first event. If the KV landed, its bytes have been checked."""
    key = decode.claim(prompt, ticket)
    spans = decode.load(key, prompt)
    outcome = decode.wait(key)[0]
    assert not isinstance(outcome, Landed) or decode.has(spans, prompt)
    return outcome


def kinds(events):
    return [type(event) for event in events]


def stays_quiet(side, seconds=0.3):
    return side.pump(seconds) == []


@pytest.fixture
def intercept(monkeypatch):
    """Set `intercept.write(write, source, pieces)` to intercept each write to the shm transport."""
    real = ShmTransport.open

    class Interceptor:
        write = staticmethod(lambda write, *what: write(*what))

    def intercepted(self, region):
        write = real(self, region)
        return lambda *what: Interceptor.write(write, *what)

    monkeypatch.setattr(ShmTransport, "open", intercepted)
    return Interceptor


def is_seal(pieces):
    return pieces.targets[0] == BATCH_BYTES


def stall_one_write(intercept):
    """Make the next write of KV set `stalled` and then wait for `go`. Returns those two events."""
    stalled, go, once = threading.Event(), threading.Event(), threading.Lock()

    def write(write, source, pieces):
        if not is_seal(pieces) and once.acquire(blocking=False):
            stalled.set()
            go.wait(60)
        write(source, pieces)

    intercept.write = write
    return stalled, go


def test_an_unclaimed_hold_expires(monkeypatch):
    monkeypatch.setenv("ATOMLIKE_PD_LEASE_S", "0.1")
    prefill, decode = Side("kv_producer"), Side("kv_consumer")
    held, ticket = prefill.hold(PROMPT)
    assert prefill.wait(held, timeout=20) == [Released(held)]
    assert "lease ran out" in fetch(decode, ticket).reason


def test_a_hold_that_was_given_up_is_no_fault_at_decode(caplog):
    prefill, decode = Side("kv_producer"), Side("kv_consumer")
    held, ticket = prefill.hold(PROMPT)
    prefill.connector.cancel(held)
    prefill.wait(held)
    assert fetch(decode, ticket).given_up and "failed" not in caplog.text


def test_a_bug_on_one_connection_fails_only_its_transfer(monkeypatch):
    prefill, decode = Side("kv_producer"), Side("kv_consumer")
    with monkeypatch.context() as patch:
        patch.setattr(Producer, "take", lambda *_: 1 / 0)
        assert "ZeroDivisionError" in fetch(decode, prefill.hold(PROMPT)[1]).reason
    assert isinstance(fetch(decode, prefill.hold(PROMPT)[1]), Landed)


def test_a_claim_outlasts_the_lease_and_its_cancel_ends_it(monkeypatch):
    monkeypatch.setenv("ATOMLIKE_PD_LEASE_S", "1")
    prefill, decode = Side("kv_producer"), Side("kv_consumer")
    tickets = [prefill.hold(PROMPT) for _ in range(2)]
    keys = [decode.claim(PROMPT, ticket) for _, ticket in tickets]
    assert stays_quiet(prefill, 1.6)
    decode.connector.cancel(keys[0])
    prefill.wait(tickets[0][0])
    decode.load(keys[1], PROMPT)
    decode.wait(keys[1])
    assert kinds(decode.events) == [Landed, Released]


def test_a_cancelled_claim_frees_prefill_long_before_the_lease():
    prefill, decode = Side("kv_producer"), Side("kv_consumer")
    held, ticket = prefill.hold(PROMPT)
    decode.connector.cancel(decode.claim(PROMPT, ticket))
    prefill.wait(held, timeout=20)


def test_nothing_lands_until_the_last_rank_has_its_part(intercept):
    prefill, decode = Side("kv_producer", shape=Shape(pp=2)), Side("kv_consumer", shape=Shape(tp=2))
    stalled, go = stall_one_write(intercept)
    key = decode.claim(PROMPT, prefill.hold(PROMPT)[1])
    spans = decode.load(key, PROMPT)
    wait_until(lambda: stalled.is_set() and decode.bytes_written(), "the other stage's part")
    assert stays_quiet(decode) and stays_quiet(prefill, 0)
    go.set()
    assert kinds(decode.wait(key)) == [Landed, Released] and decode.has(spans, PROMPT)


def test_an_aborted_load_keeps_its_blocks_until_the_writer_stops(intercept):
    prefill, decode = Side("kv_producer"), Side("kv_consumer")
    stalled, go = stall_one_write(intercept)
    held, ticket = prefill.hold(PROMPT)
    key = decode.claim(PROMPT, ticket)
    decode.load(key, PROMPT)
    stalled.wait(60)
    decode.connector.cancel(key)
    assert stays_quiet(decode)
    go.set()
    assert kinds(decode.wait(key)) == [LoadFailed, Released]
    prefill.wait(held)


def test_silence_fails_a_load_but_does_not_free_it(intercept, monkeypatch):
    prefill, decode = Side("kv_producer"), Side("kv_consumer")
    assert isinstance(fetch(decode, prefill.hold(PROMPT)[1]), Landed)
    _, go = stall_one_write(intercept)
    with monkeypatch.context() as impatient:
        impatient.setattr(channel, "SILENCE_S", 0.5)
        key = decode.claim(PROMPT, prefill.hold(PROMPT)[1])
        decode.load(key, PROMPT)
        assert kinds(decode.wait(key, Quarantined)) == [LoadFailed, Quarantined]
    assert isinstance(fetch(decode, prefill.hold(PROMPT)[1]), Landed)  # a new session, beside the stuck one
    assert stays_quiet(decode) and key in decode.allocated
    go.set()
    decode.wait(key)


def test_a_failed_write_costs_one_transfer_and_not_the_pair(intercept):
    prefill, decode = Side("kv_producer"), Side("kv_consumer")
    queued = decode.claim(PROMPT, prefill.hold(PROMPT)[1])

    def fail(write, source, pieces):
        if not is_seal(pieces):
            intercept.write = lambda write, *what: write(*what)
            raise TransportError("the cable is out")
        write(source, pieces)

    intercept.write = fail
    held, ticket = prefill.hold(PROMPT)
    assert fetch(decode, ticket).reason == "the cable is out"
    prefill.wait(held)
    decode.load(queued, PROMPT)
    assert kinds(decode.wait(queued)) == [Landed, Released]


def test_the_checksum_waits_for_a_write_that_was_reported_early(intercept):
    late = ThreadPoolExecutor(1)  # It keeps the writes in order, as a connection does.

    def deliver(write, *what):
        time.sleep(0.03)
        write(*what)

    intercept.write = lambda write, source, pieces: late.submit(deliver, write, source.clone(), pieces)
    prefill, decode = Side("kv_producer"), Side("kv_consumer", transfer={"checksum": True})
    assert isinstance(fetch(decode, prefill.hold(PROMPT)[1]), Landed)


def test_success_reported_early_does_not_count_as_landing(intercept):
    prefill, decode = Side("kv_producer"), Side("kv_consumer")
    assert isinstance(fetch(decode, prefill.hold(PROMPT)[1]), Landed)
    on_the_wire = []
    intercept.write = lambda *what: on_the_wire.append(what)
    key = decode.claim(PROMPT, prefill.hold(PROMPT)[1])
    spans = decode.load(key, PROMPT)
    wait_until(lambda: on_the_wire and is_seal(on_the_wire[-1][2]), "the last write")
    assert stays_quiet(decode, 0.2)
    for write, *what in on_the_wire:
        write(*what)
    assert kinds(decode.wait(key)) == [Landed, Released] and decode.has(spans, PROMPT)


def interrupt_a_load(intercept, cause):
    """Start a load that stops after its first batch, while that batch is reported as written but is not.

    Returns the decode side, the load's key and the delayed writes, which end with a seal if one was written.
    """
    prefill, decode = Side("kv_producer"), Side("kv_consumer")
    assert isinstance(fetch(decode, prefill.hold(PROMPT)[1]), Landed)
    delayed, resume = [], threading.Event()

    def report_early(write, source, pieces):
        delayed.append((write, source.clone(), pieces))
        resume.wait(60)

    intercept.write = report_early
    key = decode.claim(PROMPT, prefill.hold(PROMPT)[1])
    spans = decode.allocate(key, PROMPT)
    if cause == "bad plan":  # Each cache group is a batch, and the second one names a block outside its pool.
        spans = [spans[0], BlockSpan(0, [BLOCKS]), *spans[2:]]
    decode.connector.load(key, spans)
    wait_until(lambda: delayed, "the first batch")
    if cause == "cancel":
        decode.connector.cancel(key)
        assert stays_quiet(decode)  # This also gives the cancellation time to reach the sender.
    resume.set()
    return decode, key, delayed


@pytest.mark.parametrize(("cause", "reason"), [("cancel", "cancelled"), ("bad plan", "outside the")])
def test_an_interrupted_load_keeps_its_blocks_until_its_writes_have_arrived(
    intercept, monkeypatch, cause, reason
):
    monkeypatch.setattr(receiver, "SEAL_WAIT_S", 60)
    decode, key, delayed = interrupt_a_load(intercept, cause)
    assert stays_quiet(decode, 0.5)
    wait_until(lambda: is_seal(delayed[-1][2]), "the seal")
    for write, *what in delayed:
        write(*what)
    events = decode.wait(key)
    assert kinds(events) == [LoadFailed, Released] and reason in events[0].reason


@pytest.mark.parametrize("cause", ["cancel", "bad plan"])
def test_an_interrupted_load_whose_writes_never_arrive_is_quarantined(intercept, monkeypatch, cause):
    monkeypatch.setattr(receiver, "SEAL_WAIT_S", 0.1)
    decode, key, _ = interrupt_a_load(intercept, cause)
    events = decode.wait(key)
    assert kinds(events) == [LoadFailed, Quarantined, Released] and "never arrived" in events[0].reason


@pytest.mark.parametrize("asker", ["kv_producer", "kv_consumer"])
def test_the_checksum_catches_a_wrong_byte(intercept, asker):
    def corrupt(write, source, pieces):
        source = source.clone()
        source[pieces.sources[-1]] ^= not is_seal(pieces)
        write(source, pieces)

    intercept.write = corrupt
    prefill, decode = (
        Side(role, transfer={"checksum": role == asker}) for role in ("kv_producer", "kv_consumer")
    )
    assert "wrong checksum" in fetch(decode, prefill.hold(PROMPT)[1]).reason


def test_the_trial_names_a_data_port_that_cannot_be_reached(monkeypatch):
    prefill = Side("kv_producer", "mooncake")
    real, closed = MooncakeTransport.__init__, f"127.0.0.1:{free_port()}"
    monkeypatch.setattr(
        MooncakeTransport, "__init__", lambda self, *a: real(self, *a) or setattr(self, "_name", closed)
    )
    held, ticket = prefill.hold(PROMPT)
    reason = fetch(Side("kv_consumer", "mooncake"), ticket).reason
    assert "the trial transfer" in reason and closed in reason
    prefill.wait(held, timeout=20)


def test_the_trial_fails_when_its_bytes_go_elsewhere(intercept, monkeypatch):
    monkeypatch.setattr(receiver, "SEAL_WAIT_S", 0.05)
    intercept.write = lambda *_: None
    reason = fetch(Side("kv_consumer"), Side("kv_producer").hold(PROMPT)[1]).reason
    assert "the trial transfer to decode rank 0 at 127.0.0.1:" in reason and "never arrived" in reason


def test_the_trial_does_not_hang(intercept, monkeypatch):
    monkeypatch.setattr(sender, "TRIAL_S", 0.5)
    go = threading.Event()
    intercept.write = lambda *_: go.wait(60)
    reason = fetch(Side("kv_consumer"), Side("kv_producer").hold(PROMPT)[1]).reason
    go.set()
    assert "does not answer" in reason


@pytest.mark.slow
@pytest.mark.parametrize("connector", ["shm", "mooncake"])
def test_a_frozen_prefill_holds_its_targets_until_it_dies(connector, monkeypatch):
    decode = Side("kv_consumer", connector)
    with RemotePrefill(connector) as prefill:
        first, second, third = (prefill.hold(100) for _ in range(3))
        assert isinstance(fetch(decode, first), Landed)
        monkeypatch.setattr(channel, "SILENCE_S", 0.3)
        prefill.process.send_signal(signal.SIGSTOP)
        key = decode.claim(PROMPT, second)
        decode.load(key, PROMPT)
        assert "silent" in decode.wait(key, Quarantined)[0].reason
        assert stays_quiet(decode, 0.3 + MooncakeTransport.settle_s * (connector == "mooncake"))
    decode.wait(key)
    assert "cannot reach prefill" in fetch(decode, third).reason


BARE_MOONCAKE = """
import ctypes, sys
from atomlike.kv_transfer.mooncake_ports import retry_if_port_taken
from atomlike.kv_transfer.transports.mooncake import _start_engine
engine = retry_if_port_taken(lambda: _start_engine("127.0.0.1", "tcp", ""))
memory = ctypes.create_string_buffer(8)
engine.register_memory(ctypes.addressof(memory), 8)
print(engine.get_rpc_port(), ctypes.addressof(memory), flush=True)
sys.stdin.readline()
print(memory.raw[0], flush=True)
"""


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["tcp", "auto"])
def test_mooncake_reaches_a_peer_that_restarts_on_the_same_address(protocol):
    need_no_nic() if protocol == "auto" else need_mooncake()
    transport = MooncakeTransport(KVTransferConfig(kv_role="kv_producer", protocol=protocol), "127.0.0.1")
    source, _ = transport.buffer(8)
    env = environment({"MC_FORCE_TCP": "1"})

    async def pump(reader, writer):
        while data := await reader.read(1 << 16):
            writer.write(data)

    async def forward(near_reader, near_writer):  # Mooncake picks its own port, so this keeps the address
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        asking = asyncio.create_task(pump(near_reader, far_writer))
        await pump(far_reader, near_writer)
        asking.cancel()
        near_writer.close()
        far_writer.close()

    front = run_in_background(asyncio.start_server(forward, "127.0.0.1", 0))
    name = f"127.0.0.1:{front.sockets[0].getsockname()[1]}"
    for incarnation in (1, 2):
        with Popen([sys.executable, "-c", BARE_MOONCAKE], stdin=PIPE, stdout=PIPE, env=env) as peer:
            port, address = map(int, peer.stdout.readline().split())
            region = MemoryRegion(name=name, token=str(incarnation), address=address, nbytes=8)
            transport.open(region)(source.fill_(incarnation), CopyList.one(0, 0, 8))
            assert int(peer.communicate(b"\n")[0]) == incarnation
    channel.background_loop().call_soon_threadsafe(front.close)


def test_a_prefill_that_restarts_on_the_same_port_is_a_new_peer():
    decode, transfer = Side("kv_consumer"), {"handshake_port": free_port()}
    prefill = Side("kv_producer", transfer=transfer)
    with pytest.raises(ConfigError, match="choose another handshake_port"):
        Side("kv_producer", transfer=transfer)
    used, stale = (prefill.hold(PROMPT)[1] for _ in range(2))
    assert isinstance(fetch(decode, used), Landed)
    prefill.close()
    run_in_background(asyncio.sleep(0.1))
    prefill = Side("kv_producer", transfer=transfer)
    assert "restarted" in fetch(decode, stale).reason
    assert isinstance(fetch(decode, prefill.hold(PROMPT)[1]), Landed)


@pytest.mark.parametrize(("connector", "seed"), [("shm", 1), ("mooncake", 3)])
def test_seeded_faults_end_with_right_bytes_and_no_block_held(connector, seed, monkeypatch):
    draw, seen = random.Random(seed), flaky.install(seed, monkeypatch.setattr)
    prefill, decode = (
        Side("kv_producer", connector, Shape(pp=2)),
        Side("kv_consumer", connector, Shape(tp=2, block_size=8)),
    )
    monkeypatch.setattr(consumer, "RENEW_S", 0.05)
    monkeypatch.setattr(MooncakeTransport, "settle_s", 0.1)
    landed = 0
    for round_number in range(15):
        loads = {}
        prefill.pump()
        for number in range(5):
            prompt = prompt_of(draw.randint(1, 90), 5 * round_number + number)
            key = decode.claim(prompt, prefill.hold(prompt)[1])
            if draw.random() < 0.9:
                loads[key] = decode.load(key, prompt), prompt
            if key not in loads or draw.random() < 0.2:
                time.sleep(draw.random() / 200)
                decode.connector.cancel(key)
        for key, (spans, prompt) in loads.items():
            if isinstance(decode.wait(key, Landed | LoadFailed)[0], Landed):
                assert decode.has(spans, prompt)
                landed += 1
    wait_until(
        lambda: (prefill.pump(), decode.pump()) and not prefill.allocated and not decode.allocated,
        "every block to be released",
        20,
    )
    for key in {event.key for event in decode.events}:
        assert kinds(decode.wait(key)) in (
            [Landed, Released],
            [LoadFailed, Released],
            [LoadFailed, Quarantined, Released],
        )
    assert landed > 5 and seen == flaky.FAULTS.keys()


def test_an_idle_pair_has_no_timer_running():
    prefill, decode = Side("kv_producer"), Side("kv_consumer")
    loop = channel.background_loop()
    others = set(loop._scheduled)
    assert isinstance(fetch(decode, prefill.hold(PROMPT)[1]), Landed)
    wait_until(lambda: all(timer.cancelled() for timer in set(loop._scheduled) - others), "timers to end", 5)


def handshake_port(prefill):
    return prefill.connector.info["handshake_port"]


@pytest.mark.slow
def test_a_peer_with_another_secret_is_not_served():
    with RemotePrefill("shm", {"ATOMLIKE_PD_SECRET": "theirs"}) as prefill:
        assert "ATOMLIKE_PD_SECRET differs" in fetch(Side("kv_consumer"), prefill.hold(100)).reason


def test_another_version_is_refused_at_the_handshake():
    port = handshake_port(Side("kv_producer"))

    async def newer_peer(reader, writer):
        writer.write(channel._GREETING.pack(b"atomlike-pd", messages.LAYOUT_VERSION + 1, bytes(16)))
        await reader.read()
        writer.close()

    async def dial():
        async with await asyncio.start_server(newer_peer, "127.0.0.1", 0) as server:
            await connect("127.0.0.1", server.sockets[0].getsockname()[1], "prefill", messages.DIALECT)

    with pytest.raises(PeerError, match="layout_version is 2 at prefill"):
        asyncio.run(dial())
    with socket.create_connection(("127.0.0.1", port)) as junk:
        junk.sendall(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert len(junk.makefile("rb").read()) == channel._GREETING.size


@pytest.mark.parametrize(
    "frame", [b"\xff\xff\xff\x7f", b"\x01\0\0\0\xc0" + bytes(32)], ids=["huge", "forged"]
)
def test_a_bad_frame_ends_only_its_connection(frame):
    prefill = Side("kv_producer")

    async def misbehave():
        peer = await connect("127.0.0.1", handshake_port(prefill), "prefill", messages.DIALECT)
        peer._writer.write(frame)
        async with asyncio.timeout(channel.GREETING_S - 1):
            assert await peer.closed_by_peer()
        peer.close()

    asyncio.run(misbehave())
    assert isinstance(fetch(Side("kv_consumer"), prefill.hold(PROMPT)[1]), Landed)


def test_a_message_that_is_nested_too_deeply_ends_only_its_connection(monkeypatch):
    prefill, fatal = Side("kv_producer"), []
    monkeypatch.setattr(threading, "excepthook", fatal.append)  # In a server, this hook ends the process.
    body = msgspec.msgpack.encode({"unknown": msgspec.Raw(b"\x91" * 200_000 + b"\x01"), "type": "Release"})

    async def misbehave():
        peer = await connect("127.0.0.1", handshake_port(prefill), "prefill", messages.DIALECT)
        peer.send(msgspec.Raw(body))
        assert await peer.closed_by_peer()
        peer.close()

    asyncio.run(misbehave())
    assert isinstance(fetch(Side("kv_consumer"), prefill.hold(PROMPT)[1]), Landed)
    assert not fatal


def test_a_decode_that_can_start_no_thread_goes_without_prefaulting(monkeypatch):
    fatal, tried = [], threading.Event()

    def no_thread(*_):
        tried.set()
        raise RuntimeError("can't start new thread")

    async def extend():
        prefaulter.extend({0: 1})

    monkeypatch.setattr(threading, "excepthook", fatal.append)
    monkeypatch.setattr(prefault, "MAX_PREFAULT_BYTES", 64)
    [rank] = Side("kv_consumer").connector._consumer.ranks
    prefaulter = prefault.Prefaulter(rank.layouts[:1], [torch.zeros(256, dtype=torch.uint8)])
    monkeypatch.setattr(channel.background_loop(), "run_in_executor", no_thread)
    run_in_background(extend())
    assert tried.wait(60)
    run_in_background(asyncio.sleep(0))
    assert not fatal


def test_a_rank_takes_no_link_that_its_engine_did_not_admit():
    [rank] = Side("kv_consumer").connector._consumer.ranks

    async def link():
        await (await connect(rank.host, rank.port, "rank", messages.DIALECT)).call(OpenLink("made up"), Ack)

    with pytest.raises(PeerError, match="Link out of turn"):
        run_in_background(link())
