"""The block store and its ranks, with healthy tiers."""

import select

import msgspec
import pytest
import torch

from atomlike import machine
from atomlike.config import make_config
from atomlike.errors import ConfigError, EngineError
from atomlike.kv_transfer import channel
from atomlike.kv_transfer.offload import connector, copier, messages, rank_store, slow_tier
from atomlike.kv_transfer.offload.endpoint import OffloadEndpoint
from atomlike.kv_transfer.offload.tiers.host import HostTier
from atomlike.kv_transfer.offload.tiers.registry import OpenTier
from atomlike.protocol import metrics
from atomlike.protocol.block_store import HashedBlocks
from tests.kv_transfer.layouts import COMPRESSED, MIXED, RECURRENT, Shape, attention, delta, latent
from tests.kv_transfer.layouts import layouts_by_rank as layouts_of
from tests.offload.rig import DENSE, DENSE_BYTES, GIB, Replica, block_files, hash_of, random_pool
from tests.support.processes import wait_until

MODELS = {
    "mixed": (MIXED, Shape()),
    "tp": (MIXED, Shape(tp=2)),
    "compressed": (COMPRESSED, Shape()),
    "a stage without a group": ([attention(), delta(4, 6)], Shape(pp=2)),
    "dcp": ([latent(24)], Shape(tp=2, dcp=2)),
}


@pytest.fixture(autouse=True)
def _patience(monkeypatch):
    """A loaded machine must not pass for a tier that hangs."""
    for module, name in ((connector, "CLOSE_S"), (slow_tier, "MATCH_S"), (slow_tier, "DEADLINE_S")):
        monkeypatch.setattr(module, name, 60)


@pytest.mark.parametrize("name", MODELS)
def test_blocks_come_back_from_host_memory_into_other_blocks(name):
    with Replica(*MODELS[name], host_gib=1) as replica:
        saved, others = replica.contents([3, 4, 9]), replica.contents(range(23, 32))
        replica.save([3, 4, 9])
        assert replica.held("host") == [3, 4, 9]
        assert replica.load([3, 4, 9], [22, 20, 21]) is None
        assert replica.contents([22, 20, 21]) == saved and replica.contents(range(23, 32)) == others
        for slots in (metrics.TIER_USED, metrics.TIER_SAVED, metrics.TIER_LOADED):
            assert replica.metric(slots, "host") == sum(map(len, saved))  # which has no padding
        assert replica.metric(metrics.TIER_LIMIT, "host") == GIB


@pytest.mark.parametrize("name", MODELS)
def test_a_clean_stop_finishes_its_writes_and_a_pool_of_another_size_loads_them(name, tmp_path):
    with Replica(*MODELS[name], disk_path=str(tmp_path)) as first:
        saved = first.contents(range(20))
        first.start("save", range(20))
    with Replica(*MODELS[name], blocks=50, disk_path=str(tmp_path)) as second:
        second.match(range(30))
        assert second.held("disk") == list(range(20))
        assert second.load(range(20), range(30, 50)) is None
        assert second.contents(range(30, 50)) == saved
        assert second.metric(metrics.TIER_LIMIT, "disk") == 64 * GIB
        sizes = [path.stat().st_size for path in tmp_path.rglob("*") if path.is_file()]
        assert second.metric(metrics.TIER_USED, "disk") == sum(sizes)


@pytest.mark.parametrize(("dcp", "files"), [(1, 5), (2, 10)])
def test_ranks_with_the_same_latents_share_their_files(dcp, files, tmp_path):
    with Replica([latent(24)], Shape(tp=2, dcp=dcp), disk_path=str(tmp_path)) as replica:
        replica.save(range(5))
        wait_until(lambda: len(replica.held("disk")) == 5, "the writes")
    assert len(block_files(tmp_path)) == files


def test_a_running_server_finds_what_another_writes_and_what_it_deletes(tmp_path):
    with Replica(disk_path=str(tmp_path)) as writer, Replica(disk_path=str(tmp_path)) as reader:
        reader.match([1, 2])
        writer.save([1, 2])
        wait_until(lambda: writer.held("disk") == [1, 2], "the writes")
        assert reader.held("disk") == []
        reader.match([1, 2])
        assert reader.held("disk") == [1, 2]
        writer.store.forget([[hash_of(2)]])
        wait_until(lambda: len(block_files(tmp_path)) == 1, "the removal")
        reader.match([1, 2])
        assert reader.held("disk") == [1]


def test_each_block_comes_from_the_fastest_tier_that_has_it(tmp_path):
    with Replica(host_gib=3 * DENSE_BYTES / GIB, disk_path=str(tmp_path)) as replica:
        replica.save(range(8))
        assert replica.held("host") == [0, 1, 2]
        assert replica.load(range(8), range(8, 16)) is None
        assert replica.contents(range(8, 16)) == replica.contents(range(8))
        loaded = [replica.metric(metrics.TIER_LOADED, tier) / DENSE_BYTES for tier in ("host", "disk")]
        assert loaded == [3, 5]


def test_host_memory_evicts_the_end_of_the_prefix_that_was_used_longest_ago():
    with Replica(host_gib=6 * DENSE_BYTES / GIB) as replica:
        replica.save([0, 1, 2])
        replica.save([10, 11, 12])
        replica.match([0, 1, 2])
        replica.save([20, 21])
        assert replica.held("host") == [0, 1, 2, 10, 20, 21]
        assert replica.metric(metrics.TIER_USED, "host") == 6 * DENSE_BYTES


def test_a_block_is_held_only_while_every_rank_has_its_part():
    roomy, tight = HostTier(GIB), HostTier(2 * DENSE_BYTES // 2)
    with Replica(shape=Shape(tp=2), tiers=[[OpenTier("host", each)] for each in (roomy, tight)]) as replica:
        replica.save([0, 1, 2])
        assert replica.held("host") == [0, 1]
        replica.save([5])
        assert replica.held("host") == [0, 5]
        assert "1 of 2 blocks" in replica.load([0, 1])
        replica.save([1])
        assert replica.held("host") == [1, 5]


def test_a_part_that_a_rank_has_lost_meanwhile_does_not_complete_a_block():
    first, second = HostTier(DENSE_BYTES // 2), HostTier(GIB)
    with Replica(shape=Shape(tp=2), tiers=[[OpenTier("host", each)] for each in (first, second)]) as replica:
        second.limit_bytes = 0
        replica.save([1])
        replica.save([2])  # The first rank loses block 1.
        first.limit_bytes, second.limit_bytes = 0, GIB
        replica.save([1])
        assert replica.held("host") == []


@pytest.mark.parametrize("tier", ["host", "disk"])
def test_a_save_of_several_batches_is_evicted_from_its_end(tier, tmp_path, monkeypatch):
    monkeypatch.setattr(rank_store, "BATCH_BYTES", DENSE_BYTES)
    size = 4.9 * DENSE_BYTES / GIB
    settings = {"host_gib": size} if tier == "host" else {"disk_path": str(tmp_path), "disk_gib": size}
    with Replica(**settings) as replica:
        replica.save(range(4))
        replica.save([8, 9])
        wait_until(lambda: 9 in replica.held(tier), "the writes")
        assert replica.held(tier) == [0, 1, 8, 9]


def test_nothing_is_copied_if_every_tier_has_the_block(tmp_path, monkeypatch):
    with Replica(host_gib=1, disk_path=str(tmp_path)) as replica:
        replica.save([1, 2])
        copied, read = [], copier.BlockCopier.read
        monkeypatch.setattr(copier.BlockCopier, "read", lambda *args: copied.extend(args[2]) or read(*args))
        replica.save([1, 2, 3])
        assert copied == [3]


def test_forgetting_comes_after_an_earlier_save(tmp_path):
    with Replica(host_gib=1, disk_path=str(tmp_path)) as replica:
        replica.start("save", [1, 2])
        replica.store.forget([[hash_of(1)]])
        replica.match([1, 2])
        assert replica.held("host") == [2] and replica.load([1])
    assert [path.name[:64] for path in block_files(tmp_path)] == [hash_of(2).hex()]


def test_other_weights_see_none_of_the_blocks_until_the_first_are_back():
    with Replica(host_gib=2 * DENSE_BYTES / GIB) as replica:
        replica.save([1, 2])
        replica.store.set_weights("f", "other")
        replica.save([3])  # This evicts block 2 of the first weights, of which no event may tell.
        assert replica.held("host") == [1, 2, 3]
        assert replica.load([1]) and replica.held("host") == [2, 3]
        replica.store.set_weights("f", "w")
        replica.match([1, 2, 3])
        assert replica.held("host") == [1]


def test_new_weights_drop_the_events_that_have_not_been_polled():
    with Replica(host_gib=1) as replica:
        replica.save([1])
        replica.store.forget([[hash_of(1)]])
        assert select.select([replica.store], [], [], 60)[0]
        replica.store.set_weights("other", "w")
        assert replica.store.poll() == []


def test_a_job_that_is_too_long_for_one_message_is_split(monkeypatch):
    monkeypatch.setattr(messages, "MAX_HASHES", 8)
    monkeypatch.setattr(channel, "MAX_MESSAGE_BYTES", 500)
    with Replica(blocks=64, host_gib=1) as replica:
        replica.save(range(30))
        assert replica.held("host") == list(range(30))
        assert replica.load(range(30), range(30, 60)) is None
        assert replica.contents(range(30, 60)) == replica.contents(range(30))


def test_the_longest_job_fits_a_message():
    job = messages.BlockJob(0, bytes(32), [bytes(32)] * messages.MAX_HASHES, [2**40] * messages.MAX_HASHES)
    assert len(msgspec.msgpack.encode(messages.RunJob(0, "load", job))) < channel.MAX_MESSAGE_BYTES


def test_an_empty_job_is_done_and_the_descriptor_is_readable_only_until_the_poll():
    with Replica(host_gib=1) as replica:
        replica.store.save(7, [HashedBlocks([], [])])
        assert select.select([replica.store], [], [], 60)[0]
        assert [event.key for event in replica.store.poll()] == [7]
        assert not select.select([replica.store], [], [], 0)[0]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_path_through_a_pinned_buffer_copies_the_same_bytes(device, monkeypatch):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    [layout] = (each for each in layouts_of(MIXED, Shape(), 32)[0] if each.kind == RECURRENT)
    monkeypatch.setattr(copier, "BATCH_BYTES", 3 * layout.block_bytes)
    pool = random_pool(layout)
    on_device = pool.to(device, copy=True)
    direct, staged = copier.BlockCopier([layout], [pool]), copier.BlockCopier([layout], [on_device], True)
    assert direct.block_bytes[0] < layout.block_bytes
    sources, targets = [4, 5, 6, 7, 2, 1, 9], [20, 21, 30, 29, 23, 24, 25]
    wanted = [block.tobytes() for block in direct.read(0, sources)]
    blocks = staged.read(0, sources)
    assert [block.tobytes() for block in blocks] == wanted
    staged.write(0, targets, blocks)
    untouched = sorted({*range(32)} - {*targets})
    assert torch.equal(on_device.cpu()[untouched], pool[untouched])
    pool.copy_(on_device)
    assert [block.tobytes() for block in direct.read(0, targets)] == wanted


def test_a_copy_that_fails_ends_its_job_with_an_error(monkeypatch):
    def refuse(*_):
        raise RuntimeError("the device is lost")

    with Replica(host_gib=1) as replica:
        replica.save([1])
        monkeypatch.setattr(copier.BlockCopier, "write", refuse)
        assert "the device is lost" in replica.load([1])


def test_a_lost_rank_ends_the_engine_rather_than_leave_a_load_waiting(monkeypatch):
    monkeypatch.setattr(connector, "LOST_RANK_S", 0)
    with Replica(host_gib=1) as replica:
        channel.background_loop().call_soon_threadsafe(replica.store._channels[0].close)
        with pytest.raises(EngineError, match="rank 0"):
            replica.load([1])


def test_only_the_holder_of_a_ranks_secret_can_drive_it():
    [layouts] = layouts_of(DENSE, Shape(), 4)
    endpoint = OffloadEndpoint([], layouts, list(map(random_pool, layouts)))
    address = msgspec.msgpack.decode(endpoint.description, type=messages.OffloadAddress)
    assert address.host == "127.0.0.1"
    with pytest.raises(channel.PeerError, match="the secret differs"):
        channel.run_in_background(channel.connect(address.host, address.port, "", messages.dialect("wrong")))


def test_a_tier_that_cannot_work_is_refused_with_its_cause(tmp_path):
    def check(**settings):
        connector.check_tiers(make_config(model="any", kv_offload_config=settings))

    check(host_gib=0.5, disk_path=str(tmp_path / "a new folder"))
    with pytest.raises(ConfigError, match=r"host_gib asks for .* GiB of memory"):
        check(host_gib=machine.memory_limit() / GIB + 1)
    most = 0.6 * machine.memory_limit() / GIB
    with pytest.raises(ConfigError, match=r"mooncake_gib, with any host_gib, asks for"):
        check(host_gib=most, mooncake_gib=most, mooncake_master="127.0.0.1:1")
    (tmp_path / "file").touch()
    with pytest.raises(ConfigError, match=r"disk_path .* Not a directory"):
        check(disk_path=str(tmp_path / "file"))
