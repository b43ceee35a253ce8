"""Floors against figures worked out from published shapes, and their independence of the implementation."""

from dataclasses import replace

import pytest

from atomlike.costs.floors import floor
from atomlike.costs.rows import RoleCosts
from atomlike.deploy.costs import role_setup
from atomlike.deploy.recipe import load_recipe
from atomlike.layers.linear import LinearLayer
from atomlike.ops.calls import CALLS, Call
from tests.deploy.recipes import R1, V4, edited

BANDWIDTH, LINK, BF16, FP8 = 8e9, 76.8e6, 2.5e12, 5e12  # of an MI355X, for a millisecond
FOUR_LAYERS = ("num_hidden_layers: 61", "num_hidden_layers: 4")  # three dense layers, and one with experts


@pytest.fixture(scope="module")
def role(tmp_path_factory):
    return role_setup(load_recipe(edited(R1, tmp_path_factory.mktemp("costs"), FOUR_LAYERS)), "unified")


def row_of(role, rows, context):
    costs = RoleCosts(role)
    [step] = [step for step in costs.steps() if (step.num_tokens, step.context) == (rows, context)]
    return costs.row(step)


def test_every_op_has_a_floor():
    assert [op.name for op in CALLS if floor.dispatch(op) is floor.dispatch(Call)] == []


def floor_of_attention(row):
    """With the products by MLA's two matrices for each head, which belong to neither form in particular."""
    return sum(op.floor_ms for name, op in row.ops.items() if "attend" in name or name == "head_linear")


def test_a_decode_step_reads_each_cache_and_each_chosen_expert_once(role):
    row = row_of(role, 32, 131072)
    assert floor_of_attention(row) == pytest.approx(4 * 32 * 131072 * 576 / BANDWIDTH, rel=0.01)
    chosen = 256 * (1 - (1 - 8 / 256) ** 32)
    assert row.ops["experts"].floor_ms == pytest.approx(chosen * 3 * 7168 * 256 / BANDWIDTH, rel=0.01)
    with_drafts = row_of(role, 1024, 131072)  # four rows for each of 256 sequences
    assert floor_of_attention(with_drafts) == pytest.approx(4 * 256 * 131072 * 576 / BANDWIDTH, rel=0.01)


@pytest.mark.slow
def test_compressed_caches_count_by_their_entries():
    """DeepSeek-V4-Pro has 31 layers with an entry for 128 tokens, and 30 that keep 1,024 entries for 4."""
    rows, context = 32, 131072
    role = replace(role_setup(load_recipe(V4), "unified"), mono=False, aiter=False)
    floors = {name: op.floor_ms * BANDWIDTH / rows for name, op in row_of(role, rows, context).ops.items()}
    queries_and_results = 2 * 16 * 512 * 2
    assert floors["attend"] == pytest.approx((61 * 128 + 31 * context / 128) * 512 + 92 * queries_and_results)
    assert floors["attend_selected"] == pytest.approx(30 * (1024 * 512 + queries_and_results), rel=0.01)
    assert floors["select_entries"] == pytest.approx(30 * context / 4 * 128, rel=0.01)
    pooled = (31 * 128 * 512 + 30 * 8 * (512 + 128)) * 2 * 2  # values and gates
    assert pooled < floors["compress"] < 1.15 * pooled


def test_a_prefill_takes_the_causal_part_of_the_expanded_form_and_fp8s_rate(role):
    row, rows, heads = row_of(role, 16384, 131072), 16384, 128 // 8
    pairs = rows * (131072 - rows / 2)
    flops = 4 * heads * (pairs * 2 * (192 + 128) + 131072 * 2 * 512 * 256)
    assert floor_of_attention(row) == pytest.approx(flops / BF16, rel=0.01)
    assert row.ops["experts"].floor_ms == pytest.approx(rows * 8 * 2 * 3 * 7168 * 256 / FP8)
    all_reduces = 1 + 2 * 4
    assert row.ops["all_reduce"].floor_ms == pytest.approx(all_reduces * 2 * (rows * 7168 * 2 / 8) / LINK)


@pytest.mark.parametrize("rows", [1, 8192])
def test_the_floor_does_not_depend_on_the_path_or_on_copies(role, rows, monkeypatch):
    usual, plain = row_of(role, rows, 8192), row_of(replace(role, mono=False, aiter=False), rows, 8192)
    project = LinearLayer.__call__

    def after_a_copy(self, ops, x, dtype=None):
        return project(self, ops, ops.concat(x[:, None, :64], x[:, None, 64:])[:, 0], dtype)

    monkeypatch.setattr(LinearLayer, "__call__", after_a_copy)
    copying = row_of(role, rows, 8192)
    assert (plain.floor_ms, copying.floor_ms) == pytest.approx((usual.floor_ms,) * 2)
    assert plain.work_ms != usual.work_ms < copying.work_ms
    assert usual.floor_ms < min(usual.work_ms, plain.work_ms)
