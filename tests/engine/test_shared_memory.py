"""Cache groups that share an arena, sized by the worker's own rule, over the simulated worker."""

import random

import pytest

from atomlike.config import make_config
from atomlike.engine.kv_cache.arena import Arena
from atomlike.engine.kv_cache.manager import KVCacheManager
from atomlike.engine.kv_cache.tokens import SequenceTokens
from atomlike.protocol import metrics
from atomlike.protocol.cache_spec import CacheKind
from atomlike.protocol.executor import context_length
from atomlike.worker.sizing import RankMemory, size_pools
from tests.engine.rig import Rig, audit_pages
from tests.engine.simulation import POISON, groups, pack, shared_groups
from tests.engine.test_transfers import EXPORT, park

PAGED = CacheKind("paged"), 64
OTHERS = {"recurrent": (CacheKind("recurrent"), 4 * 64), "windowed": (CacheKind("windowed", 6), 64)}
each_model = pytest.mark.parametrize("other", OTHERS)


def make_rig(other, blocks, max_num_seqs=8, depth=1, budget=16, caching=True):
    """An engine with as much memory as `blocks` paged blocks take."""
    config = make_config(model="toy", block_size=4, max_num_seqs=max_num_seqs)
    memory = RankMemory(64 * blocks, 64 * blocks, [PAGED, OTHERS[other]])
    sizes = size_pools(config, [memory], 4096, budget, depth)
    limits = {"max_num_seqs": sizes.max_num_seqs, "max_model_len": sizes.max_model_len}
    return Rig(sizes.groups, caching, depth=depth, budget=budget, **limits)


def text(seed, length):
    return random.Random(seed).choices(range(3, POISON), k=length)


def converse(rig, count, length):
    """Runs one turn of each conversation and then the next, and returns the second turns' prefix hits."""
    firsts = [rig.run(text(seed, length), max_tokens=2) for seed in range(count)]
    return [rig.run([*first.prompt, 3, 4], max_tokens=2).cached for first in firsts]


@each_model
def test_conversations_keep_their_prefixes_when_only_what_they_need_fits(other):
    """Each needs 10 paged blocks, and a snapshot or a window. Caching all that could be would not fit."""
    assert converse(make_rig(other, blocks=440), count=20, length=38) == [36] * 20


def test_the_windows_of_long_answers_do_not_crowd_out_a_compressed_cache():
    """As in DeepSeek-V4, one window takes more memory than all of a conversation's entries."""
    blocks = [(CacheKind("paged", tokens_per_entry=4), 64), (CacheKind("windowed", 6), 512)]
    config = make_config(model="toy", block_size=4, max_num_seqs=1)
    rig = Rig(size_pools(config, [RankMemory(512 * 48, 512 * 48, blocks)], 128, 16, 1).groups, budget=16)
    firsts = [rig.run(text(seed, 18), max_tokens=100) for seed in range(5)]
    assert [rig.run([*first.prompt, *first.tokens(), 3]).cached for first in firsts] == [112] * 5
    assert rig.run([*firsts[0].prompt, 3, 4]).cached == 16


@each_model
def test_a_long_context_takes_the_memory_of_idle_caches_and_they_take_it_back(other):
    rig = make_rig(other, blocks=200)
    converse(rig, count=15, length=6)
    _, rest = rig.core.scheduler.kv_cache.pools
    assert rest.num_pages >= 30 > rest.reserved_pages
    length = context_length(rig.info)
    assert length >= 4 * 188
    rig.run(text(0, length - 8))
    assert rest.num_pages == rest.reserved_pages and rig.metric(metrics.PREEMPTIONS) == 0
    assert converse(rig, count=15, length=6) == [4] * 15


@each_model
def test_the_least_recently_used_prefix_goes_first_whichever_group_needs_the_room(other):
    rig = make_rig(other, blocks=200)
    for seed in range(30):
        rig.run(text(seed, 30), max_tokens=1)
        assert rig.run(text(0, 30), max_tokens=1).cached == 28
    assert [rig.run(text(seed, 30), max_tokens=1).cached for seed in (29, 28, 1)] == [28, 28, 0]


@pytest.mark.parametrize("kinds", ["pr", "pw", "pwr"])
@pytest.mark.parametrize("depth", [1, 2])
def test_the_longest_request_runs_although_its_cached_prefix_is_scattered_over_every_page(kinds, depth):
    rig = Rig(shared_groups(kinds, 6, (4, 2, 1)), depth=depth)
    first, *_ = [rig.add([3 + index], max_tokens=22) for index in range(4)]
    rig.run_until_idle()
    prompt = [*first.prompt, *first.tokens()]
    rig.run(prompt, max_tokens=context_length(rig.info) - len(prompt))
    rig.assert_empty()


def test_prompts_leave_running_sequences_the_states_to_run_ahead():
    rig = make_rig("recurrent", blocks=400, depth=2, budget=2048, caching=False)
    for seed in range(8):
        rig.add(text(seed, 173), max_tokens=4)
    rig.step()
    prefill, decode = rig.worker.plans
    assert 1 < len(prefill.req_pool_indices) == len(decode.req_pool_indices) < 8


@each_model
def test_the_gauges_say_how_full_the_whole_cache_is(other):
    rig = make_rig(other, blocks=200)
    rig.add(text(0, context_length(rig.info) // 2))
    rig.step()
    assert 0.5 <= rig.metric(metrics.BLOCKS_USED) / rig.metric(metrics.BLOCKS) < 0.6


def test_quarantined_states_leave_no_room_for_a_long_prompt_and_short_ones_pass_it(network):
    prefill = Rig(groups("pr"), connector=network.producer)
    decode = Rig(shared_groups("pr", 6, (2, 1)), connector=network.consumer)
    for seed in range(2):
        lost = park(prefill, decode, text(seed, 3))
        decode.abort(lost)
        network.fail(lost.id, silently=True)
        decode.step()
    long, short = decode.add(text(2, 28)), decode.add([3], max_tokens=2)
    while not short.done:
        assert decode.step()
    decode.check(short)
    assert [sequence.seq_group.id for sequence in decode.core.scheduler.blocked_by_quarantine()] == [long.id]


def test_cached_prefixes_do_not_take_the_pages_that_running_sequences_have_needed():
    rig = make_rig("recurrent", blocks=400, max_num_seqs=14)
    for seed in range(14):
        rig.add(text(seed, 1), max_tokens=3)
    rig.run_until_idle()
    for seed in range(4):
        rig.run(text(seed, 500), max_tokens=1)
    assert rig.core.scheduler.kv_cache.state_pool.num_pages >= 2 * 14


def test_two_growing_pools_seldom_need_the_arena(monkeypatch):
    calls, make_room = [], Arena.make_room
    monkeypatch.setattr(Arena, "make_room", lambda *args: calls.append(make_room(*args)))
    kv_cache = KVCacheManager(shared_groups("pw", 100_000), enable_caching=True)
    for _ in range(640):
        for pool in kv_cache.pools:
            pool.allocate()
    assert len(calls) == 20


@pytest.mark.parametrize("kinds", ["pr", "pw"])
def test_a_long_load_leaves_the_other_group_its_pages_if_cached_blocks_lie_in_live_ones(network, kinds):
    """Two streams have filled pages together, and one has ended. Spare pages alone do not hold the load."""
    prefill = Rig(groups(kinds, 400), connector=network.producer, budget=256)
    decode = Rig(shared_groups(kinds, 80, (4, 1)), connector=network.consumer)
    ended, stream = decode.add([3], max_tokens=402), decode.add([4], max_tokens=420)
    while not ended.done:
        decode.loop.step()
    loads = []
    for seed, length in enumerate([7, 7, 7, 7, 400]):
        ticket = prefill.run(text(seed, length), transfer=EXPORT, max_tokens=1).ticket
        loads.append(decode.add(text(seed, length), transfer=ticket, max_tokens=2))
        decode.loop.take_input_mid_step()
    sent = len(stream.tokens())
    decode.step()
    assert len(network.loads) == len(loads) and len(stream.tokens()) == sent + 1
    network.land_all()
    decode.run_until_idle()
    for answer in (stream, *loads):
        decode.check(answer)
    assert decode.metric(metrics.PREEMPTIONS) == 0
    decode.assert_empty()


@pytest.mark.parametrize(("kinds", "per_page"), [("pr", (8, 2)), ("pw", (2, 3))])
def test_a_load_gets_all_of_its_blocks_or_none_however_the_empty_ones_are_scattered(kinds, per_page):
    for luck in map(random.Random, range(200)):
        kv_cache = KVCacheManager(shared_groups(kinds, 30, per_page, window=30), enable_caching=True)
        for pool in kv_cache.pools:
            blocks = pool.allocate_many(luck.randint(0, pool.num_free))
            for block in luck.sample(blocks, len(blocks) * 2 // 3):
                pool.cache_block(block, SequenceTokens(b"", str(block), 4), 0)
            pool.free(blocks)
        for num_loads in range(6):
            length, used = luck.randint(1, 2 * kv_cache.num_blocks), kv_cache.num_used_blocks
            tokens = SequenceTokens(pack(text(num_loads, length)), "", 4)
            if allocated := kv_cache.allocate_for_load(tokens, num_loads):
                assert allocated[0].capacity >= length
            else:
                assert num_loads and kv_cache.num_used_blocks == used
        audit_pages(kv_cache.pools)


def test_only_the_windows_in_front_of_a_possible_hit_are_cached():
    """Compressed blocks span 12 tokens, and a window of 4 reaches one block of 4 back from their ends."""
    rig, prompt = Rig(groups("cw", window=4), budget=64), [3 + i % 7 for i in range(30)]
    for _ in range(2):
        answer = rig.add(prompt, max_tokens=1)
        rig.run_until_idle()
        rig.check(answer)
    assert answer.cached == 24
    assert [len(pool._block_by_hash) for pool in rig.core.scheduler.kv_cache.pools] == [2, 2]
