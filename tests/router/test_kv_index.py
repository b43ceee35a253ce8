"""The parts of the policy `kv_aware`, with a real step loop and publisher over a simulated worker."""

import asyncio
import contextlib
import json
import random
import tempfile

import numpy as np
import pytest
from aiohttp import web
from msgspec import to_builtins

from atomlike.config import KVEventsConfig
from atomlike.engine.kv_cache.tokens import SequenceTokens
from atomlike.engine.kv_events.publisher import EventPublisher
from atomlike.protocol.engine_messages import EngineCoreRequest
from atomlike.protocol.kv_events import AllBlocksCleared, BlockHashing, BlockRemoved, BlockStored
from atomlike.protocol.sampling import SamplingParams
from atomlike.server import kv_subscriber
from atomlike.server.block_hashes import HASH_DTYPE, hash_prompt
from atomlike.server.kv_subscriber import KVSubscriber
from atomlike.server.router import kv_index
from atomlike.server.router.kv_mirror import WEIGHTS, KVMirror
from atomlike.server.router.policy import RoutingStats, choose
from tests.engine.rig import Rig
from tests.engine.simulation import groups, pack, shared_groups
from tests.router.fake_workers import PATH, FakeWorker, metric, routed
from tests.router.tools import in_a_loop, until

PROMPT = [5] * 41


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(kv_index, "RETRY_S", 0.02)


async def hashes_of(prompt, hashing):
    request = EngineCoreRequest(prompt=pack(prompt), params=SamplingParams())
    return np.frombuffer(await hash_prompt(request, hashing), HASH_DTYPE)


class Replica:
    """A publisher that tests tell what to store. After `restart` it has the same endpoints."""

    def __init__(self, cache_groups=None, replay=True, **settings):
        self.groups, self.folder = cache_groups or groups("p"), tempfile.TemporaryDirectory()
        base = f"ipc://{self.folder.name}/"
        self.config = KVEventsConfig(
            endpoint=base + "e", replay_endpoint=base + "r" if replay else None, **settings
        )

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.publisher.close()
        self.folder.cleanup()

    def start(self):
        self.publisher = EventPublisher(self.config, 0)
        self.recorder = self.publisher.start(self.groups)
        self.source = self.publisher.source(BlockHashing(4, 0))

    def restart(self):
        self.publisher.close()
        self.start()

    def store(self, prompt, tier="host"):
        tokens = SequenceTokens(pack(prompt), "", 4)
        self.recorder.on_tier_changed(tier, 0, list(map(tokens.block_hash, range(4, len(prompt), 4))), [])
        self.recorder.flush()

    def lose_next_batch(self):
        """As a PUB socket does for a subscriber that is too far behind."""
        sock, send = self.publisher._socket, self.publisher._socket.send_multipart
        vars(sock)["send_multipart"] = lambda _: vars(sock).update(send_multipart=send)


@contextlib.asynccontextmanager
async def following(replica):
    mirror = KVMirror(replica.source)
    subscriber = KVSubscriber(replica.source, mirror.apply)
    task = asyncio.create_task(subscriber.run())
    try:
        await until(lambda: subscriber.is_current)
        yield mirror
    finally:
        task.cancel()
        await asyncio.wait([task])


async def until_heard(replica, mirror, tier="mooncake"):
    """Publish new blocks until one arrives, and wait for the last. No batch is then on its way."""
    names = []
    while not any(name in mirror._media for name in names):
        replica.recorder.on_tier_changed(tier, 0, [block_hash := random.randbytes(8)], [])
        replica.recorder.flush()
        names.append(int.from_bytes(block_hash))
        await asyncio.sleep(0.002)
    await until(lambda: names[-1] in mirror._media)


@pytest.mark.parametrize("kinds", ["p", "w", "r", "pw", "pr", "cw", "pcw"])
@in_a_loop
async def test_the_hit_that_the_router_expects_is_the_one_that_the_engine_finds(kinds):
    luck, hits = random.Random(kinds), []
    cache_groups = shared_groups(kinds, 24, (1, 2, 1), context=60) if kinds[1:] else groups(kinds, blocks=20)
    stems = [[luck.randrange(3, 30) for _ in range(50)] for _ in range(4)]
    with Replica(cache_groups) as replica:
        rig = Rig(cache_groups, observer=replica.recorder)
        replica.source = replica.publisher.source(BlockHashing(cache_groups[-1].block_tokens, 0))
        async with following(replica) as mirror:
            for _ in range(40):
                prompt = luck.choice(stems)[: luck.randint(1, 50)]
                await until_heard(replica, mirror)
                hits.append(mirror.hit(await hashes_of(prompt, replica.source.hashing)))
                cached = rig.run(prompt, max_tokens=2).cached
                assert hits[-1] == (cached, cached)
    assert len(set(hits)) > 2


@in_a_loop
async def test_a_hit_runs_through_every_tier_and_each_block_counts_where_it_is_fastest():
    with Replica() as replica:
        mirror, hashes = KVMirror(replica.source), await hashes_of(PROMPT, replica.source.hashing)
    for medium, part in (("GPU", hashes[:2]), ("CPU", hashes[:5]), ("DISK", hashes[:8]), ("GPU", hashes[9:])):
        for _ in range(2):
            mirror.apply(BlockStored(part.tolist(), None, [], 4, None, medium, None))
    assert mirror.hit(hashes) == (pytest.approx(8 + 12 * WEIGHTS["CPU"] + 12 * WEIGHTS["DISK"]), 32)
    mirror.apply(BlockRemoved(hashes[1:].tolist(), "DISK"))
    assert mirror.hit(hashes).num_tokens == 20
    assert mirror.num_blocks == {"GPU": 3, "CPU": 5, "DISK": 1}
    mirror.apply(AllBlocksCleared())
    assert mirror.hit(hashes) == mirror.hit(hashes[:0]) == (0, 0)


@in_a_loop
async def test_hashing_a_huge_prompt_lets_the_event_loop_run():
    prompt, num_turns = list(range(40_000)), 0
    task = asyncio.create_task(hashes_of(prompt, BlockHashing(4, 1)))
    while not task.done():
        num_turns += 1
        await asyncio.sleep(0)
    last = SequenceTokens(pack(prompt), "", 4, 1).block_hash(39_996)
    assert (len(task.result()), task.result()[-1]) == (9999, int.from_bytes(last[-8:]))
    assert num_turns >= 10


@in_a_loop
async def test_a_late_start_and_lost_batches_are_made_up_by_replay(monkeypatch):
    monkeypatch.setattr(kv_subscriber, "QUIET_S", 600)
    with Replica(buffer_steps=50) as replica:
        for token in range(80):
            replica.store([token] * 5)
        async with following(replica) as mirror:
            await until_heard(replica, mirror)
            assert mirror.num_blocks["CPU"] == 80
            replica.lose_next_batch()
            replica.store(PROMPT, "disk")
            await until_heard(replica, mirror)
            assert (mirror.num_blocks["CPU"], mirror.num_blocks["DISK"]) == (80, 10)


@in_a_loop
async def test_a_lost_batch_that_no_other_follows_is_made_up_too(monkeypatch):
    monkeypatch.setattr(kv_subscriber, "QUIET_S", 0.01)
    with Replica() as replica:
        async with following(replica) as mirror:
            replica.lose_next_batch()
            replica.store([6] * 5)
            await until(lambda: mirror.num_blocks["CPU"] == 1)


@in_a_loop
async def test_without_replay_a_lost_batch_makes_the_subscriber_forget_what_it_knew():
    with Replica(replay=False) as replica:
        async with following(replica) as mirror:
            await until_heard(replica, mirror, "host")
            replica.lose_next_batch()
            replica.store(PROMPT)
            await until_heard(replica, mirror)
            assert mirror.num_blocks["CPU"] == 0


def test_a_warm_worker_wins_until_it_is_much_busier():
    warm, cold = workers = [RoutingStats(), RoutingStats()]
    for warm_load, cold_load, saving, winner in [
        (0, 0, 0.01, warm),
        (1, 0, 0.1, cold),
        (5, 0, 1, warm),
        (7, 0, 1, cold),
        (100, 30, 1, warm),
        (100, 30, 0.5, cold),
    ]:
        warm.load, cold.load = warm_load, cold_load
        assert choose("kv_aware", workers, [], {warm: saving, cold: 0}) is winner


def test_a_worker_without_events_is_judged_by_what_it_was_sent():
    followed, silent = workers = [RoutingStats(), RoutingStats()]
    choose("kv_aware", [silent], [1, 2, 3])
    assert choose("kv_aware", workers, [1, 2, 3], {followed: 0.2}) is silent
    assert choose("kv_aware", workers, [1, 2, 3], {followed: 0.9}) is followed


class PublishingWorker(FakeWorker):
    def __init__(self, *replicas):
        super().__init__()
        self.replicas, self.info_status, self.hashes_status = replicas, 200, 200
        self.num_hash_calls, self.thaw = 0, None

    async def handle(self, request):
        if request.path == "/server_info":
            sources = [to_builtins(replica.source) for replica in self.replicas]
            return web.json_response({"kv_events": sources}, status=self.info_status)
        if request.path == "/block_hashes":
            self.num_hash_calls += 1
            if self.thaw:
                await self.thaw.wait()
            hashes = await hashes_of(json.loads(await request.read())["prompt"], BlockHashing(4, 0))
            return web.Response(body=hashes.tobytes(), status=self.hashes_status)
        return await super().handle(request)


async def until_metric(client, value, name, **labels):
    while await metric(client, name, **labels) != value:
        await asyncio.sleep(0.01)


async def counts_after_four_requests(client, workers):
    for worker in workers:
        worker.requests.clear()
    for _ in range(4):
        assert (await client.post(PATH, json={"prompt": PROMPT})).status == 200
    return [len(worker.requests) for worker in workers]


@in_a_loop
async def test_prefills_are_chosen_by_their_best_replica_and_a_restart_is_forgotten():
    with Replica() as first, Replica() as second, Replica() as third:
        prefills = [PublishingWorker(first), PublishingWorker(second, third)]
        first.store(PROMPT, "disk")
        third.store(PROMPT, "host")
        async with routed(FakeWorker(), prefill_workers=prefills, policy="kv_aware") as client:
            await until_metric(client, 20, "router_kv_blocks")
            assert await counts_after_four_requests(client, prefills) == [0, 4]
            third.restart()  # No health check sees this.
            await until_metric(client, 10, "router_kv_blocks")
            third.store(PROMPT[:9], "host")
            await until_metric(client, 12, "router_kv_blocks")
            assert await counts_after_four_requests(client, prefills) == [4, 0]
            assert await metric(client, "router_kv_hit_tokens_total") == 8 * 40

            for prefill in prefills:
                prefill.hashes_status = 500
            assert sum(await counts_after_four_requests(client, prefills)) == 4
            assert await metric(client, "router_kv_lookups_total", result="failed") == 4
            assert await metric(client, "router_failovers_total") == 0


@contextlib.asynccontextmanager
async def cold_and_warm(monkeypatch):
    """Of two workers that are alike, the router asks the cold one first for a prompt's hashes."""
    monkeypatch.setattr(kv_index.random, "sample", lambda workers, _: list(workers))
    monkeypatch.setattr(kv_index, "_HASH_TIMEOUT_S", 600)
    with Replica() as empty, Replica() as full:
        workers = [PublishingWorker(empty), PublishingWorker(full)]
        full.store(PROMPT)
        async with routed(*workers, policy="kv_aware") as client:
            await until_metric(client, 2, "router_kv_followed")
            await until_metric(client, 10, "router_kv_blocks")
            yield client, workers


@pytest.mark.parametrize(("status", "num_hits"), [(429, 4), (503, 4), (400, 0)])
@in_a_loop
async def test_a_second_worker_hashes_a_prompt_unless_the_request_is_at_fault(status, num_hits, monkeypatch):
    async with cold_and_warm(monkeypatch) as (client, workers):
        workers[0].hashes_status = status
        await counts_after_four_requests(client, workers)
        assert [worker.num_hash_calls for worker in workers] == [4, num_hits]
        assert await metric(client, "router_kv_lookups_total", result="hit") == num_hits


@in_a_loop
async def test_a_frozen_worker_holds_up_one_lookup_and_not_the_next_ones(monkeypatch):
    async with cold_and_warm(monkeypatch) as (client, workers):
        thaw = workers[0].thaw = asyncio.Event()
        held_up = asyncio.ensure_future(client.post(PATH, json={"prompt": PROMPT}))
        await until(lambda: workers[0].num_hash_calls)
        assert await counts_after_four_requests(client, workers) == [0, 4]
        thaw.set()
        assert (await held_up).status == 200


@in_a_loop
async def test_workers_whose_events_cannot_be_followed_get_prefix_affinity_and_a_warning(caplog, monkeypatch):
    monkeypatch.setattr(kv_subscriber, "ANSWER_TIMEOUT_S", 0.05)
    with Replica() as gone:
        workers = [PublishingWorker(), PublishingWorker(), PublishingWorker(gone)]
    workers[1].info_status = 401
    async with routed(*workers, policy="kv_aware") as client:
        for worker, cause in zip(workers, ("--kv-events-config", "--api-key", "do not answer"), strict=True):
            start = f"worker {worker.url} is routed to by prefix affinity"
            await until(lambda s=start, c=cause: any(s in line and c in line for line in caplog.messages))
        assert sorted(await counts_after_four_requests(client, workers)) == [0, 0, 4]
        assert await metric(client, "router_kv_followed") == 0
    assert sum("prefix affinity" in line for line in caplog.messages) == 3
