"""What the step loop saves to the offload tiers, and when it loads. The tiers are simulated."""

from collections import Counter, OrderedDict
from types import SimpleNamespace

import pytest

from atomlike.engine.offload import tier_index
from atomlike.engine.offload.load_costs import LoadCosts
from atomlike.protocol import metrics
from atomlike.protocol.engine_messages import ControlWorkers
from atomlike.protocol.worker_control import LoadCheckpoint, WorkerState
from tests.engine.rig import Rig
from tests.engine.simulation import POISON, groups
from tests.engine.store import Store
from tests.engine.test_shared_memory import text
from tests.engine.test_transfers import prefill_leg

PROMPT = text(0, 42)


class OffloadRig(Rig):
    def __init__(self, kinds="p", blocks=64, tiers=None, **settings):
        self.store = Store(**{"min_load_tokens": 0, **(tiers or {})})
        super().__init__(groups(kinds, blocks), store=self.store, **settings)

    def settle(self):
        self.run_until_idle()
        while self.store.calls:
            self.store.end_all()
            self.run_until_idle()

    def run(self, prompt, **params):
        answer = self.add(prompt, **params)
        self.settle()
        self.check(answer)
        return answer

    def run_and_evict(self, prompt, **params):
        answer = self.run(prompt, **params)
        self.core.reset_prefix_cache()
        return answer


@pytest.mark.parametrize("kinds", ["p", "w", "r", "pw", "pr", "pwr", "pcw"])
@pytest.mark.parametrize("n", [1, 3])
def test_an_evicted_prompt_is_loaded_and_prefill_goes_on_from_there(kinds, n):
    rig, hit = OffloadRig(kinds), 36 if "c" in kinds else 40
    assert rig.run_and_evict(PROMPT).cached == 0
    assert rig.run(PROMPT, n=n).cached == hit == rig.metric(metrics.TIER_TOKENS)
    assert rig.metric(metrics.PREFILL_TOKENS) == 2 * len(PROMPT) - hit + n - 1
    rig.assert_empty()


@pytest.mark.parametrize("kinds", ["p", "pw", "pr"])
@pytest.mark.parametrize("speculation", [{}, {"method": "mtp"}])
def test_a_conversations_next_turn_resumes_after_the_reply(kinds, speculation):
    rig = OffloadRig(kinds, speculation=speculation)
    reply = rig.run_and_evict(PROMPT, max_tokens=20).tokens()
    assert rig.run([*PROMPT, *reply, 9, 9, 9]).cached == 60


@pytest.mark.parametrize("kinds", ["pw", "pr"])
def test_windows_and_states_are_saved_only_at_checkpoints_and_one_is_where_prompts_diverge(kinds):
    rig = OffloadRig(kinds)
    rig.run_and_evict(PROMPT, max_tokens=30)
    assert Counter(group for group, _ in rig.store.saved) == {0: 17, 1: 4 if "w" in kinds else 2}
    assert rig.run_and_evict(PROMPT[:21] + text(1, 20)).cached == 0
    assert rig.run_and_evict(PROMPT[:21] + text(2, 20)).cached == 20


def test_only_the_blocks_above_the_pools_hit_are_loaded_and_none_is_saved_twice():
    rig = OffloadRig()
    rig.run_and_evict(PROMPT)
    rig.run(PROMPT[:17], max_tokens=1)
    rig.store.loaded.clear()
    assert rig.run(PROMPT).cached == 40
    assert len(rig.store.loaded) == 6
    assert max(Counter(rig.store.saved).values()) == 1


def test_a_long_prompt_is_saved_chunk_by_chunk():
    rig = OffloadRig(budget=16)
    rig.add(PROMPT)
    rig.step()
    rig.store.end_all()
    assert len(rig.store.saved) == 4


def test_a_full_tier_evicts_a_prompt_from_its_end():
    rig = OffloadRig(tiers={"host": 15})
    for prompt in (PROMPT, text(1, 42)):
        rig.run_and_evict(prompt, max_tokens=1)
    assert rig.run(PROMPT).cached == 20


def test_a_salt_keeps_its_blocks_apart():
    rig = OffloadRig()
    rig.run_and_evict(PROMPT, salt="ours")
    assert [rig.run_and_evict(PROMPT, salt=salt).cached for salt in ("", "theirs", "ours")] == [0, 0, 40]


def test_running_sequences_go_on_while_a_lookup_a_load_and_a_save_are_outstanding():
    rig = OffloadRig(tiers={"disk": 100})
    rig.run_and_evict(PROMPT)
    running, warm = rig.add([5, 6, 7], max_tokens=60), rig.add(PROMPT)
    for _ in range(2):  # the lookup, and then the load
        rig.store.end_all()
        for _ in range(10):
            rig.step()
    rig.run_until_idle()
    assert running.done and not warm.deltas[0] and rig.metric(metrics.WAITING_FOR_REMOTE_KVS) == 1
    rig.settle()
    rig.check(warm)
    assert warm.cached == 40


def test_a_load_starts_while_another_prompt_takes_the_whole_step():
    rig = OffloadRig(budget=8)
    rig.run_and_evict(PROMPT)
    rig.add(text(1, 64)), rig.add(PROMPT)
    rig.step()
    assert rig.metric(metrics.WAITING_FOR_REMOTE_KVS) == 1


def test_another_servers_saves_are_found_and_move_up_to_the_host_tier():
    tiers = {"disk": 100, "folder": OrderedDict()}
    first, second = OffloadRig("pr", tiers=tiers), OffloadRig("pr", tiers=tiers)
    first.run(PROMPT)
    assert second.run(PROMPT).cached == 40
    assert set(second.store.loaded) <= set(second.store.tiers["host"])


def test_a_prompt_that_the_pool_has_waits_for_no_lookup():
    rig = OffloadRig(tiers={"disk": 100})
    rig.run(PROMPT)
    again = rig.add(PROMPT)
    rig.run_until_idle()
    assert again.done and again.cached == 40


def test_a_lost_block_costs_only_the_tokens_from_there_and_is_saved_again():
    rig = OffloadRig()
    rig.run_and_evict(PROMPT)
    rig.store.lose(rig.store.saved[6])
    assert [rig.run_and_evict(PROMPT).cached for _ in range(2)] == [24, 40]
    assert rig.metric(metrics.FAILED_LOADS) == 1
    rig.assert_empty()


def test_a_store_whose_loads_always_fail_is_not_asked_for_ever():
    rig = OffloadRig()
    rig.run_and_evict(PROMPT)
    rig.store._load = lambda targets: "the test said so"
    assert rig.run(PROMPT).cached == 0
    assert rig.metric(metrics.FAILED_LOADS) == 2


def test_an_aborted_load_keeps_its_blocks_until_it_ends():
    rig = OffloadRig()
    rig.run_and_evict(PROMPT)
    answer = rig.add(PROMPT)
    rig.step()
    rig.abort(answer)
    rig.run_until_idle()
    assert rig.metric(metrics.BLOCKS_USED) == 10
    rig.settle()
    rig.assert_empty()


def test_nothing_is_preempted_for_blocks_that_a_save_is_about_to_free():
    rig = OffloadRig(blocks=12, budget=64)
    answers = [
        rig.add([5, 6, 7], max_tokens=20),
        rig.add([8, 9], max_tokens=20),
        rig.add(PROMPT[:29], max_tokens=1),
    ]
    rig.run_until_idle()
    assert not answers[0].done
    rig.settle()
    for answer in answers:
        rig.check(answer)
    assert rig.metric(metrics.PREEMPTIONS) == 0


def test_kv_that_led_to_a_nan_leaves_the_tiers():
    rig = OffloadRig()
    assert rig.run([*PROMPT, POISON]).reason() == "error"
    assert rig.store.saved and not rig.store.tiers["host"]
    assert rig.run(PROMPT).cached == 0 == rig.metric(metrics.FAILED_LOADS)


def test_new_weights_wait_for_the_saves_and_get_none_of_the_old_blocks():
    rig = OffloadRig()
    rig.add(PROMPT)
    rig.run_until_idle()
    assert rig.store.calls

    def control(command):
        assert not rig.store.calls
        return WorkerState(fingerprint="toy", weights_digest="new")

    rig.worker.control, rig.wait = control, lambda *_: rig.store.end_all()
    rig._commands.append(ControlWorkers(0, LoadCheckpoint("toy", None)))
    rig.step()
    assert rig.store.weights == ("toy", "new")
    assert rig.run(PROMPT).cached == 0 == rig.metric(metrics.FAILED_LOADS)


@pytest.mark.parametrize(
    ("tiers", "cached", "saves"),
    [
        ({"min_load_tokens": 40}, 40, True),
        ({"min_load_tokens": 41}, 0, True),
        ({"load": False}, 0, True),
        ({"save": False}, 0, False),
    ],
)
def test_the_settings_limit_loading_and_saving(tiers, cached, saves):
    rig = OffloadRig(tiers=tiers)
    rig.run_and_evict(PROMPT)
    assert (rig.run(PROMPT).cached, bool(rig.store.saved)) == (cached, saves)


def test_a_load_is_skipped_if_it_has_been_slower_than_computing():
    rig = OffloadRig(tiers={"min_load_tokens": None})
    rig.run_and_evict(PROMPT)
    assert rig.run_and_evict(PROMPT).cached == 40
    costs = rig.core.scheduler.tiers._costs
    costs.record_load("host", 40, 1e6)
    assert rig.run_and_evict(PROMPT).cached == 0
    costs.record_prefill(40, 1e8)
    assert rig.run_and_evict(PROMPT).cached == 40
    assert rig.metric(metrics.SKIPPED_LOADS) == 1


def test_a_slow_load_speaks_only_for_its_tier_and_size_and_not_for_ever():
    costs = LoadCosts()
    costs.record_prefill(1000, 1.0)
    costs.record_load("disk", 100, 0.2)
    assert costs.is_worth_loading("host", 100) and costs.is_worth_loading("disk", 10_000)
    for _ in range(14):
        assert not costs.is_worth_loading("disk", 100)
        costs.record_skip("disk", 100)
    assert costs.is_worth_loading("disk", 100)


def test_a_prefill_server_hands_over_what_it_has_loaded_and_decode_saves_it(network):
    prefill, decode = (OffloadRig("pwr", connector=end) for end in (network.producer, network.consumer))
    for cached in (0, 40):
        leg = prefill_leg(prefill, PROMPT)
        prefill.settle()
        answer = decode.add(PROMPT, transfer=leg.ticket)
        decode.settle()
        network.land_all()
        for rig in (decode, prefill):
            rig.settle()
            rig.assert_empty()
            rig.core.reset_prefix_cache()
        decode.check(answer)
        assert answer.cached == cached and not decode.store.loaded
    assert decode.run([*PROMPT, *answer.tokens(), 9]).cached == 48


def test_the_index_reports_each_change_once_and_bounds_the_shared_tiers(monkeypatch):
    changes = []
    observer = SimpleNamespace(on_tier_changed=lambda *change: changes.append(change))
    monkeypatch.setattr(tier_index, "_MAX_HASHES", 2)
    index = tier_index.TierIndex(["host", "mooncake"], 1, observer)
    index.update("host", 0, [b"a", b"b", b"c"], [b"x"])
    for stored in ([b"a", b"b"], [b"a"], [b"c"]):
        index.update("mooncake", 0, stored, [])
    assert changes == [
        ("host", 0, [b"a", b"b", b"c"], []),
        ("mooncake", 0, [b"a", b"b"], []),
        ("mooncake", 0, [b"c"], [b"b"]),
    ]


def test_a_load_is_timed_as_one_from_the_slowest_tier_that_it_reads():
    index = tier_index.TierIndex(["host", "disk", "mooncake"], 2, None)
    for tier, stored in {"host": [b"a"], "disk": [b"a", b"b"], "mooncake": [b"a", b"b", b"c"]}.items():
        for group in (0, 1):
            index.update(tier, group, stored, [])
    loads = [[b"a"], [b"a"]], [[b"a", b"b"], []], [[b"a", b"b"], [b"c"]]
    assert [index.slowest_tier(load) for load in loads] == ["host", "disk", "mooncake"]
