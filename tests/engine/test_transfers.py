import random
import time
from types import SimpleNamespace

import pytest

from atomlike.engine import core
from atomlike.engine.spec_decode.ngram import NgramProposer
from atomlike.protocol import metrics
from atomlike.protocol.kv_connector import Landed, LoadFailed, Released
from tests.engine.rig import Rig
from tests.engine.simulation import EOS, POISON, expected, groups

PROMPT = [i * 7 % 29 for i in range(30)]
EXPORT = {"do_remote_decode": True}
FLIGHTS = [{"depth": 1}, {"depth": 2}, {"depth": 3, "async_scheduling": False}]


def pair(network, kinds="p", **decode):
    prefill = Rig(groups(kinds, block_tokens=3), connector=network.producer, depth=2, budget=8)
    return prefill, Rig(groups(kinds), connector=network.consumer, **decode)


def prefill_leg(prefill, prompt, **params):
    """As vllm-router sends it."""
    return prefill.add(prompt, transfer=EXPORT, **{**params, "max_tokens": 1, "min_tokens": 1})


def park(prefill, decode, prompt=PROMPT, **params):
    leg = prefill_leg(prefill, prompt, **params)
    prefill.run_until_idle()
    answer = decode.add(prompt, transfer=leg.ticket, **params)
    decode.step()
    return answer


def relay(network, prefill, decode, prompt=PROMPT, **params):
    answer = park(prefill, decode, prompt, **params)
    network.land_all()
    for rig in (prefill, decode):
        rig.run_until_idle()
        rig.assert_empty()
    decode.check(answer)
    return answer


@pytest.mark.parametrize("early_t0", [False, True])
@pytest.mark.parametrize("flight", FLIGHTS, ids=str)
@pytest.mark.parametrize("kinds", ["p", "w", "pwr"])
def test_decode_gives_the_local_answer_and_computes_no_prompt(network, kinds, flight, early_t0):
    prefill, decode = pair(network, kinds, early_t0=early_t0, **flight)
    ends_at_once = {"logit_bias": {EOS: 9}, "ignore_eos": False}
    cases = [{}, {"n": 3}, {"max_tokens": 1}, ends_at_once, {**ends_at_once, "min_tokens": 2, "n": 2}]
    cases += [{"presence_penalty": 1}, {"prompt_logprobs": 2, "n": 2}, {"logprobs": None}]
    answers = [relay(network, prefill, decode, PROMPT[at:], **case) for at, case in enumerate(cases)]
    answers.append(relay(network, prefill, decode, [3], n=2))
    assert answers[3].tokens() == [EOS]
    assert decode.metric(metrics.PREFILL_TOKENS) == 0
    sent = sum(len(answer.tokens(index)) for answer in answers for index in range(answer.params.n))
    assert decode.metric(metrics.GENERATION_TOKENS) == sent
    for histogram in ("TIME_TO_FIRST_TOKEN", "LANDED_TO_FIRST_TOKEN", "LANDED_TO_SCHEDULABLE", "QUEUE_TIME"):
        assert decode.observations(getattr(metrics, histogram)) == len(answers)


@pytest.mark.parametrize(("early_t0", "before_the_forward", "first_delta"), [(True, [1], 1), (False, [0], 2)])
def test_early_t0_leaves_ahead_of_the_forward(network, early_t0, before_the_forward, first_delta):
    prefill, decode = pair(network, early_t0=early_t0)
    answer, seen, submit = park(prefill, decode), [], decode.worker.submit
    decode.worker.submit = lambda plan: seen.append(len(answer.tokens())) or submit(plan)
    network.land_all()
    decode.step()
    assert (seen, len(answer.deltas[0][0].token_ids)) == (before_the_forward, first_delta)


def test_blocks_that_decode_has_cached_are_not_fetched(network):
    prefill, decode = pair(network)
    for _ in range(2):
        relay(network, prefill, decode, max_tokens=1)
    assert (decode.metric(metrics.TRANSFER_BYTES), decode.metric(metrics.CACHED_TOKENS)) == (30 + 2, 28)


@pytest.mark.parametrize(
    ("warm", "lands", "cached"),
    [("prefill", True, 27), ("decode", True, 0), ("prefill", False, 0), ("prefill decode", False, 27)],
)
def test_cached_tokens_are_those_that_neither_server_computed(network, warm, lands, cached):
    rigs = dict(zip(("prefill", "decode"), pair(network), strict=True))
    for name in warm.split():
        rigs[name].run(PROMPT)
    answer = park(*rigs.values())
    (network.land if lands else network.fail)(answer.id)
    rigs["decode"].run_until_idle()
    assert answer.cached == cached


def test_a_resumed_request_loads_the_prompt_and_computes_only_what_was_sent(network):
    prefill, decode = pair(network, "pr")
    whole = relay(network, prefill, decode, n=3)
    relay(network, prefill, decode, n=3, resume=[whole.tokens(0)[:5], [], whole.tokens(2)])
    assert decode.metric(metrics.PREFILL_TOKENS) == 5


def test_a_silent_writers_blocks_stay_out_of_use_while_decode_recomputes(network):
    prefill, decode = pair(network)
    answer = park(prefill, decode)
    assert (decode.metric(metrics.WAITING_FOR_REMOTE_KVS), decode.metric(metrics.BLOCKS_USED)) == (1, 8)
    network.fail(answer.id, silently=True)
    while decode.step():
        network.scribble(answer.id)
    decode.check(answer)
    gauges = [
        decode.metric(slot) for slot in (metrics.QUARANTINED, metrics.BLOCKS_USED, metrics.FAILED_LOADS)
    ]
    assert gauges == [8, 0, 1]
    network.release(answer.id)
    decode.run_until_idle()
    decode.assert_empty()


@pytest.mark.parametrize("busy", [False, True])
def test_a_request_that_quarantine_leaves_no_room_for_fails_and_blocks_nobody(network, monkeypatch, busy):
    clock = [0.0]
    monkeypatch.setattr(core, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    prefill, decode = pair(network)[0], Rig(groups("p", blocks=12), connector=network.consumer)
    answer = park(prefill, decode)
    network.fail(answer.id, silently=True)
    decode.run([3, 4])
    assert not answer.done
    small = decode.add([3, 5]) if busy else None
    clock[0] += core._STARVATION_LIMIT_S
    decode.step()
    decode.step()
    [failure] = answer.deltas[0]
    assert "silent prefill" in failure.error and failure.retryable
    assert not (small and small.done)


def test_a_cancelled_load_is_no_failure(network):
    prefill, decode = pair(network)
    answer = park(prefill, decode)
    decode.abort(answer)
    decode.step()
    network.fail(answer.id)
    network.release(answer.id)
    decode.run_until_idle()
    decode.assert_empty()
    assert decode.metric(metrics.FAILED_LOADS) == 0


def test_an_abort_does_not_free_blocks_that_are_being_written(network):
    prefill, decode = pair(network)
    decode.abort(park(prefill, decode))
    decode.run_until_idle()
    assert (decode.metric(metrics.WAITING_FOR_REMOTE_KVS), decode.metric(metrics.BLOCKS_USED)) == (0, 8)
    network.land_all()
    decode.run_until_idle()
    decode.assert_empty()


def test_an_abort_in_decodes_queue_releases_prefill(network):
    prefill, decode = pair(network, max_num_seqs=1)
    decode.add([3], max_tokens=50)
    decode.step()
    decode.abort(park(prefill, decode))
    assert prefill.metric(metrics.HOLDS) == 1 and not network.loads
    decode.step()
    prefill.run_until_idle()
    prefill.assert_empty()


def test_a_ticket_that_nobody_read_is_released(network):
    prefill, _ = pair(network)
    leg = prefill_leg(prefill, PROMPT, n=2)
    prefill.run_until_idle()
    assert prefill.metric(metrics.BLOCKS_USED) == 10
    prefill.abort(leg)
    prefill.run_until_idle()
    prefill.assert_empty()


@pytest.mark.parametrize("more", [{"n": 2}, {"logprobs": 3}, {"prompt_logprobs": 1}])
def test_a_ticket_that_does_not_answer_the_request_is_declined(network, more):
    prefill, decode = pair(network)
    leg = prefill_leg(prefill, PROMPT)
    prefill.run_until_idle()
    decode.run(PROMPT, transfer=leg.ticket, **more)
    assert not network.holds and decode.metric(metrics.PREFILL_TOKENS) >= 30


def test_a_nan_in_prefill_gives_no_ticket(network):
    prefill, _ = pair(network)
    leg = prefill_leg(prefill, [*PROMPT, POISON], n=2)
    prefill.run_until_idle()
    assert (leg.reason(0), leg.reason(1), leg.ticket) == ("error", "error", None)
    prefill.assert_empty()


def test_the_wrong_role_and_a_bad_ticket_are_refused(network):
    prefill, decode = pair(network)
    imports = {"do_remote_prefill": True}
    for rig, asked in [(prefill, imports), (decode, EXPORT), (Rig(groups("p")), EXPORT), (decode, imports)]:
        answer = rig.add(PROMPT, transfer=asked)
        rig.run_until_idle()
        assert answer.reply.refusal[0] == "kv_transfer_params" and not answer.deltas[0]
        rig.assert_empty()


def misbehave(network, luck):
    """Deliver, delay, lose or repeat the outcome of one load."""
    key, roll = luck.choice(sorted(network.loads)), luck.random()
    network.scribble(key)
    if roll < 0.3:
        network.land(key)
        if luck.random() < 0.3:
            network.consumer.post(
                luck.choice([Landed(key, time.monotonic()), LoadFailed(key, "")]), Released(key)
            )
    elif roll < 0.38:
        network.fail(key, silently=luck.random() < 0.5)
    elif roll < 0.42:
        network.expire(network.claims[key])


@pytest.mark.parametrize("seed", range(24))
def test_faults_end_with_right_answers_and_no_block_in_use(network, seed):
    luck = random.Random(seed)
    kinds = luck.choice(["p", "w", "r", "pw", "pr", "pwr"])
    prefill = Rig(groups(kinds, 24, luck.choice([3, 4])), connector=network.producer, **luck.choice(FLIGHTS))
    decode = Rig(
        groups(kinds, luck.choice([14, 40])),
        connector=network.consumer,
        proposer=luck.choice([None, NgramProposer()]),
        early_t0=luck.random() < 0.5,
        fresh_wait_s=luck.choice([0, 1e-5]),
        **luck.choice(FLIGHTS),
    )
    collect = decode.worker.collect

    def collect_after_input():
        """Commands and events also arrive while a plan is running."""
        if luck.random() < 0.5:
            arrive()
            decode.loop.take_input_mid_step()
        return collect()

    def arrive():
        for leg, params in [entry for entry in legs if entry[0].done]:
            legs.remove((leg, params))
            if not leg.aborted:
                decode.add(leg.prompt, transfer=leg.ticket, **params)
        rig = luck.choice([prefill, decode])
        if luck.random() < 0.05 and (live := [answer for answer in rig.answers.values() if not answer.done]):
            rig.abort(luck.choice(live), luck.choice([None, 0]) if rig is decode else None)
        if network.loads:
            misbehave(network, luck)

    decode.worker.collect, legs = collect_after_input, []
    for tick in range(2000):
        if tick < 200 and luck.random() < 0.2:
            prompt = [*PROMPT[: luck.randrange(30)], luck.randrange(9)]
            params = {"n": luck.choice([1, 1, 3]), "max_tokens": luck.choice([1, 4, 20])}
            params |= {"stop_token_ids": luck.choice([[], [5]]), "min_tokens": luck.randrange(2)}
            legs.append((prefill_leg(prefill, prompt, **params), params))
        arrive()
        busy = [prefill.step(), decode.step()]
        unheard = network.producer.events + network.consumer.events
        if tick >= 200 and not (any(busy) or legs or network.loads or unheard):
            break
    assert len(decode.answers) > 15
    for answer in decode.answers.values():
        decode.check(answer)
    for rig in (prefill, decode):
        rig.assert_empty()


def test_prefill_answers_its_own_client_by_its_own_min_tokens(network):
    prefill, _ = pair(network)
    leg = prefill_leg(prefill, PROMPT, logit_bias={EOS: 9}, ignore_eos=False)
    prefill.run_until_idle()
    [both] = network.holds[leg.id][2].first_tokens
    assert leg.tokens() == [both.masked.token] == expected(prefill.info.groups, PROMPT, leg.params, 0)[0]
    assert both.allowed.token == EOS
