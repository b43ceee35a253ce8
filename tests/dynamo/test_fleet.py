"""One real Dynamo frontend drives real workers, in a network namespace that has only loopback."""

import contextlib
import itertools
import json
import resource
import signal

import numpy as np
import psutil
import pytest

from atomlike import LLM, SamplingParams
from tests.dynamo.fleet import (
    CHATS,
    COMPLETIONS,
    Frontend,
    OpenStream,
    Worker,
    as_tokens,
    need_dynamo,
    suspended,
    tokens_of,
)
from tests.support.checkpoints import EOS, tiny
from tests.support.mooncake import need_mooncake
from tests.support.network import only_loopback
from tests.support.pd import CHAT, ids, wait_for_idle
from tests.support.processes import free_port, gone, wait_until

pytestmark = pytest.mark.slow

CONTEXT = 1 << 15
MAX_NUM_SEQS = 64
SAMPLED = {"temperature": 0.9, "top_p": 0.95, "seed": 7}


class Fleet(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.model = tiny("llama", max_position_embeddings=CONTEXT)
        self._folder = folder
        self.workers = []
        self.frontend = Frontend(folder, "--router-mode", "kv", "--migration-limit", 2)
        self.callback(self.frontend.kill)

    def start(self, name, *flags, blocks=4096, env=None):
        worker = Worker(self._folder, self.model, name, *flags, "--num-kv-blocks", blocks, env=env)
        self.workers.append(worker)
        self.callback(worker.kill)
        return worker

    def ready(self, worker):
        self.frontend.__enter__().wait_for(worker.__enter__())
        return worker


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    need_dynamo()
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    with only_loopback(), Fleet(tmp_path_factory.mktemp("dynamo")) as fleet:
        yield fleet


@pytest.fixture
def frontend(fleet):
    """If the test fails, pytest shows what the processes have logged meanwhile."""
    starts = {each: len(each.log) for each in (fleet.frontend, *fleet.workers)}
    yield fleet.frontend
    for each in (fleet.frontend, *fleet.workers):
        print(each.url, each.log[starts.get(each, 0) :][-4000:], sep="\n")


@pytest.fixture(scope="module")
def llm(fleet):
    """Our own engine, whose tokens are the expected ones."""
    with LLM(fleet.model, threads=1, num_kv_blocks=4096) as llm:
        yield llm


@pytest.fixture(scope="module")
def bare(fleet):
    """A worker without a tokenizer."""
    flags = "other-name", "--skip-tokenizer-init", "--max-num-seqs", MAX_NUM_SEQS
    return fleet.ready(fleet.start("bare", *flags, blocks=1 << 16))


@pytest.fixture(scope="module")
def pair_so_far():
    return []


@pytest.fixture
def pair(fleet, pair_so_far):
    """Two workers of one model. One that an earlier test has ended is replaced."""
    pair_so_far[:] = [worker for worker in pair_so_far if worker.process.poll() is None]
    pair_so_far += [fleet.start("pair", "--drain-timeout", 600) for _ in range(2 - len(pair_so_far))]
    return [fleet.ready(worker) for worker in pair_so_far]


def chat(name, **fields):
    return {"model": name, "messages": CHAT, "logprobs": True, **fields}


def expected(llm, **fields):
    return as_tokens(llm.chat(CHAT, SamplingParams(**fields)))


def test_three_choices_have_our_own_tokens_and_logprobs(frontend, bare, llm):
    fields = SAMPLED | {"n": 3, "max_tokens": 40, "min_tokens": 40}
    ours = llm.chat(CHAT, SamplingParams(**fields, logprobs=2))
    assert tokens_of(frontend.stream(CHATS, chat("bare", **fields))) == as_tokens(ours)
    reply = frontend.json(CHATS, chat("other-name", **fields, top_logprobs=2))
    assert tokens_of([reply]) == as_tokens(ours)
    assert reply["usage"]["completion_tokens"] == 120
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 48
    for choice in reply["choices"]:
        for entry, score in zip(choice["logprobs"]["content"], ours[choice["index"]].logprobs, strict=True):
            given = [entry["logprob"], *(other["logprob"] for other in entry["top_logprobs"][:2])]
            assert np.float32(given).tolist() == [score.logprob, *score.top_logprobs]


def test_each_choice_ends_by_itself_and_not_before_min_tokens(frontend, bare, llm):
    fields = {"n": 3, "seed": 3, "temperature": 2, "max_tokens": 200, "allowed_token_ids": [EOS, 70, 71, 72]}
    shortest = min(map(len, expected(llm, **fields).values()))
    ours = expected(llm, **fields, min_tokens=12)
    assert shortest < 12 < min(map(len, ours.values())) and len({*map(len, ours.values())}) > 1
    assert tokens_of(frontend.stream(CHATS, chat("bare", **fields, min_tokens=12))) == ours


@pytest.mark.parametrize("has_tokenizer", [False, True])
def test_ids_and_logprobs_are_cut_together_at_a_stop_string(request, frontend, llm, has_tokenizer):
    worker = request.getfixturevalue("pair")[0] if has_tokenizer else request.getfixturevalue("bare")
    fields = {"n": 3, "seed": 5, "max_tokens": 300, "allowed_token_ids": [*range(67, 77)], "stop": ["c"]}
    ours = llm.chat(CHAT, SamplingParams(**fields))
    assert {output.finish_reason for output in ours} == {"stop"}
    reply = frontend.json(CHATS, chat(worker.name, **fields) | worker.pinned())
    assert tokens_of([reply]) == as_tokens(ours)
    assert {each["index"]: each["message"]["content"] or "" for each in reply["choices"]} == {
        output.index: output.text for output in ours
    }
    assert reply["usage"]["completion_tokens"] == sum(len(output.token_ids) for output in ours)
    again = frontend.json(CHATS, chat(worker.name, **fields) | worker.pinned())
    assert again["usage"]["prompt_tokens_details"]["cached_tokens"] == 48


def test_a_stop_string_that_begins_within_min_tokens_does_not_stop(frontend, bare, pair):
    """That is the frontend's rule. If the engine stopped there, the answer would end with the string."""
    fields = {"allowed_token_ids": [70], "max_tokens": 6}
    twice = frontend.json(CHATS, chat("bare", **fields))["choices"][0]["message"]["content"][:2]
    replies = [
        frontend.json(CHATS, chat(name, **fields, stop=[twice], min_tokens=3)) for name in ("bare", "pair")
    ]
    assert [tokens_of([reply]) for reply in replies] == [{0: [70] * 5 + ["stop"]}] * 2
    assert [reply["choices"][0]["message"]["content"] for reply in replies] == [twice[0] * 3] * 2


def test_a_reply_does_not_wait_for_a_choice_that_has_met_a_stop_string(frontend, bare, llm):
    """The second choice ends at a stop token. Under this penalty, the first would repeat itself for ever."""
    fields = {"n": 2, "seed": 1, "temperature": 2, "frequency_penalty": -2}
    fields["allowed_token_ids"] = [*range(67, 93)]
    first, second = llm.chat(CHAT, SamplingParams(**fields, max_tokens=64))
    assert second.token_ids[0] not in first.token_ids
    fields |= {"stop": [first.text[0]], "stop_token_ids": second.token_ids[:1], "max_tokens": CONTEXT // 4}
    before = bare.metric("generation_tokens_total")
    assert tokens_of(frontend.stream(CHATS, chat("bare", **fields))) == expected(llm, **fields)
    wait_for_idle(bare)
    assert bare.metric("generation_tokens_total") - before < fields["max_tokens"]


def check_stop_tokens(worker, llm, prompt, stop_ids, logprobs=None, allowed_token_ids=None):
    """Name the stop ids to the worker directly, in each of the ways that Dynamo has."""
    ways = "eos_token_ids", "stop_token_ids", "stop_token_ids_hidden", "stop_token_ids_visible"
    scores, masks = {"logprobs": logprobs}, {"allowed_token_ids": allowed_token_ids}
    bodies, wanted = [], []
    for seed, (way, n, min_tokens) in enumerate(itertools.product(ways, (1, 2, 16), (0, 9))):
        sampling, limits = (
            {"n": n, "seed": seed, "temperature": 2},
            {"min_tokens": min_tokens, "max_tokens": 500},
        )
        params = SamplingParams(**sampling, **limits, **scores, **masks, stop_token_ids=stop_ids)
        wanted.append(llm.generate(prompt, params))
        body = {"token_ids": prompt, "sampling_options": sampling, "stop_conditions": limits}
        (body if way == "eos_token_ids" else limits)[way] = stop_ids
        bodies.append(body | {"output_options": scores, "extra_args": {"sampling_options": masks}})
    for chunks, outputs in zip(worker.ask_directly(bodies), wanted, strict=True):
        for output in outputs:
            *earlier, last = own = [chunk for chunk in chunks if chunk["index"] == output.index]
            assert [token for chunk in own for token in chunk["token_ids"]] == output.token_ids
            assert last["token_ids"][-1] in stop_ids and last["finish_reason"] == "stop"
            assert not any("finish_reason" in chunk for chunk in earlier)
            if logprobs:
                assert [x for chunk in own for x in chunk["log_probs"]] == [
                    x.logprob for x in output.logprobs
                ]
                assert all(len(c["token_ids"]) == len(c["log_probs"]) == len(c["top_logprobs"]) for c in own)


def test_nothing_follows_a_stop_token_in_a_plan_of_several_steps(frontend, bare, llm):
    """Only requests without logprobs and masks get such plans."""
    check_stop_tokens(bare, llm, ids(20), [EOS, *range(70, 90)])


@pytest.mark.usefixtures("free_drafts")
def test_ids_and_logprobs_end_together_at_a_stop_token_among_drafts(fleet, frontend, llm):
    allowed = [*range(70, 75)]
    prompt = np.random.default_rng(0).choice(allowed, 200).tolist()
    with fleet.start("drafting", "--skip-tokenizer-init", "--method", "ngram") as worker:
        check_stop_tokens(worker, llm, prompt, [72], logprobs=1, allowed_token_ids=allowed)
        assert worker.metric("spec_accepted_tokens_total") > 20


def test_prompt_logprobs_are_our_own(frontend, bare, llm):
    prompt = ids(20)
    [ours] = llm.generate(prompt, SamplingParams(max_tokens=3, prompt_logprobs=1))
    body = {"model": "bare", "prompt": prompt, "max_tokens": 3, "prompt_logprobs": 1}
    reply = frontend.json(COMPLETIONS, body | {"nvext": {"extra_fields": ["prompt_logprobs"]}})
    first, *entries = reply["nvext"]["prompt_logprobs"]
    assert first is None
    assert [entry[str(token)] for token, entry in zip(prompt[1:], entries, strict=True)] == [
        {"logprob": pytest.approx(score.logprob), "rank": score.rank} for score in ours.prompt_logprobs
    ]


def test_cancelling_frees_running_and_queued_choices(frontend, bare):
    def counts():
        return bare.metric("requests_running"), bare.metric("requests_waiting")

    endless = chat("bare", max_tokens=CONTEXT // 4, ignore_eos=True, logprobs=False)
    before = bare.metric("generation_tokens_total")
    with OpenStream(frontend, CHATS, endless | {"n": MAX_NUM_SEQS}):
        wait_until(lambda: counts() == (MAX_NUM_SEQS, 0), "the engine to fill")
        with OpenStream(frontend, CHATS, endless | {"n": 3}):
            wait_until(lambda: counts()[1], "a request to queue")
        wait_until(lambda: counts() == (MAX_NUM_SEQS, 0), "the queued request to be aborted")
    wait_until(lambda: counts() == (0, 0) and not bare.metric("kv_cache_blocks_used"), "an idle engine")
    assert bare.metric("generation_tokens_total") - before < MAX_NUM_SEQS * endless["max_tokens"]


def test_the_frontend_learns_how_many_blocks_are_in_use(frontend, bare):
    """The frontend itself counts only a prompt's blocks, which are far fewer than this threshold."""

    def is_refused():
        return frontend.request(COMPLETIONS, {"model": "bare", "prompt": [5], "max_tokens": 1})[0] > 500

    frontend.json("/busy_threshold", {"model": "bare", "active_decode_blocks_threshold": 0.002})
    try:
        wait_until(lambda: not is_refused(), "the load of earlier requests to be withdrawn")
        with OpenStream(frontend, CHATS, chat("bare", n=32, max_tokens=CONTEXT // 2, ignore_eos=True)):
            wait_until(is_refused, "the worker to count as busy")
        wait_until(lambda: not is_refused(), "the worker to count as free")
    finally:
        frontend.json("/busy_threshold", {"model": "bare", "active_decode_blocks_threshold": 1.0})


def test_a_bad_request_gets_a_400_that_names_the_cause(frontend, bare, pair):
    for body, words in [
        (chat("bare", guided_regex="a+"), "regex: needs a tokenizer"),
        (chat("bare", allowed_token_ids=[70], stop_token_ids=[70], min_tokens=1), "leaves no token"),
        (chat("pair", guided_regex="(a"), "unclosed group"),
        (chat("bare", max_tokens=CONTEXT, stream=True), "context_length"),
    ]:
        status, reply = frontend.request(CHATS, body)
        assert status == 400 and words in reply.decode(), reply


def test_guided_decoding_and_tool_calls(frontend, pair):
    schema = {"type": "object", "properties": {"lit": {"type": "boolean"}}, "additionalProperties": False}
    schema["required"] = ["lit"]
    as_json = {"type": "json_schema", "json_schema": {"name": "lamp", "schema": schema}}
    [choice] = frontend.json(CHATS, chat("pair", response_format=as_json))["choices"]
    assert json.loads(choice["message"]["content"]).keys() == {"lit"}

    tools = [{"type": "function", "function": {"name": "lamp", "parameters": schema}}]
    written = '<tool_call>{"name": "lamp", "arguments": {"lit": true}}</tool_call>'
    for fields in ({"tool_choice": "required", "parallel_tool_calls": False}, {"guided_choice": [written]}):
        [choice] = frontend.json(CHATS, chat("pair", tools=tools, seed=1, **fields))["choices"]
        call = choice["message"]["tool_calls"][0]["function"]
        assert (call["name"], json.loads(call["arguments"]).keys()) == ("lamp", {"lit"})


def test_1024_streams_that_are_read_late_lose_no_token(frontend, bare, llm):
    fields = {"max_tokens": 32, "min_tokens": 32}
    ours = llm.chat([CHAT] * 1024, [SamplingParams(**fields, seed=seed) for seed in range(1024)])
    total = bare.metric("generation_tokens_total") + 1024 * 32
    with contextlib.ExitStack() as stack:
        with suspended(bare.engine):  # All of them are then open at once.
            bodies = (chat("bare", **fields, seed=seed) for seed in range(1024))
            streams = [stack.enter_context(OpenStream(frontend, CHATS, body)) for body in bodies]
            wait_until(lambda: bare.num_open >= 1024, "all")
        wait_until(lambda: bare.metric("generation_tokens_total") == total, "every token", 200)
        assert list(map(tokens_of, streams)) == [as_tokens([output]) for output in ours]


def test_a_frontend_that_stalls_loses_no_token(frontend, bare, llm):
    fields = SAMPLED | {"n": 16, "max_tokens": 500, "min_tokens": 500}
    wait_until(lambda: not bare.num_open, "earlier streams to close")
    total = bare.metric("generation_tokens_total") + 16 * 500
    merged = bare.metric("stream_deltas_merged_total")
    with contextlib.ExitStack() as stack:
        with suspended(bare.engine):
            stream = stack.enter_context(OpenStream(frontend, CHATS, chat("bare", **fields, top_logprobs=20)))
            wait_until(lambda: bare.num_open, "the request")
            psutil.Process(frontend.process.pid).suspend()
        try:
            wait_until(lambda: bare.metric("generation_tokens_total") == total, "every token")
        finally:
            frontend.process.send_signal(signal.SIGCONT)
        assert tokens_of(stream) == expected(llm, **fields)
    assert bare.metric("stream_deltas_merged_total") > merged


def route(frontend, name, prompt, **fields):
    """Return the worker and the replica that a prompt reaches, and its cached tokens."""
    body = {"model": name, "prompt": prompt, "max_tokens": 1, **fields}
    body["nvext"] = body.get("nvext", {}) | {"extra_fields": ["worker_id"]}
    reply = frontend.json(COMPLETIONS, body)
    place = reply["nvext"]["worker_id"]
    cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    return place["decode_worker_id"], place["decode_dp_rank"], cached


def route_when_idle(frontend, name, prompt, **fields):
    """The router weighs the load too, and counts a request for a moment after its reply."""
    wait_until(lambda: not frontend.total("dynamo_frontend_worker_active_decode_blocks"), "an idle router")
    return route(frontend, name, prompt, **fields)


def warm(frontend, worker, prompt, rank=0, **fields):
    """Give one replica a prompt until the router knows that it is there.

    Each try adds a new block, because a router that subscribed late notices that only at the next event.
    """
    seeds = itertools.count()

    def is_known():
        body = {"prompt": prompt + ids(17, next(seeds)), "max_tokens": 1, **fields, **worker.pinned(rank)}
        body["nvext"]["extra_fields"] = ["timing"]
        return frontend.json(COMPLETIONS, body)["nvext"]["timing"]["kv_hit_rate"] > 0.8

    wait_until(is_known, "the router to get the blocks")


def test_kv_routing_picks_the_warm_worker(frontend, pair):
    for seed, worker in enumerate(pair * 4, 1):
        warm(frontend, worker, ids(330, seed))
        assert route_when_idle(frontend, "pair", ids(330, seed)) == (worker.id, 0, 320)
    # The same tokens are now on both workers, under different salts.
    salted = list(zip("abcdef", pair * 3, strict=True))
    for salt, worker in salted:
        warm(frontend, worker, ids(330), cache_salt=salt)
    for salt, worker in salted:
        assert route_when_idle(frontend, "pair", ids(330), cache_salt=salt) == (worker.id, 0, 320)


def test_a_block_in_a_tier_still_attracts_requests_to_its_replica(fleet, frontend):
    tier = json.dumps({"kv_connector": "offload", "host_gib": 0.1, "min_load_tokens": 0})
    worker = fleet.ready(fleet.start("tiered", "-dp", 2, "--kv-transfer-config", tier, blocks=32))
    for seed in range(8):  # Each pushes the one before it out of its replica's pool.
        warm(frontend, worker, ids(490, seed), seed % 2)
    for seed in range(6):
        assert route_when_idle(frontend, "tiered", ids(490, seed)) == (worker.id, seed % 2, 480)
    assert worker.metric("kv_tier_loaded_tokens_total") >= 6 * 400
    worker.kill()


@contextlib.contextmanager
def halfway(frontend, workers, body):
    """Yield a stream's first events, the stream, its worker and the other. Its engine has been suspended."""
    for _ in range(10):  # On a busy machine the answer can be complete before its engine is suspended.
        before = [worker.metric("generation_tokens_total") for worker in workers]
        engines = [worker.engine for worker in workers]
        with OpenStream(frontend, CHATS, body) as stream:
            first = [next(iter(stream))]
            for engine in engines:
                engine.suspend()
            made = [
                each.metric("generation_tokens_total") - n for each, n in zip(workers, before, strict=True)
            ]
            busy = int(np.argmax(made))
            engines[1 - busy].resume()
            if 0 < made[busy] < body["max_tokens"] / 2:
                yield first, stream, workers[busy], workers[1 - busy]
                return
            engines[busy].resume()
            list(stream)
    raise AssertionError("no stream could be stopped halfway")


LONG = SAMPLED | {"max_tokens": 1200, "min_tokens": 1200}


@pytest.mark.parametrize("victim", ["worker", "engine", "interrupted"])
def test_a_stream_finishes_elsewhere_when_its_worker_ends(frontend, pair, llm, victim):
    with halfway(frontend, pair, chat("pair", **LONG)) as (first, stream, worker, other):
        family, engine, before = worker.family(), worker.engine, other.metric("generation_tokens_total")
        if victim == "interrupted":
            worker.process.send_signal(signal.SIGINT)
            wait_until(lambda: other.metric("generation_tokens_total") > before, "the stream to move")
            engine.resume()
        else:
            (worker if victim == "worker" else engine).kill()
        assert tokens_of([*first, *stream]) == expected(llm, **LONG)
    assert 0 < other.metric("generation_tokens_total") - before < LONG["max_tokens"]
    gone(family)
    assert worker.process.wait() == {"worker": -signal.SIGKILL, "engine": 1, "interrupted": 0}[victim]
    assert ("the engine has stopped" in worker.log) == (victim == "engine")


def test_a_drain_finishes_open_streams_and_takes_no_more(frontend, pair, llm):
    with halfway(frontend, pair, chat("pair", **LONG)) as (first, stream, worker, other):
        family, before = worker.family(), other.metric("generation_tokens_total")
        worker.process.terminate()
        wait_until(lambda: "shutting down" in worker.log, "the drain")
        wait_until(lambda: worker.id not in frontend.worker_ids, "the worker to leave")
        for seed in range(4):
            assert route(frontend, "pair", ids(40, seed))[0] == other.id
        worker.engine.resume()
        assert tokens_of([*first, *stream]) == expected(llm, **LONG)
    assert other.metric("generation_tokens_total") - before == 4
    assert worker.process.wait(60) == 0, worker.log
    gone(family)


@pytest.mark.exhaustive
def test_a_follower_runs_a_rank_and_only_the_leader_registers(fleet, frontend, llm):
    common = {
        "WORLD_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
    }
    before = frontend.worker_ids
    leader, follower = (fleet.start("wide", "-tp", 2, env=common | {"RANK": rank}) for rank in "01")
    fleet.ready(leader)
    fields = {"temperature": 0, "max_tokens": 4}
    assert tokens_of([frontend.json(CHATS, chat("wide", **fields))]) == expected(llm, **fields)
    assert frontend.worker_ids - before == {leader.id}
    leader.process.terminate()
    assert (leader.process.wait(60), follower.process.wait(60)) == (0, 0)


@pytest.fixture(scope="module")
def disaggregated(fleet):
    """Only prefill has a tokenizer. No lease runs out, so a ticket's KV is freed only if it is released."""
    need_mooncake()

    def start(role, *flags):
        transfer = json.dumps({"kv_role": role, "kv_connector": "mooncake", "protocol": "tcp"})
        return fleet.start(
            "pd", "--kv-transfer-config", transfer, *flags, env={"ATOMLIKE_PD_LEASE_S": "3600"}
        )

    prefill, decode = start("kv_producer"), start("kv_consumer", "--skip-tokenizer-init")
    for each in (fleet.frontend, prefill, decode):
        each.__enter__()

    def is_paired():
        fleet.frontend.request(COMPLETIONS, {"model": "pd", "prompt": [5, 6], "max_tokens": 1})
        return decode.metric("kv_transfer_bytes_total")

    wait_until(is_paired, "the frontend to use prefill")
    return prefill, decode


def test_prefill_hands_its_kv_to_decode_over_mooncake(frontend, disaggregated, llm):
    prefill, decode = disaggregated
    computed, received = map(decode.metric, ("prefill_tokens_computed_total", "kv_transfer_bytes_total"))
    for fields in (
        SAMPLED | {"n": 3, "max_tokens": 30, "min_tokens": 30},
        {"temperature": 0, "max_tokens": 1},
        {"max_tokens": 9, "allowed_token_ids": [EOS]},
    ):
        assert tokens_of(frontend.stream(CHATS, chat("pd", **fields))) == expected(llm, **fields)
    wait_for_idle(prefill, decode)
    assert decode.metric("prefill_tokens_computed_total") == computed
    assert decode.metric("kv_transfer_bytes_total") - received >= 53 * 2 * 2 * 2 * 18 * 2
    assert decode.metric("kv_load_failures_total") == 0


def test_a_ticket_that_is_never_used_is_released(frontend, disaggregated):
    prefill, decode = disaggregated
    prompts = prefill.metric("prompt_tokens_total")
    status, reply = frontend.request(CHATS, chat("pd", guided_regex="a+"))
    assert status == 400 and b"needs a tokenizer" in reply
    assert prefill.metric("prompt_tokens_total") > prompts
    wait_for_idle(prefill)
    wait_until(lambda: not prefill.num_open, "earlier streams to close")

    prompts = prefill.metric("prompt_tokens_total")
    left = frontend.total("dynamo_frontend_disconnected_clients")
    with suspended(prefill.engine):
        with OpenStream(frontend, CHATS, chat("pd", max_tokens=CONTEXT // 2, ignore_eos=True)):
            wait_until(lambda: prefill.num_open, "the request")
        wait_until(
            lambda: frontend.total("dynamo_frontend_disconnected_clients") > left, "the client to be missed"
        )
    wait_until(lambda: prefill.metric("prompt_tokens_total") > prompts, "prefill to go on regardless")
    wait_for_idle(prefill, decode)


def test_decode_serves_alone_once_prefill_has_left(frontend, disaggregated, llm):
    prefill, decode = disaggregated
    prefill.process.terminate()
    assert prefill.process.wait(60) == 0, prefill.log
    computed, fields = decode.metric("prefill_tokens_computed_total"), {"temperature": 0, "max_tokens": 8}
    wait_until(lambda: frontend.request(CHATS, chat("pd", **fields))[0] == 200, "decode to be used alone")
    assert tokens_of([frontend.json(CHATS, chat("pd", **fields))]) == expected(llm, **fields)
    assert decode.metric("prefill_tokens_computed_total") > computed
