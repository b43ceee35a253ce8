import pytest

from atomlike.config import make_config
from atomlike.errors import ConfigError
from atomlike.protocol.cache_spec import CacheKind
from atomlike.worker.sizing import RankMemory, size_pools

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
    found = sizes([MEMORY, RankMemory(500_000, 900_000, [(PAGED, 2000), (RECURRENT, 10_000)])], context=1024)
    paged, recurrent = found.groups
    assert (found.max_num_seqs, recurrent.blocks, paged.blocks) == (7, 24, 130)
