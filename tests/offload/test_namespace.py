"""What a namespace covers. Stored blocks outlive a release, so its value must not change by accident."""

import pytest
from msgspec.structs import replace

from atomlike.config import EngineConfig
from atomlike.kv_transfer.offload import namespace
from atomlike.kv_transfer.offload.namespace import namespace_of
from tests.kv_transfer.layouts import BY_4, WINDOWED, Shape, layouts_by_rank
from tests.offload.rig import DENSE, INFO

CONFIG = EngineConfig(model="any")
[[LAYOUT]] = layouts_by_rank(DENSE, Shape(), 8)
PINNED = bytes.fromhex("55e2cf40f168b4a514a758d5455d82b26e16639f39ffae967616384923b10cf1")


def with_part(**changes):
    return replace(LAYOUT, parts=(replace(LAYOUT.parts[0], **changes), *LAYOUT.parts[1:]))


def test_the_value_is_pinned():
    assert namespace_of(CONFIG, INFO, LAYOUT) == PINNED


def test_the_next_format_has_other_names(monkeypatch):
    monkeypatch.setattr(namespace, "FORMAT_VERSION", 2)
    assert namespace_of(CONFIG, INFO, LAYOUT) != PINNED


def test_where_and_how_large_the_pool_is_does_not_count():
    config = replace(CONFIG, model="/elsewhere", num_kv_blocks=9, data_parallel_size=2, method="ngram")
    layout = replace(LAYOUT, blocks=9, address=64, device="cuda:3", block_bytes=8192, offsets=(1, 2, 3, 4))
    assert namespace_of(config, replace(INFO, threads=8), layout) == PINNED


CONFIGS = {
    "tensor_parallel_size": 2,
    "pipeline_parallel_size": 2,
    "decode_context_parallel_size": 2,
    "enable_expert_parallel": True,
    "activation_dtype": "bfloat16",
    "block_size": 32,
    "method": "mtp",
}
PARTS = {"layer": 7, "name": "x", "dtype": "float16", "rows": 8, "first_head": 4, "heads": 2, "width": 4}


@pytest.mark.parametrize("name", CONFIGS)
def test_a_setting_that_changes_the_bytes_counts(name):
    assert namespace_of(replace(CONFIG, **{name: CONFIGS[name]}), INFO, LAYOUT) != PINNED


@pytest.mark.parametrize("name", ["fingerprint", "weights_digest", "device", "dtype", "kv_cache_dtype"])
def test_the_weights_the_device_and_the_dtypes_count(name):
    assert namespace_of(CONFIG, replace(INFO, **{name: "other"}), LAYOUT) != PINNED


def test_the_kind_of_cache_and_the_ranks_share_of_it_count():
    layouts = [LAYOUT, *(with_part(**{name: value}) for name, value in PARTS.items())]
    layouts += [replace(LAYOUT, kind=WINDOWED), replace(LAYOUT, kind=BY_4), replace(LAYOUT, context_rank=1)]
    assert len({namespace_of(CONFIG, INFO, layout) for layout in layouts}) == len(layouts)
