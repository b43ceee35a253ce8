"""Plans of several steps: when they are made, when they end, and what they count."""

import asyncio
import select
import socket
from types import SimpleNamespace

import pytest
from prometheus_client.parser import text_string_to_metric_families

from atomlike import AsyncLLM, SamplingParams
from atomlike.engine import loop
from atomlike.engine.link import ParentLink
from atomlike.protocol import metrics
from tests.engine.rig import Rig
from tests.engine.simulation import SimulatedWorker, expected, groups
from tests.engine.test_speculation import Wrong
from tests.engine.test_transfers import PROMPT, pair, park
from tests.support.checkpoints import tiny

ON = {"multi_step_s": 0.02, "async_scheduling": False}


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """Time passes only in the worker's steps. `in_step` is called during each."""
    clock, step = SimpleNamespace(now=1.0, step_s=0.004, in_step=lambda: None), SimulatedWorker._step
    clock.monotonic = lambda: clock.now

    def timed(worker, plan):
        clock.now += clock.step_s
        clock.in_step()
        return step(worker, plan)

    monkeypatch.setattr(SimulatedWorker, "_step", timed)
    monkeypatch.setattr(loop, "time", clock)
    return clock


def sizes(answer):
    return [len(delta.token_ids) for delta in answer.deltas[0]]


def test_a_plan_takes_its_time_limit_and_every_step_is_counted():
    rig = Rig(groups("pw"), **ON)
    assert sizes(rig.run(PROMPT[:5], max_tokens=15)) == [1, 1, 5, 5, 3]  # one decode step is timed first
    assert sizes(rig.run(PROMPT[:5], max_tokens=8)) == [1, 5, 2]
    assert rig.metric(metrics.GENERATION_TOKENS) == 23
    assert rig.metric(metrics.MONO_STEPS) == rig.observations(metrics.INTER_TOKEN_LATENCY) == 21
    assert rig.observations(metrics.STEP_TIME) == 23
    assert rig.metric(metrics.STEP_TIME + metrics.HISTOGRAM_SLOTS - 1) == pytest.approx(23 * 0.004)
    rig.assert_empty()


def test_steps_that_have_become_slow_end_the_plan_and_then_run_singly(clock):
    rig = Rig(groups("p"), **ON)
    rig.run(PROMPT[:5])
    clock.step_s = 0.015
    assert sizes(rig.run(PROMPT[:5], max_tokens=6)) == [1, 2, 1, 1, 1]


def test_a_stop_id_ends_the_plan():
    rig = Rig(groups("p"), **ON)
    plain = rig.run(PROMPT[:5], max_tokens=9)
    stop = expected(rig.info.groups, plain.prompt, plain.params, 0)[0][3]
    stopped, other = rig.add(PROMPT[:5], stop_token_ids=[stop]), rig.add(PROMPT[:6])
    rig.run_until_idle()
    rig.check(stopped), rig.check(other)
    assert (sizes(stopped), sizes(other)) == ([1, 3], [1, 3, 4])


@pytest.mark.parametrize("on_input_thread", [False, True])
def test_a_new_request_waits_for_only_the_running_step(clock, on_input_thread):
    rig = Rig(groups("p"), **ON)
    first = rig.add(PROMPT[:5], max_tokens=12)
    rig.step(), rig.step()

    def arrive():
        rig.add(PROMPT[:6], max_tokens=1)
        if on_input_thread:
            rig.loop.take_input_mid_step()

    events = [lambda: None, arrive]
    clock.in_step = lambda: events and events.pop(0)()
    rig.run_until_idle()
    rig.check(first)
    assert sizes(first) == [1, 1, 2, 1, 5, 2]


def test_steps_are_single_while_kv_loads_and_until_its_first_token_has_left(network):
    prefill, decode = pair(network, **ON)
    running = decode.add(PROMPT[:5], max_tokens=16)
    decode.step(), decode.step()
    loaded = park(prefill, decode, max_tokens=7)
    decode.step()
    network.land_all()
    decode.run_until_idle()
    decode.check(running), decode.check(loaded)
    assert (sizes(running), sizes(loaded)) == ([1, 1, 1, 1, 1, 5, 5, 1], [2, 5])


@pytest.mark.parametrize(
    ("kinds", "settings", "params"),
    [("pr", {}, {}), ("p", {}, {"presence_penalty": 1})],
)
def test_what_needs_the_engine_between_tokens_keeps_single_steps(kinds, settings, params):
    rig = Rig(groups(kinds), **ON, **settings)
    rig.run(PROMPT[:5], max_tokens=20, **params)
    assert {plan.max_steps for plan in rig.worker.plans} == {1}


def test_no_block_is_taken_early_unless_every_sequence_can_have_one():
    rig = Rig(groups("p", 5, block_tokens=2), **ON)
    answers = [rig.add([3 + i], max_tokens=6) for i in range(2)]
    rig.step(), rig.step(), rig.step()
    assert sizes(answers[0]) == sizes(answers[1]) == [1, 1, 2] and rig.metric(metrics.BLOCKS_USED) == 4
    rig.run_until_idle()
    rig.check(answers[0]), rig.check(answers[1])


def test_a_wake_up_ends_only_one_plan():
    reader, writer = socket.socketpair()
    link = ParentLink(reader)
    with reader, writer, link._wakeup_reader, link._wakeup_writer:
        link.wake()
        assert [link.has_input(), link.has_input()] == [True, False]
        writer.send(b"!")
        assert select.select([reader], [], [], 5)[0] and link.has_input()


def test_a_real_engine_gives_the_same_tokens_in_fewer_outputs(monkeypatch):
    async def answer(llm, **params):
        params = SamplingParams(**{"max_tokens": 70, "ignore_eos": True, "seed": 3, **params})
        return [output.token_ids async for output in llm.generate(PROMPT, params)]

    async def tokens(llm, **params):
        return [token for ids in await answer(llm, **params) for token in ids]

    async def run():
        async with AsyncLLM(tiny("gpt_oss"), threads=1, block_size=8) as llm:
            for temperature in (0, 1):  # a request for logprobs keeps single steps
                single = await tokens(llm, temperature=temperature, logprobs=0)
                assert await tokens(llm, temperature=temperature) == single
            stopped = await tokens(llm, stop_token_ids=[single[40]])
            assert stopped == single[: single.index(single[40]) + 1]
            families = text_string_to_metric_families(llm.metrics())
            values = {s.name + s.labels.get("path", ""): s.value for f in families for s in f.samples}
            assert values["atomlike:decode_steps_totalmono"] == 4 * 69 + len(stopped) - 1
            assert values["atomlike:kv_cache_blocks_used"] == 0
            assert len(await answer(llm, max_tokens=20)) <= 3

    monkeypatch.setenv("ATOMLIKE_MULTI_STEP_MS", "60000")
    asyncio.run(run())


@pytest.mark.parametrize("settings", [{"proposer": Wrong(is_cheap=True)}, {"speculation": {"method": "mtp"}}])
def test_a_server_that_speculates_runs_several_steps_once_its_drafts_fail(settings):
    rig = Rig(groups("p"), **ON, **settings)
    rig.worker.is_drafter_right = lambda position: False
    rig.run(PROMPT[:5], max_tokens=100)
    assert rig.metric(metrics.DRAFT_TOKENS) and len(rig.worker.plans) < 45
