"""The schedules of several ranks together, under the checker."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from atomlike.models.shard import Shard
from atomlike.mono.gpu import collectives, mailbox
from atomlike.mono.gpu.lower import lower, takes
from atomlike.mono.gpu.schedule import schedule
from atomlike.mono.gpu.target import Target
from atomlike.ops import calls
from atomlike.ops.triton.cards import CARDS
from tests.mono.gpu.schedule_checker import Checker, ScheduleError, check
from tests.mono.gpu.steps import MetaGroup, TinyStep, published
from tests.support.tiers import EXHAUSTIVE

CARD = CARDS["gfx950"]


def scheduled(steps, workgroups):
    return [schedule(lower(step, Target(CARD, workgroups)), workgroups) for step in steps]


def shards(size, dcp=False, **settings):
    dcp_groups = MetaGroup.of(size) if dcp else [None] * size
    return [
        Shard(tp, dcp_group=each, **settings) for tp, each in zip(MetaGroup.of(size), dcp_groups, strict=True)
    ]


@pytest.mark.parametrize(
    ("model", "rows", "layout"),
    [
        pytest.param("kimi-k3", 1, {}, marks=pytest.mark.slow),
        pytest.param("deepseek-r1", 4, {"dcp": True}, marks=EXHAUSTIVE),
        pytest.param("glm-5", 2, {"dcp": True}, marks=EXHAUSTIVE),
        pytest.param("qwen3-235b", 32, {"expert_parallel": True}, marks=EXHAUSTIVE),
    ],
)
def test_eight_ranks_of_a_published_model_are_race_free(model, rows, layout):
    check(*scheduled([published(model, rows, layers=4, shard=each) for each in shards(8, **layout)], 24))


def test_selecting_across_ranks_does_not_cut_a_segment():
    step = TinyStep("glm_moe_dsa", "meta", shard=shards(2, dcp=True)[0]).calls
    assert "join_selections" in {call.name for call in step}
    assert all(map(takes, step))


@pytest.mark.parametrize(("family", "dcp"), [("kimi_k3", False), ("deepseek_v3", True)])
def test_removing_any_one_wait_for_peers_is_caught(family, dcp):
    steps = [TinyStep(family, "meta", shard=each).calls for each in shards(2, dcp)]
    schedules = scheduled(steps, 3)
    checker, caught = Checker(*schedules), 0
    checker.check(*schedules)
    for task in (task for each in schedules for task in each.tasks if task.waits_for_peers):
        with (
            mock.patch.object(task, "waits_for_peers", False),
            pytest.raises(ScheduleError, match=r"receive, rank \d\) may not see what .*send|may reuse"),
        ):
            checker.check(*schedules)
        caught += 1
    assert caught > 2 * sum(isinstance(call, calls.COLLECTIVES) for call in steps[0])


def independent_reductions(group, count):
    return [
        calls.AllReduce(torch.empty(2, 64, device="meta"), group, torch.empty(2, 64, device="meta"))
        for _ in range(count)
    ]


def test_a_large_reduction_is_scattered_and_gathered_and_needs_both_waits(monkeypatch):
    monkeypatch.setattr(collectives, "LARGE_BYTES", 2 * 64 * 4)
    schedules = scheduled([independent_reductions(group, 3) for group in MetaGroup.of(4)], 5)
    assert [stage.name for stage in schedules[0].stages[:3]] == [
        f"all_reduce.{each}" for each in ("send", "relay", "receive")
    ]
    checker = Checker(*schedules)
    checker.check(*schedules)
    for task in (task for task in schedules[1].tasks if task.waits_for_peers):
        with (
            mock.patch.object(task, "waits_for_peers", False),
            pytest.raises(ScheduleError, match="may not see"),
        ):
            checker.check(*schedules)


def test_a_slot_is_not_written_while_a_slower_rank_still_reads_it():
    """No data flows between these collectives, so only the rule for slots keeps them apart."""
    steps = [lower(independent_reductions(group, 9), Target(CARD, 5)) for group in MetaGroup.of(2)]
    check(*(schedule(stages, 5) for stages in steps))

    def unguarded(stages):
        exchanges = {stage.sends: replace(stage.sends, after=None) for stage in stages if stage.sends}
        return [
            replace(stage, sends=exchanges.get(stage.sends), receives=exchanges.get(stage.receives))
            for stage in stages
        ]

    with pytest.raises(ScheduleError, match=r"send, rank \d\) may reuse a buffer"):
        check(*(schedule(unguarded(stages), 5) for stages in steps))


def test_a_rank_that_leaves_out_a_collective_is_caught():
    steps = [independent_reductions(group, 3 - group.rank) for group in MetaGroup.of(2)]
    with pytest.raises(ScheduleError, match="does not take part"):
        check(*scheduled(steps, 5))


def test_what_a_mailbox_cannot_carry_is_launched():
    [reduction] = independent_reductions(MetaGroup.of(8)[0], 1)
    widest = torch.empty(64, mailbox.SLOT_BYTES // (64 * 8 * 4), device="meta")
    too_wide = torch.empty(64, widest.shape[1] + 1, device="meta")
    assert takes(replace(reduction, x=widest, out=widest))
    assert not takes(replace(reduction, x=too_wide, out=too_wide))
    assert not takes(replace(reduction, group=mock.Mock(size=8, peers=None)))
    assert not takes(replace(reduction, group=MetaGroup.of(32)[0]))
