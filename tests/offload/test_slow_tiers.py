"""A tier that is behind, fails or hangs costs only its own blocks."""

import threading
from unittest import mock

import pytest

from atomlike.kv_transfer.offload import connector, copier, rank_store, slow_tier
from atomlike.kv_transfer.offload.tiers import TierError
from atomlike.kv_transfer.offload.tiers.host import HostTier
from atomlike.kv_transfer.offload.tiers.registry import OpenTier
from atomlike.protocol import metrics
from tests.offload.rig import DENSE_BYTES, GIB, Replica, block_files, hash_of
from tests.support.processes import wait_until


class Troubled:
    """A tier in memory. The methods in `stuck` wait for a permit, and those in `errors` raise."""

    damaged_blocks = used_bytes = limit_bytes = 0

    def __init__(self):
        self.inner, self.stuck, self.errors, self.calls = HostTier(GIB), set(), {}, []
        self.permits = threading.Semaphore(0)

    def __getattr__(self, name):
        def call(*args):
            self.calls.append(name)
            if name in self.stuck:
                self.permits.acquire()
            if name in self.errors:
                raise self.errors[name]
            return getattr(self.inner, name)(*args)

        return call

    def heal(self):
        self.stuck, self.errors = set(), {}
        self.permits.release()


@pytest.fixture
def tier():
    return Troubled()


@pytest.fixture
def replica(tier):
    with Replica(tiers=[[OpenTier("mooncake", tier)]]) as replica:
        yield replica
        tier.heal()


@pytest.fixture
def warnings(monkeypatch):
    monkeypatch.setattr(slow_tier, "logger", logger := mock.Mock())
    return lambda: [call.args[0] % call.args[1:] for call in logger.warning.call_args_list]


def save_fully(replica, numbers):
    replica.save(numbers)
    wait_until(lambda: {*numbers} <= {*replica.held("mooncake")}, "the writes")


def wait_for_errors(replica, count):
    wait_until(lambda: replica.metric(metrics.TIER_ERRORS, "mooncake") >= count, "an error")


def test_a_save_does_not_wait_and_its_blocks_are_served_from_the_backlog(replica, tier):
    tier.stuck = {"put"}
    replica.save([1, 2])
    saved = replica.contents([1, 2])
    replica.pools[0][0][1:3] = 0  # The engine may reuse the blocks at once.
    assert replica.load([1, 2], [5, 6]) is None and replica.contents([5, 6]) == saved
    assert replica.metric(metrics.TIER_SAVED, "mooncake") == 0


def test_a_read_waits_for_one_batch_of_the_backlog_at_most(replica, tier, monkeypatch):
    monkeypatch.setattr(rank_store, "BATCH_BYTES", DENSE_BYTES)
    save_fully(replica, [0])
    tier.stuck = {"put"}
    replica.save(range(1, 20))
    load = replica.start("load", [0], [30])
    assert replica.load([1], [31]) is None  # This comes from the backlog, so the first load is queued now.
    tier.permits.release()
    assert replica.wait(load) is None and replica.contents([30]) == replica.contents([0])


def test_a_full_backlog_drops_the_later_blocks_and_counts_them(replica, tier, monkeypatch):
    monkeypatch.setattr(slow_tier, "BACKLOG_BYTES", 3 * DENSE_BYTES)
    tier.stuck = {"put"}
    replica.save(range(5))
    replica.save([9])
    assert replica.metric(metrics.TIER_DROPPED, "mooncake") == 3 * DENSE_BYTES
    tier.heal()
    wait_until(lambda: replica.held("mooncake") == [0, 1, 2], "the writes")
    save_fully(replica, [9])


def test_a_tier_that_hangs_is_left_alone_until_it_answers(replica, tier, monkeypatch, warnings):
    monkeypatch.setattr(slow_tier, "PAUSE_S", 0.01)
    save_fully(replica, [1, 2])
    tier.stuck, before = {"get", "contains"}, replica.contents([5, 6])
    with monkeypatch.context() as impatient:
        impatient.setattr(slow_tier, "DEADLINE_S", 0.05)
        impatient.setattr(copier.BlockCopier, "read", None)  # No save may copy meanwhile.
        assert "2 of 2 blocks" in replica.load([1, 2], [5, 6])
        replica.match([1, 2])
        replica.save([3])
    assert replica.held("mooncake") == [] and replica.metric(metrics.TIER_ERRORS, "mooncake") == 1
    tier.heal()
    wait_until(lambda: replica.match([1, 2, 3]) or replica.held("mooncake") == [1, 2], "the tier's return")
    assert replica.contents([5, 6]) == before  # The call that came back late has written nothing.
    assert len(warnings()) == 1 and "did not answer" in warnings()[0]


def test_a_request_does_not_wait_out_a_slow_lookup(replica, tier, monkeypatch):
    monkeypatch.setattr(slow_tier, "DEADLINE_S", 600)
    tier.stuck = {"contains"}
    first = replica.start("match", [0])
    wait_until(lambda: tier.calls, "the first lookup")
    with monkeypatch.context() as impatient:
        impatient.setattr(slow_tier, "MATCH_S", 0.01)
        replica.match([1])
        replica.match([2])
    tier.heal()
    replica.wait(first)
    replica.match([3])
    assert tier.calls == ["contains"] * 2  # The two that came too late were never made.


@pytest.mark.parametrize("error", [TierError("it is gone"), OSError("it is gone"), KeyError("it is gone")])
def test_a_dead_tier_is_logged_once_and_probed_until_it_is_back(error, replica, tier, monkeypatch, warnings):
    monkeypatch.setattr(slow_tier, "PAUSE_S", 0.01)
    save_fully(replica, [1])
    tier.errors = dict.fromkeys(["contains", "get", "put"], error)
    replica.match([1])
    wait_for_errors(replica, 3)
    assert replica.held("mooncake") == [] and replica.load([1])
    tier.heal()
    wait_until(lambda: replica.load([1]) is None, "the tier's return")
    assert len(warnings()) == 1 and "it is gone" in warnings()[0]


def test_a_tier_that_cannot_be_written_is_still_read(replica, tier, monkeypatch, warnings):
    monkeypatch.setattr(slow_tier, "PAUSE_S", 0.01)
    save_fully(replica, [1])
    tier.errors = {"put": OSError("No space left on device")}
    wait_until(lambda: replica.save([2]) or replica.metric(metrics.TIER_ERRORS, "mooncake") >= 2, "two tries")
    assert replica.load([1]) is None and replica.metric(metrics.TIER_DROPPED, "mooncake") >= DENSE_BYTES
    tier.heal()
    wait_until(lambda: replica.save([2]) or replica.held("mooncake") == [1, 2], "a write")
    assert len(warnings()) == 1 and "No space" in warnings()[0]


def test_a_forgotten_block_is_not_served_even_if_it_cannot_be_removed(replica, tier, monkeypatch):
    monkeypatch.setattr(slow_tier, "PAUSE_S", 0.01)
    save_fully(replica, [1, 2])
    tier.errors = {"remove": TierError("not now")}
    replica.store.forget([[hash_of(1)]])
    wait_for_errors(replica, 1)
    replica.match([1, 2])
    assert replica.held("mooncake") == [2] and replica.load([1], [9])
    tier.heal()
    wait_until(lambda: replica.save([1], [7]) or replica.held("mooncake") == [1, 2], "the new block")
    assert replica.load([1], [9]) is None and replica.contents([9]) == replica.contents([7])


def test_a_stop_does_not_wait_for_a_tier_that_hangs(tier, monkeypatch):
    monkeypatch.setattr(connector, "CLOSE_S", 0.05)
    monkeypatch.setattr(slow_tier, "DEADLINE_S", 3600)
    tier.stuck = {"put"}
    with Replica(tiers=[[OpenTier("mooncake", tier)]]) as replica:
        replica.save([1])
        wait_until(lambda: "put" in tier.calls, "the write")
    assert "close" not in tier.calls
    tier.heal()
    wait_until(lambda: "close" in tier.calls, "the tier to be closed")


def test_one_load_finds_all_the_damaged_files_and_a_save_replaces_them(tmp_path, monkeypatch):
    monkeypatch.setattr(rank_store, "BATCH_BYTES", DENSE_BYTES)
    with Replica(disk_path=str(tmp_path)) as replica:
        replica.save(range(6))
        wait_until(lambda: len(replica.held("disk")) == 6, "the writes")
        for path in block_files(tmp_path):
            if path.name.startswith((hash_of(1).hex(), hash_of(4).hex())):
                path.write_bytes(path.read_bytes()[:-1])
        assert "2 of 6 blocks" in replica.load(range(6), range(10, 16))
        assert replica.held("disk") == [0, 2, 3, 5] and replica.metric(metrics.TIER_ERRORS, "disk") == 2
        replica.save(range(6))
        wait_until(lambda: len(replica.held("disk")) == 6, "the writes")
        assert replica.load(range(6), range(10, 16)) is None
        assert replica.contents(range(10, 16)) == replica.contents(range(6))
