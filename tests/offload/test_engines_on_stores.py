"""Engines over the real LMCache and Mooncake Store. A cold answer is the oracle, bit for bit."""

import contextlib
import itertools
import signal

import psutil
import pytest

from atomlike.config import KVOffloadConfig
from atomlike.kv_transfer.offload.tiers.mooncake_store import MooncakeStoreTier
from tests.offload.test_engines import (
    HIT,
    PROMPT,
    TP,
    ask,
    complete,
    empty_the_pool,
    engine,
    metric,
    offload,
    serve,
)
from tests.offload.test_lmcache import need_lmcache
from tests.offload.test_mooncake_store import connected
from tests.support import pd
from tests.support.checkpoints import tiny
from tests.support.mooncake import Master
from tests.support.network import only_loopback
from tests.support.processes import gone, wait_until
from tests.support.tiers import tiered

pytestmark = pytest.mark.slow

LAYOUTS = {"llama": {}, "kimi_k3": {}, "llama-tp": TP, "kimi_k3-tp": TP}


@pytest.fixture(autouse=True)
def _isolated():
    with only_loopback():
        yield


@pytest.fixture
def master():
    with Master() as running:
        yield running


def start(name, tiers):
    return engine(tiny(name.partition("-")[0]), tiers, **LAYOUTS[name])


def in_lmcache(**settings):
    need_lmcache()
    given = {f"lmcache.{name}": value for name, value in settings.items()}
    return {"kv_connector": "lmcache_offload", "kv_role": "offload", "min_load_tokens": 0, **given}


def in_store(master, lent_gib=0):
    return offload(mooncake_master=master.address, mooncake_gib=lent_gib)


def clients():
    """The processes of the store's clients that this test's engines have started."""
    family = psutil.Process().children(recursive=True)
    return [each for each in family if each.status() != "zombie" and "store_client" in str(each.cmdline())]


def comes_back(llm, salt, wanted):
    """The answer must be right whether or not it is a hit."""
    empty_the_pool(llm)
    answer, cached = ask(llm, salt=salt)
    assert answer == wanted
    return cached


def save(llm, tier):
    """Answer the prompt, wait until the tier has been given a whole hit, and return the answer."""
    wanted, cached = ask(llm)
    assert cached == 0
    wait_until(lambda: comes_back(llm, None, wanted) == HIT, "a hit")  # It may come from writes that wait.
    loaded = metric(llm, "kv_tier_loaded_bytes_total", tier)
    wait_until(lambda: metric(llm, "kv_tier_saved_bytes_total", tier) >= loaded > 0, "the writes")
    return wanted


def share(saver, loader, salt):
    """Wait until one engine gets a whole hit from what another has saved, and return the answer."""
    wanted, _ = ask(saver, salt=salt)

    def is_shared():
        comes_back(saver, salt, wanted)  # It drops its saves until its client has connected.
        return comes_back(loader, salt, wanted) == HIT

    wait_until(is_shared, "a hit from the store")
    return wanted


@pytest.mark.parametrize("where", tiered(["memory", "disk"], ["disk"]))
@pytest.mark.parametrize("name", tiered(LAYOUTS, ["kimi_k3"]))
def test_a_prompt_comes_back_from_lmcache(name, where, tmp_path, monkeypatch):
    monkeypatch.setenv("LMCACHE_MAX_LOCAL_CPU_SIZE", "0.05")
    disk = {"local_cpu": False, "local_disk": str(tmp_path), "max_local_disk_size": 0.1}
    with start(name, in_lmcache(**disk if where == "disk" else {})) as llm:
        wanted = save(llm, "lmcache")
        assert comes_back(llm, None, wanted) == HIT
        assert metric(llm, "kv_tier_used_bytes", "lmcache") > 0
        assert metric(llm, "kv_tier_errors_total", "lmcache") == 0
        if where == "disk":
            for file in tmp_path.rglob("*.pt"):
                file.write_bytes(b"damaged")
            assert comes_back(llm, None, wanted) < HIT
            assert metric(llm, "kv_tier_errors_total", "lmcache") > 0
    assert list(tmp_path.iterdir()) == []


@pytest.mark.exhaustive
def test_lmcaches_remote_tier_outlives_a_restart(tmp_path):
    tiers = in_lmcache(max_local_cpu_size=0.05, local_cpu=False, remote_url=f"fs://localhost:0{tmp_path}")
    with start("kimi_k3", tiers) as llm:
        wanted = save(llm, "lmcache")
    with start("kimi_k3", tiers) as llm:
        assert ask(llm) == (wanted, HIT)


@pytest.mark.parametrize("name", tiered(LAYOUTS, ["kimi_k3-tp"]))
def test_the_store_outlives_a_restart_while_its_lender_runs(name, master):
    lender = MooncakeStoreTier(KVOffloadConfig(mooncake_master=master.address), 64 << 20)
    with contextlib.closing(lender):
        connected(lender)
        with start(name, in_store(master)) as llm:
            wanted = save(llm, "mooncake")
        with start(name, in_store(master) | {"save": False}) as llm:
            wait_until(lambda: comes_back(llm, None, wanted) == HIT, "a hit from the store")


@contextlib.contextmanager
def pair(master):
    """An engine that lends memory and saves, its client's process, and an engine that only loads."""
    with start("llama", in_store(master, 0.05)) as saver:
        (lender,) = clients()
        with start("llama", in_store(master) | {"save": False}) as loader:
            yield saver, lender, loader


def test_another_servers_saves_are_hits_until_its_memory_or_the_master_is_gone(master):
    with pair(master) as (saver, lender, loader):
        wanted = share(saver, loader, "first")
        lender.kill()
        gone([lender])
        assert comes_back(loader, "first", wanted) == 0
        master.process.kill()
        master.process.wait()
        assert comes_back(loader, "first", wanted) == 0
        assert comes_back(saver, "second", wanted) == 0
        started = clients()
    gone(started)


@pytest.mark.exhaustive
@pytest.mark.parametrize("fault", ["frozen master", "frozen lender", "restarted master"])
def test_a_store_that_fails_costs_only_hits_and_is_used_again(master, fault):
    with pair(master) as (saver, lender, loader):
        wanted = share(saver, loader, "before")
        victim = lender if "lender" in fault else psutil.Process(master.process.pid)
        victim.send_signal(signal.SIGSTOP if "frozen" in fault else signal.SIGKILL)
        assert comes_back(loader, "before", wanted) == 0
        assert comes_back(saver, "during", wanted) == 0
        with contextlib.ExitStack() as stack:
            if "frozen" in fault:
                victim.resume()
            else:
                master.process.wait()
                stack.enter_context(master)
            salts = map(str, itertools.count())

            def is_shared():
                salt = next(salts)
                comes_back(saver, salt, wanted)
                return any(comes_back(loader, salt, wanted) == HIT for _ in range(3))

            wait_until(is_shared, "the store to be used again", timeout=120)


@pytest.mark.exhaustive
def test_the_store_serves_a_prefill_that_sends_its_kv_over_mooncake_too(master):
    transfer = {"kv_connector": "mooncake", "protocol": "tcp"}
    prefill = serve(transfer | {"kv_role": "kv_producer"}, in_store(master, 0.05))
    decode = serve(transfer | {"kv_role": "kv_consumer"}, in_store(master))
    with (
        pd.running(prefill, decode, other := serve(in_store(master))),
        pd.router([prefill], [decode]) as front,
    ):
        wanted, _ = complete(other)
        family = other.family()
        other.process.send_signal(signal.SIGTERM)  # A clean stop finishes the writes.
        gone(family)
        assert complete(front)[0] == wanted
        assert prefill.metric("prefill_tokens_computed_total") == len(PROMPT) - HIT
        assert decode.metric("prefill_tokens_computed_total") == 0
