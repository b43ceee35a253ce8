"""When a decode server starts loads, takes landings and builds plans. The clock here is simulated."""

import heapq
import itertools
import logging
import random
import socket
import threading

import pytest

from atomlike.engine import core, fresh_poll, loop, transfers
from atomlike.engine.forecasts import LoadForecast
from atomlike.engine.input_thread import InputThread
from atomlike.protocol import metrics
from tests.engine import network as networks
from tests.engine import rig as rigs
from tests.engine.rig import Rig
from tests.engine.simulation import groups

STEP_MS = 20
PROMPT = list(range(3, 12))


class Timeline:
    """A decode server with one long stream. Its device takes `step_ms` for a plan, and a load `load_ms`."""

    def __init__(self, monkeypatch, network, load_ms, wait_ms=0, depth=1, **settings):
        self.now_ms, self.step_ms, self.load_ms = 0.0, STEP_MS, load_ms
        self.idle_ms = 0.0  # of the device
        self._events, self._order, self._plan_ends = [], itertools.count(), []
        self._network = network
        for module in (core, fresh_poll, loop, transfers, networks, rigs):
            monkeypatch.setattr(module, "time", self)
        self._prefill = Rig(groups("w"), connector=network.producer)
        self.rig = rig = Rig(
            groups("w"), connector=network.consumer, depth=depth, fresh_wait_s=wait_ms / 1000, **settings
        )
        rig.wait, rig.audit = self._wait, lambda: None
        self._worker_submit, self._worker_collect = rig.worker.submit, rig.worker.collect
        rig.worker.submit, rig.worker.collect = self._submit, self._collect
        monkeypatch.setattr(network.consumer, "load", self._load)
        self.stream = rig.add([3], max_tokens=4000)
        self.run(3 * STEP_MS)

    def monotonic(self):
        return self.now_ms / 1000

    def request(self, after_ms):
        ticket = self._prefill.run(PROMPT, transfer={"do_remote_decode": True}, max_tokens=1).ticket
        self._at(self.now_ms + after_ms, lambda: self.rig.add(PROMPT, transfer=ticket, max_tokens=3))

    def run(self, ms):
        end = self.now_ms + ms
        while self.now_ms < end:
            self.rig.step()

    def serve(self, count, seed=0):
        """Requests that come one at a time, at any point of a step. Only these are in the metrics after."""
        self.rig.core.stats.values[metrics.DEADLINE + 1 :] = type(self.rig.core.stats)().values[2:]
        self.idle_ms, luck = 0.0, random.Random(seed)
        # Arrivals are spread evenly over a step, so that two runs differ by their policy and not by luck.
        for part in luck.sample(range(count), count):
            self.request((part + 0.5) / count * STEP_MS)
            self.run(self.load_ms + 6 * STEP_MS)
        for answer in list(self.rig.answers.values())[1:]:
            self.rig.check(answer)
        return self

    def mean_ms(self, name):
        slot = getattr(metrics, name)
        return 1000 * self.rig.metric(slot + metrics.HISTOGRAM_SLOTS - 1) / self.rig.observations(slot)

    @property
    def blocked_ms(self):
        return 1000 * self.rig.metric(metrics.FRESH_BLOCKED)

    def _at(self, ms, action):
        heapq.heappush(self._events, (ms, next(self._order), action))

    def _advance(self, end_ms):
        """Move on to the next event and return True, or else to `end_ms`."""
        if self._events and self._events[0][0] <= end_ms:
            ms, _, action = heapq.heappop(self._events)
            self.now_ms = max(self.now_ms, ms)
            action()
            return True
        self.now_ms = max(self.now_ms, end_ms)
        return False

    def _wait(self, timeout_s, *_descriptors):
        if timeout_s:
            self._advance(self.now_ms + 1000 * timeout_s)

    def _load(self, key, spans):
        networks.End.load(self._network.consumer, key, spans)
        self._at(self.now_ms + self.load_ms, lambda: self._network.land(key))

    def _submit(self, plan):
        free_at = getattr(self, "_free_at", self.now_ms)
        self.idle_ms += max(self.now_ms - free_at, 0)
        self._free_at = max(self.now_ms, free_at) + self.step_ms
        self._plan_ends.append(self._free_at)
        self._worker_submit(plan)

    def _collect(self):
        end_ms = self._plan_ends.pop(0)
        while self._advance(end_ms):
            self.rig.loop.take_input_mid_step()
        return self._worker_collect()


@pytest.fixture
def timeline(monkeypatch, network):
    """Its first requests teach it how long a load takes."""
    return lambda *args, **settings: Timeline(monkeypatch, network, *args, **settings).serve(2)


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("load_ms", [0.7, 7, 33])
def test_the_fresh_poll_never_makes_a_request_later(timeline, load_ms, depth):
    names = ("LANDED_TO_SCHEDULABLE", "LANDED_TO_SCHEDULED", "TIME_TO_FIRST_TOKEN")
    without = timeline(load_ms, 0, depth).serve(20)
    for wait_ms in (1, 5, 40):
        fresh = timeline(load_ms, wait_ms, depth).serve(20)
        for name in names:
            assert fresh.mean_ms(name) <= without.mean_ms(name) + 1e-6, (wait_ms, name)
        assert fresh.mean_ms("LANDED_TO_SCHEDULABLE") < without.mean_ms("LANDED_TO_SCHEDULABLE") / 2
        assert fresh.blocked_ms <= 20 * min(wait_ms, load_ms, STEP_MS)


@pytest.mark.parametrize("wait_ms", [0, 5])
def test_a_load_starts_when_its_request_arrives(timeline, wait_ms):
    assert timeline(7, wait_ms).serve(10).mean_ms("QUEUE_TIME") == pytest.approx(0)


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("wait_ms", [0, 5])
def test_early_t0_leaves_as_the_kv_lands(timeline, wait_ms, depth):
    served = timeline(7, wait_ms, depth, early_t0=True).serve(10)
    assert served.mean_ms("TIME_TO_FIRST_TOKEN") == served.mean_ms("LOAD_TIME") == pytest.approx(7)


@pytest.mark.parametrize(
    ("load_ms", "wait_ms", "blocked_ms", "to_scheduled_ms"),
    [
        (7, 5, 4, 0),  # it lands 4 ms after the running step's end
        (9, 5, 0, 14),  # a wait would just miss it
        (33, 40, 10, 0),  # a whole step fits before the wait
    ],
)
def test_it_waits_only_for_a_landing_that_is_near(timeline, load_ms, wait_ms, blocked_ms, to_scheduled_ms):
    line = timeline(load_ms, wait_ms).serve(0)
    line.request(STEP_MS - 3)
    line.run(6 * STEP_MS)
    assert (line.blocked_ms, line.mean_ms("LANDED_TO_SCHEDULED")) == pytest.approx(
        (blocked_ms, to_scheduled_ms)
    )
    assert line.rig.metric(metrics.FRESH_LANDINGS) == 1


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("wait_ms", [5, 40])
def test_a_load_that_stalls_holds_up_one_step_only(timeline, wait_ms, depth):
    line = timeline(7, wait_ms, depth).serve(0)
    line.load_ms = 10_000
    line.request(STEP_MS - 7 + 1 - (4 if depth == 2 else 0))
    line.run(30 * STEP_MS)
    assert 0 < line.blocked_ms <= min(wait_ms, STEP_MS + 1) + 1e-6


def test_a_request_that_has_landed_does_not_wait_for_another(timeline):
    line = timeline(7, 40).serve(0)
    line.request(1)
    line.request(STEP_MS - 3)
    line.run(STEP_MS + 1)
    assert line.blocked_ms == 0


def test_nothing_waits_for_a_cancelled_load(timeline):
    line = timeline(7, 40).serve(0)
    line.request(STEP_MS - 3)
    line._at(line.now_ms + STEP_MS - 2, lambda: line.rig.abort(line.rig.answers[max(line.rig.answers)]))
    line.run(3 * STEP_MS)
    assert line.blocked_ms == 0


def test_an_overlapped_plan_is_built_late_and_still_in_time(timeline):
    without, fresh = (timeline(2, wait_ms, 2).serve(20) for wait_ms in (0, 1))
    assert fresh.mean_ms("TIME_TO_FIRST_TOKEN") < without.mean_ms("TIME_TO_FIRST_TOKEN") - 0.7 * STEP_MS
    assert fresh.idle_ms == without.idle_ms == 0


def test_building_late_soon_stops_costing_when_steps_get_shorter(timeline):
    line = timeline(2, 1, 2).serve(0)
    line.step_ms = STEP_MS / 2
    line.run(10 * STEP_MS)
    assert line.idle_ms < STEP_MS
    line.idle_ms = 0
    line.run(10 * STEP_MS)
    assert line.idle_ms == 0


def test_the_fresh_poll_logs_its_totals(timeline, monkeypatch, caplog):
    line = timeline(7, 5)
    monkeypatch.setattr(fresh_poll, "_LOG_EVERY_S", 0)
    line.run(1)
    line.request(STEP_MS - 3)
    with caplog.at_level(logging.INFO, "atomlike"):
        line.run(2 * STEP_MS)
    assert "1 landings, 4.0 ms blocked" in caplog.text


def test_a_load_forecast_forgets_the_pairing_and_allows_for_size():
    forecast = LoadForecast()
    assert forecast.predict(10) == float("inf")
    for seconds in (3.0, 0.004, 0.005):
        forecast.record(10, seconds)
    assert [forecast.predict(size) for size in (1, 10, 100)] == pytest.approx([0.005, 0.005, 0.05])


def test_the_input_thread_runs_only_during_a_call_and_passes_on_its_error():
    reader, writer = socket.socketpair()
    taken = threading.Semaphore(0)

    def take_input():
        message = reader.recv(1)
        taken.release()
        if message == b"!":
            raise MemoryError

    with reader, writer:
        thread = InputThread([reader.fileno()], take_input)
        writer.send(b".")
        assert not taken.acquire(timeout=0.05)
        assert thread.call(taken.acquire, True, 60)
        writer.send(b"!")
        with pytest.raises(MemoryError):
            thread.call(taken.acquire, True, 60)
