"""The tier over the real Mooncake Store, with its real master."""

import contextlib
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import psutil
import pytest

from atomlike.config import KVOffloadConfig
from atomlike.errors import ConfigError
from atomlike.kv_transfer.offload.tiers import TierError, mooncake_store
from atomlike.kv_transfer.offload.tiers.mooncake_store import MooncakeStoreTier
from tests.offload.samples import read_back, samples
from tests.support.mooncake import Master, need_no_nic
from tests.support.network import only_loopback
from tests.support.processes import gone, wait_until

MIB = 1 << 20


def answers(call):
    """The call's result, or None while the tier cannot be used."""
    with contextlib.suppress(TierError):
        return call()


def wait_for_put(tier, keys, blocks):
    wait_until(lambda: answers(lambda: all(tier.put(keys, blocks)[0])), "a put to succeed", timeout=120)


def client_of(tier):
    return psutil.Process(tier._child.process.pid)


@pytest.fixture
def master():
    """It has not been started."""
    with only_loopback():
        yield Master()


@pytest.fixture
def join(master):
    """Makes a tier that lends that many MiB."""
    with contextlib.ExitStack() as stack:

        def make(mib=0):
            tier = MooncakeStoreTier(KVOffloadConfig(mooncake_master=master.address), mib * MIB)
            stack.callback(tier.close)
            stack.callback(lambda: tier._child.process.kill())  # A clean close would wait for the master.
            return tier

        yield make


def connected(*tiers):
    for tier in tiers:
        wait_until(lambda tier=tier: answers(lambda: tier.contains(samples(1, 1)[0])), "the store")
    return tiers


@pytest.mark.parametrize(
    "address",
    ["host", "host:", ":50051", "host:port", "host:70000", "http://host:1", "::1:5", "a..b:1", "a@b:1"],
)
def test_a_malformed_address_is_refused(address):
    with pytest.raises(ConfigError, match="mooncake_master must be host:port"):
        MooncakeStoreTier.check(KVOffloadConfig(mooncake_master=address))


def test_without_mooncake_it_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "mooncake", None)
    with pytest.raises(ConfigError, match=r"pip install 'atomlike\[mooncake\]'"):
        MooncakeStoreTier.check(KVOffloadConfig(mooncake_master="[::1]:50051"))


def test_too_little_to_lend_is_refused(join):
    with pytest.raises(ConfigError, match="at least 16 MiB"):
        join(15)


def test_a_rank_reads_what_another_has_put_and_replaces_what_is_damaged(master, join):
    with master:
        lender, other = connected(join(64), join())
        # Sent at once, the small blocks would overflow a peer's queue. The large one outgrows the buffer.
        for count, nbytes in (4000, 1001), (1, 20 * MIB):
            keys, blocks = samples(count, nbytes)
            assert not any(lender.contains(keys)) and not any(read_back(lender, keys, blocks))
            assert other.put(keys, blocks) == ([True] * count, [])
            assert all(lender.contains(keys))
            assert all(read_back(lender, keys, blocks)) and all(read_back(other, keys, blocks))
            assert not any(other.contains(samples(count, nbytes, b"other weights")[0]))
        other.remove(keys)
        assert lender.contains(keys) == [False] and other.damaged_blocks == 0

        keys, blocks = samples(4, 5000)
        with mock.patch.object(
            mooncake_store, "make_header", return_value=bytes(mooncake_store.HEADER_BYTES)
        ):
            lender.put(keys[:1], blocks[:1])
        lender.put(keys[1:], [blocks[1][:-1], blocks[2].repeat(2), blocks[3]])
        assert read_back(other, keys, blocks) == other.contains(keys) == [False, False, False, True]
        assert other.damaged_blocks == 3
        assert all(other.put(keys, blocks)[0]) and all(read_back(other, keys, blocks))

        process = client_of(lender)
        lender.close()
        gone([process])
        wait_until(lambda: not any(other.contains(keys)), "the lender's blocks to go")
        assert other.put(keys, blocks)[0] == [False] * 4  # Nobody lends any memory now.


@pytest.mark.slow
def test_it_takes_the_nics_that_p_d_would_and_does_not_fall_back_to_tcp(master, join, monkeypatch):
    need_no_nic()
    monkeypatch.delenv("MC_FORCE_TCP", raising=False)
    monkeypatch.setattr(mooncake_store, "select_nics", lambda *_: ["mlx5_0"])
    monkeypatch.setattr(mooncake_store, "_FIRST_ATTEMPT_S", 60)
    with master, pytest.raises(TierError, match="could not join it over rdma"):
        join().contains(samples(1, 1)[0])


@pytest.mark.slow
def test_a_full_store_evicts_and_goes_on(master, join):
    with master:
        (tier,) = connected(join(16))
        keys, blocks = samples(40, MIB)
        for key, block in zip(keys, blocks, strict=True):
            wait_for_put(tier, [key], [block])
        assert 0 < sum(read_back(tier, keys, blocks)) <= 16


@pytest.mark.slow
def test_a_master_may_start_late_and_may_restart(master, join):
    tier, (keys, blocks) = join(16), samples(3, 5000)
    with pytest.raises(TierError, match=f"Mooncake Store at {master.address}"):
        tier.contains(keys)
    with master:
        wait_for_put(tier, keys, blocks)
    with pytest.raises(TierError, match="its master does not answer"):
        tier.get(keys, 5000)
    with master:
        connected(tier)
        assert not any(read_back(tier, keys, blocks))
        wait_for_put(tier, keys, blocks)
        assert all(read_back(tier, keys, blocks))


@pytest.mark.slow
def test_a_killed_lenders_blocks_are_misses_and_can_be_put_again(master, join):
    with master:
        lender, other = connected(join(16), join(16))
        keys, blocks = samples(3, 5000)
        assert all(lender.put(keys, blocks)[0]) and all(read_back(other, keys, blocks))
        client_of(lender).kill()
        with pytest.raises(TierError, match="its client was killed"):
            lender.contains(keys)
        assert not any(read_back(other, keys, blocks)) and not any(other.contains(keys))
        assert all(other.put(keys, blocks)[0])
        connected(lender)  # Its client has been started again.
        assert all(read_back(lender, keys, blocks))


@pytest.mark.slow
def test_a_frozen_master_stops_neither_the_rank_nor_its_exit(master, join, monkeypatch):
    with master, ThreadPoolExecutor(1) as thread:
        (early,) = connected(join(16))
        keys, process = samples(3, 5000)[0], client_of(early)
        master.process.send_signal(signal.SIGSTOP)
        wait_until(lambda: psutil.Process(master.process.pid).status() == "stopped", "the master to stop")
        call = thread.submit(early.contains, keys)
        monkeypatch.setattr(mooncake_store, "_FIRST_ATTEMPT_S", 0.5)
        late = join()
        with pytest.raises(TierError, match="its master does not answer"):
            late.contains(keys)
        early.close()
        gone([process])
        assert isinstance(call.exception(60), TierError)
        master.process.send_signal(signal.SIGCONT)
        monkeypatch.undo()
        connected(late)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_frozen_lenders_blocks_are_misses_once_mooncake_gives_up(master, join):
    with master:
        lender, other = connected(join(16), join(16))
        keys, blocks = samples(3, 5000)
        assert all(lender.put(keys, blocks)[0]) and all(read_back(other, keys, blocks))
        client_of(lender).suspend()
        assert not any(read_back(other, keys, blocks))
        client_of(lender).resume()
        wait_for_put(other, keys, blocks)
        assert all(read_back(other, keys, blocks))
