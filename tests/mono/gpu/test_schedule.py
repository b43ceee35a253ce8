"""The scheduler against the independent checker, and the checker against broken schedules."""

import random
from collections import defaultdict
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

from atomlike.models.shard import Shard
from atomlike.mono.gpu import dispatch
from atomlike.mono.gpu.lower import REUSE_DELAY, lower, takes
from atomlike.mono.gpu.schedule import schedule
from atomlike.mono.gpu.stage import Stage, block, grid, reads, writes
from atomlike.mono.gpu.tables import encode
from atomlike.mono.gpu.target import Target
from atomlike.ops.triton.cards import CARDS
from tests.mono.gpu.schedule_checker import Checker, ScheduleError, check
from tests.mono.gpu.steps import MetaGroup, TinyStep, published, segments
from tests.support.tiers import EXHAUSTIVE, ZOO

CARD = CARDS["gfx950"]
published = cache(published)


def scheduled(calls, workgroups, card=CARD):
    return schedule(lower(calls, Target(card, workgroups)), workgroups)


def edited(sched, index, **changes):
    return replace(
        sched, tasks=[replace(t, **changes) if i == index else t for i, t in enumerate(sched.tasks)]
    )


def each_without_a_wait(sched):
    for index, task in enumerate(sched.tasks):
        for counter in task.waits:
            yield lambda i=index, t=task, c=counter: edited(sched, i, waits=[w for w in t.waits if w != c])


@pytest.mark.parametrize(("workgroups", "rows"), [(256, 1), (304, 4), (37, 16), (255, 2)])
@pytest.mark.parametrize("model", ["llama-3-8b", "qwen3-30b-a3b"])
def test_published_shapes_are_one_race_free_segment(model, workgroups, rows):
    [segment] = segments(calls := published(model, rows, layers=3))
    assert segment == calls
    check(scheduled(segment, workgroups))


@pytest.mark.slow
@pytest.mark.parametrize("workgroups", [256, 304, 101])
@pytest.mark.parametrize("model", ["llama-3-8b", "qwen3-30b-a3b"])
def test_published_shapes_are_race_free_at_64_rows(model, workgroups):
    check(scheduled(published(model, 64, layers=2), workgroups))


@pytest.mark.parametrize(
    ("workgroups", "tp", "rows"), [(256, 8, 1), (304, 1, 2), pytest.param(77, 8, 32, marks=pytest.mark.slow)]
)
def test_kimi_k3_is_one_race_free_segment(workgroups, tp, rows):
    [segment] = segments(calls := published("kimi-k3", rows, layers=4, tp=tp))
    assert segment == calls
    assert {"conv", "delta", "mix", "route", "experts", "attend"} <= {call.name for call in calls}
    check(scheduled(segment, workgroups))


@pytest.mark.slow
@pytest.mark.parametrize("rows", [1, pytest.param(32, marks=EXHAUSTIVE)])
def test_deepseek_v4_is_one_race_free_segment_in_which_no_product_waits_for_sinkhorn(rows):
    [segment] = segments(calls := published("deepseek-v4", rows, layers=4, tp=8))
    assert segment == calls
    check(sched := scheduled(segment, 256))
    for index, stage in enumerate(sched.stages):
        if stage.name == "sinkhorn":
            later = zip(sched.stages[index:], sched.levels[index:], strict=True)
            assert not [
                each for each, level in later if level <= sched.levels[index] and "linear" in each.name
            ]
    assert sum(stage.name == "sinkhorn" for stage in sched.stages) == 8


# Release 0.1.0 ran a one-row forward of these as this many stages, in 304, 185 and 190 segments.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "stages_before"), [("kimi-k3", 2452), ("deepseek-r1", 1206), ("qwen3-235b", 1132)]
)
def test_a_forward_at_tp8_is_one_launch_with_half_the_handoffs(model, stages_before):
    shard = Shard(MetaGroup.of(8)[0], expert_parallel=model == "qwen3-235b")
    calls = published(model, 1, kv_dtype="float8_e4m3fn", shard=shard)
    assert all(map(takes, calls))
    assert scheduled(calls, 256).handoffs <= stages_before // 2


@pytest.mark.parametrize(("model", "rows"), [("kimi-k3", 1), ("deepseek-r1", 8), ("qwen3-30b-a3b", 32)])
def test_handoffs_are_the_waits_on_the_longest_chain_and_none_is_within_a_level(model, rows):
    sched = scheduled(published(model, rows, layers=4, tp=8), 64)
    by_workgroup, by_signal, level_of = defaultdict(int), defaultdict(int), {}
    for task in sched.tasks:
        stage, level = sched.stages[task.stage], sched.levels[task.stage]
        awaited = [*task.waits, stage.receives] if task.waits_for_peers else task.waits
        assert all(level_of[each] < level for each in awaited)
        chain = max([by_workgroup[task.workgroup], *(by_signal[each] + 1 for each in awaited)])
        by_workgroup[task.workgroup] = chain
        for each in (*task.signals, stage.sends):
            by_signal[each], level_of[each] = max(by_signal[each], chain), level
    assert sched.handoffs == max(by_workgroup.values()) > 20


@pytest.mark.parametrize("reuse_delay", [0, REUSE_DELAY])
@pytest.mark.parametrize("family", ZOO)
def test_every_family_is_race_free(family, reuse_delay):
    for segment in segments(TinyStep(family, reuse_delay=reuse_delay).calls):
        for workgroups in (3, 256):
            check(scheduled(segment, workgroups, replace(CARD, elements=64)))


@pytest.mark.parametrize("family", ["qwen3_moe", "llama"])
def test_removing_any_one_wait_is_caught(family):
    sched = scheduled(TinyStep(family, reuse_delay=0).calls, 7)
    checker, mutants = Checker(sched), list(each_without_a_wait(sched))
    checker.check(sched)
    assert len(mutants) > 50
    for mutant in mutants:
        with pytest.raises(ScheduleError, match=r"may not see|may reuse"):
            checker.check(mutant())


@pytest.mark.parametrize("workgroups", [256, 304])
def test_removing_a_wait_is_caught_at_published_shapes(workgroups):
    sched = scheduled(published("qwen3-30b-a3b", 1, layers=1), workgroups)
    checker = Checker(sched)
    for mutant in random.Random(0).sample(list(each_without_a_wait(sched)), 25):
        with pytest.raises(ScheduleError, match=r"may not see|may reuse"):
            checker.check(mutant())


def test_a_task_waits_for_just_its_inputs():
    sched = scheduled(published("llama-3-8b", 32, layers=3), 256)
    targets = {stage.name: set() for stage in sched.stages}
    for task in sched.tasks:
        targets[sched.stages[task.stage].name] |= {sched.targets[counter] for counter in task.waits}
    assert max(targets["rope_write"]) < 200  # the queries' part of the 256 tiles of the product before it


def runs_of(sched, name):
    """How many tasks each of the stages with this name has, and how many of those wait."""
    tasks = defaultdict(list)
    for task in sched.tasks:
        if sched.stages[task.stage].name == name:
            tasks[task.stage].append(bool(task.waits) or task.waits_for_peers)
    return {(len(waits), sum(waits)) for waits in tasks.values()}


def test_a_norm_of_one_row_is_recomputed_and_one_of_many_follows_its_reduction():
    one, many = (scheduled(published("llama-3-8b", rows, layers=2, tp=8), 256) for rows in (1, 32))
    assert runs_of(one, "add_norm") == {(256, 0)}
    assert runs_of(many, "add_norm") == {(32, 0)}
    assert runs_of(many, "all_reduce.receive") == {(32, 32)}
    assert runs_of(one, "all_gather.send") == runs_of(many, "all_gather.send") == {(255, 0)}


@pytest.mark.parametrize(("rows", "tasks"), [(1, 256), (4, 4)])
def test_no_workgroup_routes_several_rows_to_save_a_handoff(rows, tasks):
    sched = scheduled(published("kimi-k3", rows, layers=2, tp=8), 256)
    assert {count for count, _ in runs_of(sched, "route")} == {tasks}


def test_a_recomputed_tile_that_is_left_out_is_caught():
    sched = scheduled(published("llama-3-8b", 1, layers=1), 8)
    index = max(i for i, task in enumerate(sched.tasks) if sched.stages[task.stage].name == "add_norm")
    with pytest.raises(ScheduleError, match="may not see"):
        check(replace(sched, tasks=sched.tasks[:index] + sched.tasks[index + 1 :]))


def test_a_waiting_task_fetches_the_weights_that_its_workgroup_reads_next():
    sched = scheduled(TinyStep("llama").calls, 7)
    requests = encode(sched, dispatch.write(sched.stages))["prefetches"].tolist()
    tasks = sorted(sched.tasks, key=lambda task: task.workgroup)
    asking = [index for index, (_, lines) in enumerate(requests) if lines]
    assert len(asking) > 20
    for index in asking:
        product = next(task for task in tasks[index:] if not sched.stages[task.stage].light)
        stage = sched.stages[product.stage]
        (_, first, end), (weights, _, _) = stage.tiles[product.tile], stage.arguments["weight"][0]
        assert tasks[index].waits
        assert product.workgroup == tasks[index].workgroup
        assert requests[index] == [weights[first].data_ptr(), weights[first:end].nbytes // 128]


def copying(source, target, order=(0, 1)):
    """Tile t copies row `order[t]`."""
    rows = block(np.array(order))
    return Stage("copy", None, {}, grid(2), reads(source, rows) + writes(target, rows))


def test_a_reused_buffer_is_waited_for():
    a, b, c = torch.empty(3, 2, 4).unbind()  # views of one storage
    sched = schedule([copying(a, b), copying(c, a, (1, 0))], 2)
    assert [len(task.waits) for task in sched.tasks] == [0, 0, 1, 1]
    check(sched)
    with pytest.raises(
        ScheduleError, match=r"tile 0 of stage 1 .* may reuse a buffer that tile 1 of stage 0"
    ):
        check(edited(sched, 2, waits=[]))


def test_views_of_other_types_and_shapes_conflict():
    memory, other = torch.empty(2, 8), torch.empty(2, 4)
    halves = memory.view(torch.float16).view(4, 8)[1:3]  # the end of row 0 and the start of row 1
    sched = schedule([copying(other, memory), copying(halves, torch.empty(2, 8), (1, 0))], 2)
    check(sched)
    for mutant in each_without_a_wait(sched):
        with pytest.raises(ScheduleError, match="may not see"):
            check(mutant())


def test_other_faults_are_named():
    a, b, c = (torch.empty(2, 4) for _ in range(3))
    sched = schedule([copying(a, b), copying(b, c, (1, 0))], 2)
    faults = {
        "deadlock": replace(sched, tasks=sched.tasks[::-1]),
        "gets 0 signals": edited(sched, 0, signals=[]),
        "its target is 0": replace(sched, targets=[0, 0]),
        "not every tile": replace(sched, tasks=sched.tasks[:-1]),
        "must not run twice": replace(sched, tasks=[*sched.tasks, replace(sched.tasks[-1], waits=[])]),
        "not launched": edited(sched, 0, workgroup=2),
        "races within": schedule([copying(a, b, (0, 0))], 2),
        "races within its": schedule([copying(a, a)], 2),
    }
    for message, broken in faults.items():
        with pytest.raises(ScheduleError, match=message):
            check(broken)
