"""The policy `kv_aware` in a real router, before real servers that need API keys."""

import json

import numpy as np
import pybase64
import pytest

from tests.support import pd
from tests.support.checkpoints import tiny
from tests.support.processes import Service, run, wait_until

pytestmark = pytest.mark.slow

KEYS = ("--api-key", "first", "--api-key", "second")
ANY_PORT = "tcp://127.0.0.1:*"
POOL_BLOCKS = 64
TEXT = "the rain in the east is not at sea, " * 8


def events_flag(endpoint=ANY_PORT):
    config = {"enable_kv_cache_events": True, "endpoint": endpoint, "replay_endpoint": ANY_PORT}
    return "--kv-events-config", json.dumps(config)


def server(*flags, port=None):
    flags = *flags, *KEYS, *events_flag(), "--enable-admin-routes", "--num-kv-blocks", POOL_BLOCKS
    return Service("serve", tiny("llama"), "--threads", 1, "--block-size", 16, *flags, port=port)


def post(service, path, body, key="first"):
    status, reply = service.request(path, body, {"Authorization": f"Bearer {key}"})
    assert status == 200, f"{status} {reply!r}\n{service.log}"
    return reply


def token_counts(service, body, path, key):
    """The prompt's tokens, and how many of them were cached."""
    usage = json.loads(post(service, path, {"max_tokens": 1, **body}, key))["usage"]
    if path == "/v1/messages":
        return pd.prompt_tokens(usage), usage["cache_read_input_tokens"]
    return usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]


def cached(service, body, path="/v1/completions", key="first"):
    return token_counts(service, body, path, key)[1]


class Fleet:
    def __init__(self, plain, tiered, router):
        self.plain, self.tiered, self.router = plain, tiered, router

    def blocks(self, worker, medium="GPU"):
        return self.router.metric("router_kv_blocks", worker=worker.url, medium=medium)

    def empty_pools(self):
        post(self.router, "/reset_prefix_cache", {})
        wait_until(lambda: not self.router.metric("router_kv_blocks", medium="GPU"), "the pools to be empty")

    def warm(self, worker, body, path="/v1/completions", key="first"):
        """Send a request past the router, and wait until its events have come."""
        before = self.blocks(worker)
        num_tokens, num_cached = token_counts(worker, body, path, key)
        assert num_cached == 0
        wait_until(
            lambda: self.blocks(worker) == before + num_tokens // 16, "the router to hear of the blocks"
        )


@pytest.fixture(scope="module")
def started():
    offload = {"kv_connector": "offload", "host_gib": 0.05, "min_load_tokens": 0}
    with pd.running(server(), server("--kv-transfer-config", json.dumps(offload))) as workers:
        cached(workers[0], {"prompt": pd.ids(100, seed=9)})
        urls = (worker.url for worker in workers)
        with Service("route", "--policy", "kv-aware", *KEYS, "--worker", *urls) as router:
            wait_until(lambda: router.metric("router_kv_followed") == 2, "the router to follow both")
            wait_until(lambda: router.metric("router_kv_blocks") == 6, "a replay of the earlier blocks")
            yield Fleet(*workers, router)


@pytest.fixture
def fleet(started):
    started.empty_pools()
    return started


def test_the_router_picks_the_worker_that_has_the_prefix_only_in_host_memory(fleet):
    prompt, before = pd.ids(200, seed=4), fleet.blocks(fleet.tiered, "CPU")
    fleet.warm(fleet.tiered, {"prompt": prompt})
    wait_until(lambda: fleet.blocks(fleet.tiered, "CPU") >= before + 12, "the blocks to be saved")
    fleet.empty_pools()
    fleet.warm(fleet.plain, {"prompt": prompt[:40]})
    loaded = fleet.tiered.metric("kv_tier_loaded_tokens_total")
    assert cached(fleet.router, {"prompt": prompt}) == 192
    assert fleet.tiered.metric("kv_tier_loaded_tokens_total") == loaded + 192


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": pd.ids(100)}),
        ("/v1/completions", {"prompt": TEXT, "padding": "x" * 100_000}),  # This goes to the preprocess pool.
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": TEXT}]}),
        ("/v1/messages", {"system": TEXT, "messages": [{"role": "user", "content": "hi"}]}),
    ],
    ids=["ids", "text", "chat", "messages"],
)
def test_the_router_picks_the_worker_that_is_warm_for_this_salt_and_key(fleet, path, body):
    callers = [("", "first"), ("pepper", "first"), ("", "second"), ("pepper", "second")]
    for (salt, key), worker in zip(
        callers, (fleet.plain, fleet.tiered, fleet.tiered, fleet.plain), strict=True
    ):
        fleet.warm(worker, body | {"cache_salt": salt}, path, key)
    before = fleet.router.metric("router_kv_hit_tokens_total")
    hits = [cached(fleet.router, body | {"cache_salt": salt}, path, key) for salt, key in callers]
    assert min(hits) >= 96
    assert fleet.router.metric("router_kv_hit_tokens_total") - before == sum(hits)


def test_the_router_follows_an_eviction(fleet):
    prompt = pd.ids(200, seed=1)
    fleet.warm(fleet.tiered, {"prompt": prompt[:70]})
    fleet.warm(fleet.plain, {"prompt": prompt})
    assert cached(fleet.router, {"prompt": prompt}) == 192
    for seed in (2, 3):
        cached(fleet.plain, {"prompt": pd.ids(POOL_BLOCKS * 8 + 1, seed)})
    wait_until(lambda: fleet.blocks(fleet.plain) == POOL_BLOCKS - 1, "the router to hear of the eviction")
    assert cached(fleet.router, {"prompt": prompt}) == 64


def test_block_hashes_are_the_same_for_every_form_of_a_prompt(fleet):
    ids = json.loads(post(fleet.plain, "/tokenize", {"prompt": TEXT}))["tokens"]
    packed = pybase64.b64encode_as_string(np.array(ids, "<i4").tobytes())
    [hashes] = {
        post(fleet.plain, f"/block_hashes?route={path}", body)
        for path, body in [
            ("/v1/completions", {"prompt": TEXT}),
            ("/v1/completions", {"kv_transfer_params": {"prompt_token_ids_b64": packed}}),
            ("/v1/embeddings", {"input": ids}),
            ("/generate", {"input_ids": ids}),
        ]
    }
    assert len(hashes) == (len(ids) - 1) // 16 * 8
    key = {"x-api-key": "first"}
    assert fleet.plain.request("/block_hashes?route=/tokenize", {"prompt": TEXT}, key)[0] == 400
    assert fleet.plain.request("/block_hashes?route=/generate", {"text": TEXT})[0] == 401
    status, reply = fleet.router.request("/v1/completions", {"prompt": [-1]}, key)
    assert status == 400 and b"token ids must be" in reply


def test_block_hashes_cover_the_earlier_turns_of_a_response(fleet):
    first = json.loads(post(fleet.plain, "/v1/responses", {"input": TEXT, "max_output_tokens": 1}))
    body = {"input": "hi", "previous_response_id": first["id"], "max_output_tokens": 1}
    hashes = post(fleet.plain, "/block_hashes?route=/v1/responses", body)
    usage = json.loads(post(fleet.plain, "/v1/responses", body))["usage"]
    assert len(hashes) == (usage["input_tokens"] - 1) // 16 * 8
    assert fleet.plain.request("/block_hashes?route=/v1/responses", body, {"x-api-key": "second"})[0] == 404


def test_server_info_shows_the_tiers_and_the_real_endpoints(fleet):
    info = json.loads(post(fleet.tiered, "/server_info", None))
    [source] = info["kv_events"]
    assert (info["kv_tiers"], info["kv_role"]) == (["host"], None)
    assert source["hashing"] == {"block_size": 16, "lookahead": 0}
    assert int(source["endpoint"].removeprefix("tcp://127.0.0.1:")) > 0
    assert b"kv_events" not in fleet.tiered.request("/get_server_info")[1]


def test_a_bad_endpoint_stops_a_server_with_a_clear_message():
    ended = run("serve", tiny("llama"), "--port", 0, *events_flag("5557"))
    assert ended.returncode == 1 and "`endpoint` '5557' cannot be used" in ended.stderr
    assert "Traceback" not in ended.stderr


@pytest.mark.exhaustive
def test_the_router_forgets_a_worker_that_restarts_and_follows_its_new_endpoints(fleet):
    body = {"prompt": pd.ids(100, seed=5)}
    fleet.warm(fleet.plain, body)
    fleet.plain.kill()
    with server("-dp", 2, port=fleet.plain.port) as restarted:
        wait_until(lambda: fleet.router.metric("router_kv_followed") == 2, "the router to follow it again")
        assert fleet.blocks(restarted) == 0
        fleet.warm(restarted, body | {"data_parallel_rank": 1})
        assert [cached(fleet.router, body) for _ in range(2)] == [96, 96]


@pytest.mark.exhaustive
def test_the_warm_prefill_is_chosen():
    model, body = tiny("llama"), {"prompt": pd.ids(100), "max_tokens": 2}
    prefills = [pd.prefill(model, "shm", *events_flag()) for _ in range(2)]
    with (
        pd.running(*prefills, decode := pd.decode(model)),
        pd.router(prefills, [decode], "--policy", "kv_aware") as router,
    ):
        prefills[1].json("/v1/completions", body)
        wait_until(lambda: router.metric("router_kv_blocks") == 6, "the router to hear of the blocks")
        for _ in range(3):
            router.json("/v1/completions", body)
        assert [router.metric("router_worker_requests_total", worker=each.url) for each in prefills] == [0, 3]
