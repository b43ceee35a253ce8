"""KV events, from the real step loop through real sockets, to a subscriber that is written as for vLLM."""

import contextlib
import random
import socket
from typing import Any

import msgspec
import pytest
import zmq

from atomlike.config import KVEventsConfig
from atomlike.engine.kv_cache.tokens import SequenceTokens
from atomlike.engine.kv_events.publisher import EventPublisher
from atomlike.engine.kv_events.recorder import EventRecorder, salt_digest
from atomlike.errors import ConfigError
from atomlike.protocol.kv_events import MAX_HASHES_PER_EVENT, BlockHashing
from tests.engine.rig import Rig
from tests.engine.simulation import groups, pack, shared_groups
from tests.engine.store import Store
from tests.support.processes import free_port

HASHING = BlockHashing(4, 0)
MARKER = b"\xee" * 32


class Event(msgspec.Struct, tag=True, omit_defaults=True, forbid_unknown_fields=True):
    pass


class BlockStored(Event):
    block_hashes: list[int]
    parent_block_hash: int | None
    token_ids: list[int]
    block_size: int
    lora_id: int | None
    medium: str | None
    lora_name: str | None
    extra_keys: list[tuple[Any, ...] | None] | None = None
    group_idx: int | None = None
    kv_cache_spec_kind: str | None = None
    kv_cache_spec_sliding_window: int | None = None


class BlockRemoved(Event):
    block_hashes: list[int]
    medium: str | None
    group_idx: int | None = None


class AllBlocksCleared(Event):
    pass


class Batch(msgspec.Struct, array_like=True):
    ts: float
    events: list[BlockStored | BlockRemoved | AllBlocksCleared]
    data_parallel_rank: int | None = None


def decode(payload):
    return msgspec.msgpack.decode(payload, type=Batch)


def short(block_hash):
    return int.from_bytes(block_hash, "big") % 2**64


class Published:
    """A started publisher, and a subscriber that was connected before it started."""

    def __init__(self, stack, folder, cache_groups, replica=0, with_tiers=True, **settings):
        config = KVEventsConfig(endpoint=f"ipc://{folder}/e", replay_endpoint=f"ipc://{folder}/r", **settings)
        context = zmq.Context()
        stack.callback(context.destroy, 0)
        context.setsockopt(zmq.RCVTIMEO, 30_000)
        publisher = EventPublisher(config, replica)
        stack.callback(publisher.close)
        self.source = publisher.source(HASHING)
        self.live, self.replayer = context.socket(zmq.SUB), context.socket(zmq.DEALER)
        self.live.subscribe(b"")
        self.live.connect(self.source.endpoint)
        self.replayer.connect(self.source.replay_endpoint)
        while not self.live.poll(5):  # a subscription takes a moment to arrive
            publisher._socket.send(b"hello")
        self.recorder = publisher.start(cache_groups, with_tiers)
        self.frames = []

    def take(self):
        """The events since the last call. The eviction of a block that does not exist marks their end."""
        self.recorder.flush()
        self.recorder.on_evicted(0, MARKER)
        self.recorder.flush()
        events = []
        while events[-1:] != [BlockRemoved([short(MARKER)], "GPU", 0)]:
            if len(frames := self.live.recv_multipart()) > 1:
                self.frames.append(frames)
                events += decode(frames[2]).events
        return events[:-1]

    def replay(self, start):
        self.replayer.send_multipart([b"", start.to_bytes(8, "big")])
        batches, end = [], [b"", b"", (-1).to_bytes(8, "big", signed=True), b""]
        while (frames := self.replayer.recv_multipart()) != end:
            delimiter, topic, number, payload = frames  # llm-d reads the last three as a live message.
            assert (delimiter, topic) == (b"", self.source.topic.encode())
            batches.append((int.from_bytes(number, "big"), payload))
        return batches


@pytest.fixture
def publish(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield lambda *args, **settings: Published(stack, tmp_path_factory.mktemp("kv"), *args, **settings)


@pytest.fixture
def engine(publish):
    def start(cache_groups, rig_settings=None, **settings):
        published = publish(cache_groups, **settings)
        return Rig(cache_groups, observer=published.recorder, **rig_settings or {}), published

    return start


def test_a_prompts_blocks_are_one_event_in_vllms_format(engine):
    rig, published = engine(groups("p", blocks=4), replica=3, topic="kv@10.0.0.1:8000@toy")
    prompt = list(range(3, 16))
    rig.run(prompt[:9], max_tokens=1)
    rig.run(prompt, max_tokens=1)
    rig.run([5] * 7, max_tokens=1)
    a, b, c = (short(SequenceTokens(pack(prompt), "", 4).block_hash(end)) for end in (4, 8, 12))
    other = short(SequenceTokens(pack([5] * 7), "", 4).block_hash(4))
    cleared, first, second, removed, third = published.take()
    assert cleared == AllBlocksCleared()
    assert first == BlockStored([a, b], None, prompt[:8], 4, None, "GPU", None, None, 0, "full_attention")
    assert second == BlockStored([c], b, prompt[8:12], 4, None, "GPU", None, None, 0, "full_attention")
    assert removed.block_hashes[0] == c and removed.medium == "GPU"
    assert third.block_hashes == [other]
    for number, (topic, sequence, payload) in enumerate(published.frames):
        assert (topic, sequence) == (b"kv@10.0.0.1:8000@toy", number.to_bytes(8, "big"))
        assert decode(payload).data_parallel_rank == 3
        assert msgspec.msgpack.encode(decode(payload)) == payload


def test_a_salt_is_published_only_as_a_digest(engine):
    rig, published = engine(groups("p"))
    for salt in ("", "a secret"):
        rig.run([5] * 9, salt=salt, max_tokens=1)
    _, plain, salted = published.take()
    assert (plain.extra_keys, salted.extra_keys) == (None, [(salt_digest("a secret"),), None])
    assert salted.parent_block_hash is None and not {*plain.block_hashes} & {*salted.block_hashes}
    assert not any(b"a secret" in frames[2] for frames in published.frames)


class Mirror:
    """What a subscriber that ignores `group_idx` believes. It refuses an event that is no change."""

    def __init__(self):
        self.held, self.prefixes = set(), {None: ()}

    def apply(self, events):
        for event in events:
            if isinstance(event, AllBlocksCleared):
                self.held.clear()
                continue
            assert event.block_hashes
            for name in event.block_hashes:
                assert (name in self.held) == isinstance(event, BlockRemoved)
                self.held ^= {name}
            if isinstance(event, BlockStored) and event.token_ids:
                assert len(event.token_ids) == len(event.block_hashes) * event.block_size
                for count, name in enumerate(event.block_hashes, 1):
                    head = self.prefixes[event.parent_block_hash]
                    self.prefixes[name] = (*head, *event.token_ids[: count * event.block_size])


@pytest.mark.parametrize("kinds", ["p", "w", "r", "pw", "pr", "rp", "cw", "pcw"])
def test_a_subscribers_mirror_equals_the_pools_index_after_random_traffic(engine, kinds):
    luck, mirror, num_removals = random.Random(kinds), Mirror(), 0
    cache_groups = shared_groups(kinds, 30, (1, 2, 1), context=60) if kinds[1:] else groups(kinds, blocks=20)
    rig, published = engine(cache_groups, {"depth": 2}, buffer_steps=7)
    stems = [[luck.randrange(3, 30) for _ in range(40)] for _ in range(5)]
    for turn in range(250):
        if luck.random() < 0.2:
            prompt = [*luck.choice(stems)[: luck.randint(1, 40)], luck.randrange(3, 30)]
            rig.add(prompt, luck.choice(["", "salt"]), n=luck.randint(1, 2), max_tokens=luck.randint(1, 12))
        if turn == 150:
            rig.core.reset_prefix_cache()
        rig.loop.step()
        if turn % 10 == 9:
            mirror.apply(events := published.take())
            num_removals += sum(isinstance(event, BlockRemoved) for event in events)
            pools = rig.core.scheduler.kv_cache.pools
            assert mirror.held == {short(each) ^ pool.index for pool in pools for each in pool._block_by_hash}
    assert mirror.held and num_removals > 5
    assert (len(mirror.prefixes) > 20) == (kinds != "r")
    main = max(kinds.find("p"), 0)
    for name, ids in list(mirror.prefixes.items())[1:]:
        hashes = (SequenceTokens(pack(ids), salt, 4).block_hash(len(ids)) for salt in ("", "salt"))
        assert name ^ main in map(short, hashes)

    late = set()
    for _, payload in published.replay(0):
        for event in decode(payload).events:
            hashes = set(getattr(event, "block_hashes", late))
            late = late | hashes if isinstance(event, BlockStored) else late - hashes
    assert late == mirror.held


def test_only_the_main_group_has_tokens_and_a_kind_that_dynamo_indexes(engine):
    rig, published = engine(groups("pcwr"), {"budget": 64})
    rig.run([5] * 25, max_tokens=1)
    assert {
        (e.group_idx, e.block_size, bool(e.token_ids), e.kv_cache_spec_kind, e.kv_cache_spec_sliding_window)
        for e in published.take()[1:]
    } == {
        (0, 4, True, "full_attention", None),
        (1, 12, False, None, None),
        (2, 4, False, "sliding_window", 6),
        (3, 4, False, "mamba", None),
    }


def test_a_block_that_is_computed_again_is_no_event(engine):
    rig, published = engine(groups("pr"))
    rig.run([5] * 13, max_tokens=1)
    rig.core.scheduler.kv_cache.state_pool.evict_all()
    published.take()
    assert rig.run([5] * 13, max_tokens=1).cached == 0
    assert {event.group_idx for event in published.take()} == {1}


def test_a_drafters_lookahead_changes_the_hashes_and_not_the_tokens(publish):
    published = publish(groups("p"))
    for next_token in (8, 9):
        published.recorder.on_cached(0, SequenceTokens(pack([4, 5, 6, 7, next_token]), "", 4, 1), 4)
    _, first, second = published.take()
    assert first.token_ids == second.token_ids == [4, 5, 6, 7]
    assert first.block_hashes != second.block_hashes


def test_tiers_report_hashes_only_and_a_pool_reset_leaves_them(engine):
    rig, published = engine(groups("p"))
    rig.run([5] * 5, max_tokens=1)
    block_hash = SequenceTokens(pack([5] * 4), "", 4).block_hash(4)
    published.take()
    published.recorder.on_tier_changed("host", 0, [block_hash], [])
    published.recorder.on_tier_changed("disk", 0, [], [block_hash])
    rig.core.reset_prefix_cache()
    assert published.take() == [
        BlockStored([short(block_hash)], None, [], 4, None, "CPU", None, None, 0, "full_attention"),
        BlockRemoved([short(block_hash)], "DISK", 0),
        BlockRemoved([short(block_hash)], "GPU", 0),
    ]
    published.recorder.on_tier_changed("disk", 0, [block_hash] * (MAX_HASHES_PER_EVENT + 1), [])
    assert [len(event.block_hashes) for event in published.take()] == [MAX_HASHES_PER_EVENT, 1]


def test_a_subscribers_mirror_of_a_tier_equals_the_tier(engine):
    luck, store, held = random.Random(0), Store(host=30, min_load_tokens=0), set()
    rig, published = engine(groups("pr", blocks=12), {"store": store})
    stems = [[luck.randrange(3, 30) for _ in range(30)] for _ in range(8)]
    for _ in range(30):
        answer = rig.add(luck.choice(stems)[: luck.randint(5, 30)], max_tokens=3)
        while rig.step() or store.calls or not answer.done:
            store.end_all()
        for event in published.take():
            if getattr(event, "medium", None) == "CPU":
                (held.update if isinstance(event, BlockStored) else held.difference_update)(
                    event.block_hashes
                )
        assert held == {short(block_hash) ^ group for group, block_hash in store.tiers["host"]}
    assert len(held) == 30 and store.loaded


def test_tiers_that_a_server_never_loads_from_are_not_published(publish):
    published = publish(groups("p"), with_tiers=False)
    published.recorder.on_tier_changed("host", 0, [b"1" * 32], [])
    assert published.take() == [AllBlocksCleared()]


def test_changes_wait_on_the_step_loop_while_the_queue_is_full():
    offers = []
    recorder = EventRecorder(groups("p"), lambda changes: offers.append(len(changes)) or len(offers) > 1)
    tokens = SequenceTokens(pack([5] * 8), "", 4)
    for end in (4, 8):
        recorder.on_cached(0, tokens, end)
        recorder.flush()
    recorder.flush()
    assert offers == [1, 2]


def test_replay_repeats_the_kept_batches_after_a_summary_of_the_others(publish):
    published = publish(groups("p"), buffer_steps=3, topic="kv@10.0.0.1:8000@toy")
    hashes = [bytes([i]) * 32 for i in range(1, 5)]
    for stored, removed in [(hashes[:2], []), ([], hashes[:1]), (hashes[2:3], []), (hashes[3:], [])]:
        published.recorder.on_tier_changed("host", 0, stored, removed)
        published.recorder.flush()
    published.take()
    sent = list(enumerate(frames[2] for frames in published.frames))
    for malformed in ([b""], [b"", b"123"], [b"", bytes(8), b"more"]):
        published.replayer.send_multipart(malformed)
    assert [published.replay(start) for start in (3, 5, 6, 2**63)] == [sent[3:], sent[5:], [], []]
    (number, summary), *rest = published.replay(1)
    cleared, stored = decode(summary).events
    assert (number, rest, cleared) == (2, sent[3:], AllBlocksCleared())
    assert (stored.block_hashes, stored.medium) == ([short(hashes[1])], "CPU")


def test_a_named_host_is_connected_to_and_each_replica_adds_its_rank_to_the_port():
    with zmq.Context() as context, context.socket(zmq.SUB) as subscriber:
        port = subscriber.bind_to_random_port("tcp://127.0.0.1")
        subscriber.subscribe(b"")
        config = KVEventsConfig(endpoint=f"tcp://127.0.0.1:{port - 2}", replay_endpoint="tcp://127.0.0.1:*")
        with contextlib.closing(EventPublisher(config, 2)) as publisher:
            recorder, source = publisher.start(groups("p")), publisher.source(HASHING)
            assert (source.endpoint, source.is_bound) == (f"tcp://127.0.0.1:{port}", False)
            assert int(source.replay_endpoint.removeprefix("tcp://127.0.0.1:")) > 0
            while not subscriber.poll(5):
                recorder.on_evicted(0, MARKER)
                recorder.flush()
            assert decode(subscriber.recv_multipart()[2]).data_parallel_rank == 2


def test_with_bind_a_named_host_is_listened_at():
    endpoint = f"tcp://127.0.0.1:{(port := free_port())}"
    with contextlib.closing(EventPublisher(KVEventsConfig(endpoint=endpoint, bind=True), 0)) as publisher:
        socket.create_connection(("127.0.0.1", port)).close()
        assert publisher.source(HASHING).is_bound


def test_an_endpoint_that_is_malformed_or_taken_is_a_config_error(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kv")
    (folder / "file").write_text("kept")
    with socket.create_server(("127.0.0.1", 0)) as taken, socket.socket(socket.AF_UNIX) as other:
        other.bind(str(folder / "other"))
        other.listen()
        for key, endpoint, cause in [
            ("endpoint", "5557", "must be like"),
            ("endpoint", "tcp://*", "must be like"),
            ("endpoint", "inproc://events", "must be like"),
            ("endpoint", "tcp://127.0.0.1:70000", "above 65535"),
            ("endpoint", f"ipc://{folder}/none/e", "No such file"),
            ("endpoint", f"ipc://{folder}/file", "other than a socket"),
            ("endpoint", f"ipc://{folder}/other", "in use"),
            ("replay_endpoint", f"ipc://{folder}/e", "in use"),
            ("replay_endpoint", f"tcp://127.0.0.1:{taken.getsockname()[1]}", "in use"),
        ]:
            with pytest.raises(ConfigError, match=f"--kv-events-config: `{key}` .*{cause}"):
                EventPublisher(KVEventsConfig(**{"endpoint": f"ipc://{folder}/e", key: endpoint}), 0)
    assert (folder / "file").read_text() == "kept"
    # The socket of a server that has ended is left behind, and is in nobody's way.
    EventPublisher(KVEventsConfig(endpoint=f"ipc://{folder}/other"), 0).close()
