"""`EngineClient` against a real engine process, which runs the simulated worker."""

import asyncio
import contextlib
import functools
import random
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from msgspec.structs import replace
from prometheus_client.parser import text_string_to_metric_families

from atomlike.config import make_config
from atomlike.errors import ConfigError, EngineError, RequestError
from atomlike.frontend import engine_client as client_module
from atomlike.frontend import engine_process, routing
from atomlike.frontend.engine_client import EngineClient
from atomlike.frontend.output_budget import MAX_REQUEST_BYTES, OutputAccount
from atomlike.protocol.engine_messages import EngineCoreOutput, EngineCoreRequest
from atomlike.protocol.sampling import SamplingParams
from tests.engine.simulation import expected, pack
from tests.engine.toy_engine import CRASH, HANG
from tests.support.processes import environment, wait_until

TOY = "tests.engine.toy_engine"
FOREVER = 900_000


@pytest.fixture(autouse=True)
def toy(monkeypatch):
    monkeypatch.setattr(engine_process, "ENGINE_MODULE", TOY)


def in_a_loop(test):
    @functools.wraps(test)
    def run(*args, **fixtures):
        asyncio.run(asyncio.wait_for(test(*args, **fixtures), 120))

    return run


@contextlib.asynccontextmanager
async def engine(replicas=1, **quirks):
    config = make_config(model="toy", hf_overrides=quirks, data_parallel_size=replicas)
    client = await EngineClient.start(config)
    try:
        yield client
    finally:
        await client.close()
    for each in client._replicas:
        assert each._process.poll() is not None and not each._directory.exists()


def request(prompt=(3, 4), transfer=None, **params):
    params = SamplingParams(**{"max_tokens": 8, "seed": 1, "ignore_eos": True, **params})
    return EngineCoreRequest(prompt=pack(prompt), params=params, kv_transfer_params=transfer)


async def next_deltas(collector):
    while collector.open and not collector.unread:
        await collector.wait()
    return list(collector.take())


async def read(collector):
    deltas = []
    while collector.open or collector.unread:
        deltas += await next_deltas(collector)
    return deltas


def scrape(client):
    families = text_string_to_metric_families(client.metrics())
    samples = [sample for family in families for sample in family.samples]
    return {
        s.name.removeprefix("atomlike:") + "".join(f"/{v}" for v in s.labels.values()): s.value
        for s in samples
    }


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


def is_empty(client):
    values = scrape(client)
    return not (values["kv_cache_blocks_used"] or values["requests_running"] or client._open)


async def status_of(awaitable):
    with pytest.raises(RequestError) as refusal:
        await awaitable
    return refusal.value.status


@in_a_loop
async def test_a_reader_that_falls_behind_gets_every_token_once_and_is_warned_about(caplog):
    async with engine() as client:
        before = scrape(client)
        asked = request(n=2, max_tokens=500, logprobs=1)
        collector = await client.submit(asked)
        await until(lambda: not collector.open)
        deltas = await next_deltas(collector)
        assert len(deltas) == 2 and not collector.take()
        for index, delta in enumerate(deltas):
            tokens, logprobs, reason, _ = expected(client.info.groups, [3, 4], asked.params, index)
            assert (delta.index, delta.token_ids, delta.logprobs) == (index, tokens, logprobs)
            assert (delta.finish_reason, delta.cached_tokens) == (reason, 0)
        after = scrape(client)
        assert after.keys() == before.keys() and is_empty(client)
        assert after["generation_tokens_total"] == 1000
        assert after["stream_deltas_merged_total"] == after["inter_token_latency_seconds_count"] == 998
        assert caplog.text.count("back-pressure") == 1


@in_a_loop
async def test_abort_and_stop_end_choices_and_free_everything():
    async with engine(pause_s=0.001) as client:
        collector = await client.submit(request(n=3, max_tokens=FOREVER))
        await next_deltas(collector)
        collector.stop(0)
        collector.abort(1)
        ends = [(d.index, d.finish_reason) for _ in range(5) for d in await next_deltas(collector)]
        assert [end for end in ends if end != (2, None)] == [(1, "abort")]
        reader = asyncio.ensure_future(read(collector))
        await asyncio.sleep(0.01)
        collector.abort()
        collector.abort()
        assert [delta.finish_reason for delta in await reader if delta.finish_reason] == ["abort"]
        await until(lambda: is_empty(client))

        # A request that the engine refuses, or whose caller leaves before the answer, harms no other.
        assert await status_of(client.submit(request(transfer={"do_remote_decode": True}))) == 400
        cancelled = asyncio.ensure_future(client.submit(request(transfer={"x": 1}, max_tokens=FOREVER)))
        await asyncio.sleep(0)
        cancelled.cancel()
        assert (await read(await client.submit(request())))[-1].finish_reason == "length"
        await until(lambda: is_empty(client))


@in_a_loop
async def test_a_full_queue_refuses_and_a_drain_finishes_what_it_can(monkeypatch):
    monkeypatch.setattr(client_module, "MAX_WAITING", 2)
    async with engine(pause_s=0.001) as client:
        short = await client.submit(request(max_tokens=20))
        long = await client.submit(request(n=9, max_tokens=FOREVER))
        assert await status_of(client.submit(request())) == 429
        (await client.submit(request(), limited=False)).abort()
        draining = asyncio.ensure_future(client.drain(100))
        await asyncio.sleep(0)
        assert await status_of(client.submit(request())) == 503 and "shutting down" in client.health()
        assert (await read(short))[-1].finish_reason == "length" and not draining.done()
        await client.drain(0)
        assert [delta.finish_reason for delta in await read(long)] == ["error"] * 9
        await draining


@in_a_loop
async def test_replicas_get_work_by_load_and_one_death_ends_them_all():
    async with engine(replicas=2, pause_s=0.001) as client:
        heavy = await client.submit(request(n=4, max_tokens=FOREVER))
        for _ in range(3):
            await read(await client.submit(request()))
        values = scrape(client)
        assert [values[name] for name in ("requests_total/0", "requests_total/1")] == [1, 3]
        assert values["kv_cache_blocks_total"] == 128
        assert await status_of(client.stop_profile()) == 400
        await client.start_profile()
        assert len(set(await client.stop_profile())) == 2
        client._replicas[1]._process.kill()
        assert "killed by signal 9" in await client.wait_dead()
        assert all("signal 9" in delta.error for delta in (await read(heavy))[-4:])
        assert "signal 9" in client.health() and await status_of(client.submit(request())) == 503


@in_a_loop
async def test_a_conversation_returns_to_the_replica_that_has_its_prefix():
    rng = random.Random(0)
    async with engine(replicas=2, pause_s=0.001) as client:

        async def turn(prompt, salt="", **options):
            """Return the replica that ran the prompt, and its cached tokens."""
            before = scrape(client)["requests_total/1"]
            asked = replace(request(prompt, max_tokens=1), cache_salt=salt)
            [delta] = await read(await client.submit(asked, **options))
            return scrape(client)["requests_total/1"] - before, delta.cached_tokens

        first, second = (rng.choices(range(3, 20), k=20) for _ in range(2))
        assert [await turn(first), await turn(second)] == [(0, 0), (1, 0)]
        for home, conversation in [(1, second), (1, second), (0, first), (0, first)]:
            conversation += [5, 6]
            replica, cached = await turn(conversation)
            assert replica == home and cached >= 16
        assert await turn(first, salt="another tenant") == (1, 0)

        busy = await client.submit(request(n=routing.AFFINITY_SLACK + 1, max_tokens=FOREVER), rank=1)
        assert await turn(second) == (0, 0)
        assert (await turn(first, rank=1))[0] == 1
        busy.abort()
        for rank in (-1, 2, True, "0"):
            assert await status_of(client.submit(request(), rank=rank)) == 400


def test_a_million_tokens_have_few_hashes_which_tell_conversations_apart():
    def hashes(prompt):
        return set(routing.prefix_hashes(prompt, "", client_module._PREFIX_RESOLUTION))

    assert len(hashes(bytes(4 << 20))) < 600
    shared, own = bytes(40_000), b"a" * 1300
    assert hashes(shared + own) & hashes(shared + own * 2) > hashes(shared + own) & hashes(shared * 2)


@in_a_loop
async def test_an_error_in_the_reader_fails_one_request_or_else_the_engine(monkeypatch):
    def no_memory(*_):
        raise MemoryError

    async with engine(pause_s=0.001) as client:
        with monkeypatch.context() as patch:
            patch.setattr(EngineCoreOutput, "merge", no_memory)
            unread = await client.submit(request(max_tokens=FOREVER))
            await until(lambda: not unread.open)
        assert "MemoryError" in str(unread.error) and client.health() is None
        await until(lambda: is_empty(client))

        running = await client.submit(request(max_tokens=FOREVER))
        monkeypatch.setattr(client._replicas[0]._child, "_decode", no_memory)
        assert "MemoryError" in await client.wait_dead() and "MemoryError" in client.health()
        assert (await read(running))[-1].finish_reason == "error"


@in_a_loop
async def test_a_request_that_is_ended_for_its_size_stops_waiting_for_the_engines_answer():
    async with engine() as client:
        account, process = OutputAccount(client.output_budget), client._replicas[0]._process
        process.send_signal(signal.SIGSTOP)
        try:
            waiting = asyncio.ensure_future(client.submit(request(transfer={"x": 1}), account=account))
            await asyncio.sleep(0)
            account.add(MAX_REQUEST_BYTES + 1)
            assert (await waiting).error.status == 400
        finally:
            process.send_signal(signal.SIGCONT)


@in_a_loop
async def test_a_crash_in_a_step_reaches_the_readers_with_its_cause():
    async with engine() as client:
        [delta] = await read(await client.submit(request(CRASH)))
        assert delta.finish_reason == "error" and "MemoryError: the card is full" in delta.error


@pytest.mark.slow
@in_a_loop
async def test_health_fails_without_progress_but_not_when_idle_or_busy(monkeypatch):
    async with engine(patience_s=3, pause_s=0.05) as client:
        process = psutil.Process(client._replicas[0]._process.pid)
        switches = process.num_ctx_switches().voluntary
        await asyncio.sleep(3.5)
        assert client.health() is None and process.num_ctx_switches().voluntary - switches < 30
        await read(await client.submit(request(max_tokens=70)))
        assert client.health() is None
        monkeypatch.setattr(engine_process, "_SILENCE_S", 1.5)
        process.suspend()
        await until(lambda: "has not run" in (client.health() or ""))
        process.resume()
        await until(lambda: client.health() is None)
        await client.submit(request(HANG))
        await until(lambda: "no progress" in (client.health() or ""))


@in_a_loop
async def test_start_up_failures_reach_the_caller_and_leave_no_process():
    children = psutil.Process().children()
    with pytest.raises(ConfigError, match="shard 2 is missing"):
        async with engine(replicas=2, refuse=1, load_s=600):
            pass
    with pytest.raises(EngineError, match="exited with 7"):
        async with engine(exit=7):
            pass
    starting = asyncio.ensure_future(
        EngineClient.start(make_config(model="toy", hf_overrides={"load_s": 600}))
    )
    await asyncio.sleep(0.05)
    starting.cancel()
    await asyncio.wait([starting])
    assert psutil.Process().children() == children


SCRIPT = f"""
import asyncio, time
from atomlike.config import make_config
from atomlike.frontend import engine_client, engine_process
engine_process.ENGINE_MODULE = {TOY!r}
[engine] = asyncio.run(engine_client.EngineClient.start(make_config(model="toy")))._replicas
print(engine._process.pid, engine._directory, flush=True)
time.sleep(600)
"""


def test_a_script_needs_no_main_guard_and_its_engine_dies_with_it(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, tmp_path / "script.py"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment()) as parent:
        try:
            pid, directory = parent.stdout.readline().split()
            child = psutil.Process(int(pid))
            assert Path(directory).stat().st_mode & 0o777 == 0o700
        finally:
            parent.send_signal(signal.SIGKILL)

    def gone():
        with contextlib.suppress(psutil.NoSuchProcess):
            return child.status() == psutil.STATUS_ZOMBIE
        return True

    wait_until(gone, "the engine to exit")
    assert not Path(directory).exists()
