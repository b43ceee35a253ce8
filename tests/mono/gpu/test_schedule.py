"""The scheduler against the independent checker, and the checker against broken schedules."""

import random
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

from atomlike.mono.gpu.lower import lower, takes
from atomlike.mono.gpu.schedule import schedule
from atomlike.mono.gpu.stage import Stage, block, grid, reads, writes
from atomlike.mono.gpu.target import Target
from atomlike.ops.triton.cards import CARDS
from tests.mono.gpu.schedule_checker import Checker, ScheduleError, check
from tests.mono.gpu.steps import TinyStep, published, segments
from tests.support.checkpoints import FAMILIES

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


@pytest.mark.parametrize(("workgroups", "tp"), [(256, 8), (304, 1), (77, 8)])
def test_kimi_k3_launches_only_latent_attention_and_collectives(workgroups, tp):
    calls = published("kimi-k3", 2, layers=5, tp=tp)
    launched = {call.name for call in calls if not takes(call)}
    assert launched == ({"attend", "all_reduce", "all_gather"} if tp > 1 else {"attend"})
    assert {"conv", "delta", "mix", "route", "experts"} <= {call.name for call in calls}
    for segment in segments(calls):
        check(scheduled(segment, workgroups))


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_is_race_free(family):
    for segment in segments(TinyStep(family).calls):
        for workgroups in (3, 256):
            check(scheduled(segment, workgroups, replace(CARD, elements=64)))


@pytest.mark.parametrize("family", ["qwen3_moe", "llama"])
def test_removing_any_one_wait_is_caught(family):
    sched = scheduled(TinyStep(family).calls, 7)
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
    sched = scheduled(published("llama-3-8b", 1, layers=3), 256)
    targets = {stage.name: set() for stage in sched.stages}
    for task in sched.tasks:
        targets[sched.stages[task.stage].name] |= {sched.targets[counter] for counter in task.waits}
    assert max(targets["attend"]) == 2  # the tiles that rotate its queries and its key
    assert max(targets["merge"]) == 32  # the splits of one KV head, of 256 tiles
    assert max(targets["rope_write"]) < 100  # of 256 tiles of the product before it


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
        "not launched": edited(sched, 0, workgroup=2),
        "races within": schedule([copying(a, b, (0, 0))], 2),
        "races within its": schedule([copying(a, a)], 2),
    }
    for message, broken in faults.items():
        with pytest.raises(ScheduleError, match=message):
            check(broken)
