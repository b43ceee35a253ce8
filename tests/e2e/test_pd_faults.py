"""Servers die, clients leave and connections break; the answers stay right and no block stays in use."""

import contextlib
import http.client
import json
import os
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from atomlike.frontend.output_collector import TOKENS_PER_READ
from tests.support import pd
from tests.support.checkpoints import tiny
from tests.support.cutter import cutter
from tests.support.processes import ROOT, Service, wait_until

pytestmark = pytest.mark.slow

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
SAMPLED = {"seed": 7, "max_tokens": 40, "presence_penalty": 0.5, "return_token_ids": True}
LONG = SAMPLED | {"prompt": pd.ids(50), "n": 4, "max_tokens": 1900, "ignore_eos": True}
WORDS = {"type": "array", "items": {"enum": ["lamp", "boat", "stair"]}, "minItems": 5, "maxItems": 5}
TOOL = {
    "name": "say",
    "parameters": {
        "type": "object",
        "properties": {"w": WORDS},
        "required": ["w"],
        "additionalProperties": False,
    },
}


@pytest.fixture(scope="module")
def model():
    return tiny("llama")


@pytest.fixture(scope="module")
def single(model):
    with pd.server(model) as server:
        yield server


@contextlib.contextmanager
def opened(service, path, body):
    """Yield a stream's events as they arrive, and disconnect afterwards."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", service.port, timeout=120)) as connection:
        connection.request("POST", path, json.dumps(body | {"stream": True}))
        with connection.getresponse() as reply:
            assert reply.status == 200, reply.read()
            yield (json.loads(line[6:]) for line in reply if line.startswith(b"data: {"))


def assert_cache_reads_survive_a_move(front, cut):
    """The second leg of a moved stream finds the prompt that the first computed, which is no cache read."""
    # A busy server merges tokens. A reply that fitted one write would be cut before the client had any of it,
    # and the router would start it again instead of moving it.
    length = TOKENS_PER_READ + 1
    body = {"messages": pd.CHAT, "max_tokens": length, "ignore_eos": True, "cache_salt": "usage"}

    def cache_reads(events_before_cut):
        cut.events = events_before_cut
        cut.may_close.clear()
        with opened(front, "/v1/messages", body) as events:
            start = next(events)
            cut.may_close.set()
            *_, delta, _ = events
        assert cut.events is None
        assert start["message"]["usage"] | {"output_tokens": length} == delta["usage"]
        return delta["usage"]["cache_read_input_tokens"]

    assert cache_reads(4) == 0
    whole = front.json("/v1/messages", body)["usage"]
    assert 0 < whole["input_tokens"] <= 16 < whole["cache_read_input_tokens"] == cache_reads(None)


def test_a_stream_can_move_after_any_event(model, single):
    chat = {"messages": pd.CHAT, "seed": 2, "max_tokens": 60}
    anthropic_tool = {"name": "say", "input_schema": TOOL["parameters"]}
    text = single.json(COMPLETIONS, SAMPLED | {"prompt": "Stop"})["choices"][0]["text"]
    requests = [
        (COMPLETIONS, SAMPLED | {"prompt": "Stop", "stop": [text[25:29], text[5:9] + "\0never"]}),
        (COMPLETIONS, SAMPLED | {"prompt": "Echo", "n": 3, "max_tokens": 5, "logprobs": 1, "echo": True}),
        (
            COMPLETIONS,
            SAMPLED
            | {"prompt": ["a", "b"], "n": 2, "max_tokens": 4, "stream_options": {"include_usage": True}},
        ),
        (
            CHAT,
            chat
            | {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": WORDS}}},
        ),
        (
            CHAT,
            chat
            | {
                "tools": [{"type": "function", "function": TOOL}],
                "tool_choice": "required",
                "parallel_tool_calls": False,
            },
        ),
        ("/v1/messages", chat | {"max_tokens": 12}),
        ("/v1/messages", chat | {"tools": [anthropic_tool], "tool_choice": {"type": "tool", "name": "say"}}),
        (
            "/generate",
            {
                "text": "Go",
                "return_logprob": True,
                "top_logprobs_num": 1,
                "logprob_start_len": 0,
                "sampling_params": {"max_new_tokens": 6, "n": 2, "seed": 4},
            },
        ),
    ]
    pair = pd.prefill(model, env=pd.ALL_ON), pd.decode(model, env=pd.ALL_ON)
    with pd.running(*pair), cutter(pair[1]) as cut, pd.router(pair[:1], [cut]) as front:
        for path, body in requests:
            expected, before = pd.fold(single.stream(path, body)), cut.cuts
            for cut.events in (0, 1, 2, 3, 4, 6, 9, 14, 22, 35):
                events = front.stream(path, body)
                assert pd.fold(events) == expected, (path, body, cut.cuts - before)
                assert len({event.get("id") or event.get("meta_info", {}).get("id") for event in events}) == 1
            assert cut.cuts > before
        assert_cache_reads_survive_a_move(front, cut)
        pd.wait_for_idle(*pair)
        assert pair[0].metric("decode_steps_total") == 0  # Decode resumed the streams, not prefill.


@pytest.mark.parametrize("connector", ["shm", "mooncake"])
def test_decode_recomputes_when_prefill_is_gone(model, connector, single):
    body = SAMPLED | {"prompt": pd.ids(100), "n": 2}
    leg = body | {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
    expected = single.json(COMPLETIONS, body)["choices"]
    with pd.deployment(model, connector, env=pd.ALL_ON | {"ATOMLIKE_PD_LEASE_S": "1"}) as (
        prefill,
        decode,
        front,
    ):

        def follow(ticket):
            return decode.json(COMPLETIONS, body | {"kv_transfer_params": ticket})["choices"]

        expired = prefill.json(COMPLETIONS, leg)["kv_transfer_params"]
        pd.wait_for_idle(prefill)
        assert follow(expired) == expected
        orphaned = prefill.json(COMPLETIONS, leg)["kv_transfer_params"]
        prefill.kill()
        assert follow(orphaned) == expected
        assert decode.metric("kv_load_failures_total") == 2
        assert front.json(COMPLETIONS, body)["choices"] == expected
        pd.wait_for_idle(decode)


def test_a_replica_that_is_killed_mid_stream_costs_no_token(model, single):
    flags = ["--skip-tokenizer-init", "--num-kv-blocks", 1024]
    slowly = {"ATOMLIKE_MULTI_STEP_MS": "0"}  # so that the kill comes before the stream's end
    with pd.running(*(pd.server(model, *flags, env=slowly) for _ in range(2))) as replicas:
        body = {name: LONG[name] for name in LONG.keys() - {"return_token_ids"}}
        with Service("route", "--worker", *(each.url for each in replicas)) as front:
            with opened(front, COMPLETIONS, body) as stream:
                events = [next(stream)]
                replicas[0].kill()
                events += stream
            assert front.metric("router_failovers_total") == 1
        assert pd.fold(events) == pd.fold(replicas[1].stream(COMPLETIONS, body))
        assert [len(pd.fold(events)[index]["token_ids"]) for index in range(4)] == [1900] * 4


@pytest.mark.parametrize(("connector", "seed"), [("shm", 1), ("mooncake", 2)])
def test_seeded_kills_aborts_and_bad_completions(model, single, connector, seed, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        f"from tests.kv_transfer import flaky\nflaky.install({seed})\n"
    )
    flaky = {"PYTHONPATH": os.pathsep.join([str(ROOT), str(tmp_path)])}
    prefills = [pd.prefill(model, connector, env=flaky | env) for env in ({}, pd.ALL_ON)]
    decodes = [pd.decode(model, connector, "--block-size", 8, env=env) for env in ({}, pd.ALL_ON)]
    draw = random.Random(seed)
    bodies = [
        SAMPLED
        | {
            "prompt": pd.ids(draw.randint(1, 400), n),
            "n": draw.randint(1, 3),
            "max_tokens": draw.choice([1, 8, 90]),
        }
        for n in range(120)
    ]
    behaviours = draw.choices(
        ["whole", "stream", "leave at once", "leave later"], [3, 4, 1, 1], k=len(bodies)
    )
    to_kill = {draw.randrange(30, 60): draw.choice(prefills), draw.randrange(60, 100): draw.choice(decodes)}
    pauses = {draw.randrange(5, 30): draw.choice(prefills), draw.randrange(5, 30): draw.choice(decodes)}

    def visit(number):
        if number in to_kill:
            to_kill[number].kill()
        if number in pauses:
            for change in (signal.SIGSTOP, signal.SIGCONT):
                for process in pauses[number].family():
                    process.send_signal(change)
                time.sleep(0.3)
        body, behaviour = bodies[number], behaviours[number]
        if behaviour == "leave at once":
            with contextlib.closing(http.client.HTTPConnection("127.0.0.1", front.port)) as connection:
                connection.request("POST", COMPLETIONS, json.dumps(body))
                time.sleep(number % 7 / 200)
        elif behaviour == "leave later":
            with opened(front, COMPLETIONS, body) as stream:
                next(stream)
        else:
            stream = behaviour == "stream"
            assert ask(body, stream) == pd.answer(single, COMPLETIONS, body, stream)

    def ask(body, stream):
        """The router gives up on a request that is present at both kills, so the client sends it again."""
        try:
            return pd.answer(front, COMPLETIONS, body, stream)
        except AssertionError as error:
            if "2 workers have failed while they had this request" not in str(error):
                raise
            for victim in to_kill.values():  # The router must not have counted any other failure as a death.
                victim.process.wait(5)
            return pd.answer(front, COMPLETIONS, body, stream)

    with pd.running(*prefills, *decodes), pd.router(prefills, decodes) as front:
        with ThreadPoolExecutor(8) as clients:
            list(clients.map(visit, range(len(bodies))))
        prefill, decode = (each for each in prefills + decodes if each not in to_kill.values())
        pd.wait_for_idle(prefill, decode)
        assert (
            decode.metric("kv_load_failures_total")
            > 0
            < decode.metric("kv_landed_to_schedulable_seconds_count")
        )
        wait_until(lambda: front.metric("router_requests_running") == 0, "the router to finish")
