import pytest

from atomlike.config import make_config
from atomlike.engine.kv_cache.manager import KVCacheManager
from atomlike.engine.kv_cache.tokens import SequenceTokens
from atomlike.errors import ConfigError
from atomlike.protocol.cache_spec import CacheKind, capacity, fit_together
from atomlike.worker.sizing import RankMemory, block_strides, size_pools

PAGED, RECURRENT = CacheKind("paged"), CacheKind("recurrent")
MEMORY = RankMemory(preferred=500_000, most=900_000, block_bytes=[(PAGED, 1000)])


def sizes(ranks=(MEMORY,), context=2048, **settings):
    return size_pools(make_config(model="m", **settings), ranks, context, 512, 1)


def test_pools_take_the_preferred_share_unless_one_context_needs_more():
    assert sizes().groups[0].blocks == 500
    assert sizes(context=12_800).groups[0].blocks == 800


def test_a_context_that_cannot_fit_is_told_what_would(caplog):
    with pytest.raises(ConfigError, match="--max-model-len 14400 would"):
        sizes(context=20_000, max_model_len=20_000)
    assert sizes(context=20_000).max_model_len == 14_400
    assert "14400 tokens" in caplog.text


def test_num_kv_blocks_lowers_an_explicit_context_and_says_how_many_blocks_it_needs(caplog):
    assert sizes(context=1000, max_model_len=1000, num_kv_blocks=10).max_model_len == 160
    assert "--max-model-len 1000 needs --num-kv-blocks 63" in caplog.text
    caplog.clear()
    assert sizes(context=1000, max_model_len=1000, num_kv_blocks=63).max_model_len == 1000
    assert not caplog.text


def test_more_blocks_than_memory_holds_are_refused():
    with pytest.raises(ConfigError, match="--num-kv-blocks 901 does not fit"):
        sizes(num_kv_blocks=901)


def test_every_rank_fits_though_stages_hold_different_kinds():
    stage = RankMemory(500_000, 900_000, [(PAGED, 2048), (RECURRENT, 10_240)])
    found = sizes([MEMORY, stage], context=1024)
    paged, recurrent = found.groups
    assert (found.max_num_seqs, paged.shared_pages, paged.blocks_per_page) == (7, 48, 5)
    assert (paged.blocks, recurrent.blocks) == (5 * (48 - 3), 48)
    assert block_strides(found.groups, MEMORY.block_bytes) == [1024, 0]
    assert block_strides(found.groups, stage.block_bytes) == [2048, 10_240]


@pytest.mark.parametrize("other", [RECURRENT, CacheKind("windowed", 128)])
@pytest.mark.parametrize("units", [1, 3, 7, 10, 11, 15, 23, 57, 2741])
def test_pages_waste_little_whatever_the_ratio_of_block_sizes(other, units):
    block_bytes = [(PAGED, 10 * 4096), (other, units * 4096)]
    groups = sizes([RankMemory(1 << 32, 1 << 32, block_bytes)], max_num_seqs=8).groups
    for group, stride, (_, size) in zip(groups, block_strides(groups, block_bytes), block_bytes, strict=True):
        assert size <= stride <= 1.08 * size and stride % 64 == 0
        assert group.addressable_blocks * stride <= 1 << 32


def test_one_context_can_use_the_memory_of_the_other_sequences_states():
    found = sizes([RankMemory(1 << 20, 1 << 20, [(PAGED, 1024), (RECURRENT, 8192)])], context=16_000)
    assert (found.max_num_seqs, found.max_model_len, capacity(found.groups)) == (20, 16_000, 16_000)


def test_num_kv_blocks_limits_attention_and_leaves_room_for_every_sequences_states():
    memory = RankMemory(1 << 20, 1 << 20, [(PAGED, 1024), (RECURRENT, 8192)])
    groups = sizes([memory], num_kv_blocks=100, max_num_seqs=8).groups
    assert fit_together(groups, [100, 3 * 8]) and not fit_together(groups, [101, 0])


def compressed_blocks(by_4, by_128, item_bytes, block_size=16):
    """The blocks of so many layers of DeepSeek-V4's two kinds, whose unfinished groups are float32."""
    entry_bytes = {
        CacheKind("paged", tokens_per_entry=4): by_4 * (512 + 128) * item_bytes,
        CacheKind("paged", tokens_per_entry=128): by_128 * 512 * item_bytes,
        CacheKind("windowed", 8): by_4 * 2 * (1024 + 256) * 4,
        CacheKind("windowed", 128): (by_4 + by_128) * 512 * item_bytes + by_128 * 2 * 512 * 4,
    }
    return [(kind, size * kind.block_entries(block_size)) for kind, size in entry_bytes.items()]


@pytest.mark.parametrize("layers", [(30, 31), (21, 20), (7, 8), (1, 1)])
@pytest.mark.parametrize(("item_bytes", "block_size"), [(2, 16), (1, 16), (2, 64), (1, 256)])
def test_four_groups_waste_little_and_each_paged_one_is_sure_of_a_context(layers, item_bytes, block_size):
    block_bytes = compressed_blocks(*layers, item_bytes, block_size)
    found = sizes([RankMemory(1 << 35, 1 << 35, block_bytes)], context=1 << 20, block_size=block_size)
    groups = found.groups
    assert [group.block_tokens for group in groups] == [min(4 * block_size, 256), 256, block_size, block_size]
    for group, stride, (_, size) in zip(groups, block_strides(groups, block_bytes), block_bytes, strict=True):
        assert size <= stride <= 1.1 * size and stride % 64 == 0
        assert group.addressable_blocks * stride <= 1 << 35
    assert all(g.reserved_pages * g.blocks_per_page * g.block_tokens >= 1 << 20 for g in groups[:2])
    assert found.max_model_len == 1 << 20 <= capacity(groups)
    full, over = ([g.blocks_for(capacity(groups) + more) for g in groups[:2]] + [0, 0] for more in (0, 1))
    assert fit_together(groups, full) and not fit_together(groups, over)


@pytest.mark.parametrize("size", [16, 24])
def test_num_kv_blocks_and_the_gauges_count_blocks_of_block_size_tokens_in_a_compressed_cache(size):
    memory = RankMemory(1 << 32, 1 << 32, compressed_blocks(1, 1, 2, size))
    found = sizes([memory], num_kv_blocks=64, block_size=size)
    assert found.max_model_len == capacity(found.groups) == 64 * size
    manager = KVCacheManager(found.groups, enable_caching=True)
    tokens = SequenceTokens(bytes(4 * 32 * size), "", manager.hash_block_size)
    manager.allocate(tokens, 32 * size, manager.find_hit(tokens, 0), 0)
    assert (manager.num_used_blocks, manager.num_blocks) == (32, 64)
