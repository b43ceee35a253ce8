"""No request's cost is unbounded: the limits on products of fields, and the work that grows with them."""

import asyncio
import json
import random
import tracemalloc

import orjson
import pytest

from atomlike.errors import RequestError
from atomlike.frontend import output_budget
from atomlike.frontend.output_budget import OutputAccount, OutputBudget, token_bytes
from atomlike.frontend.output_collector import TOKENS_PER_READ, RequestOutputCollector
from atomlike.frontend.output_processor import OutputProcessor
from atomlike.frontend.outputs import Update, WholeChoice
from atomlike.protocol.engine_messages import EngineCoreOutput
from atomlike.protocol.plan import Logprobs
from atomlike.server import routes
from atomlike.server.whole_reply import whole_response
from tests.server.tools import HELLO, input_processor, prepare_body, refusal

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
PROMPT = [5] * 2000
SCORED = {"return_logprob": True, "top_logprobs_num": 20}
ENDLESS = {"ignore_eos": True, "max_tokens": 100_000}
MIB = 1 << 20


@pytest.fixture(scope="module")
def inputs():
    return input_processor()


def test_the_logprobs_of_a_long_prompt_for_128_choices_are_refused_before_any_work(server):
    before = server.metric("requests_total")
    body = {"prompt": PROMPT, "echo": True, "logprobs": 20, "n": 128, "max_tokens": 1}
    assert refusal(server, COMPLETIONS, body) == (400, "echo")
    assert server.metric("requests_total") == before


def test_every_choice_gets_the_prompts_logprobs(server):
    body = {"prompt": [PROMPT[:300], [7, 8]], "echo": True, "logprobs": 20, "max_tokens": 1, "temperature": 0}
    single, many = (server.json(COMPLETIONS, body | {"n": n})["choices"] for n in (1, 16))
    assert [choice["logprobs"] for choice in many] == [c["logprobs"] for c in single for _ in range(16)]
    assert [len(column) for column in many[15]["logprobs"].values()] == [301] * 4


TOO_MUCH = [
    ("echo", COMPLETIONS, {"prompt": [PROMPT] * 128, "echo": True, "logprobs": 20, "stream": True}),
    ("echo", COMPLETIONS, {"prompt": "a" * 2 * MIB, "prompt_token_ids": [5], "echo": True, "n": 128}),
    ("logprob_start_len", "/generate", {"input_ids": PROMPT, "n": 128, "logprob_start_len": 0, **SCORED}),
    ("max_tokens", COMPLETIONS, {"prompt": ["a"] * 8, "n": 128, **ENDLESS}),
    ("max_tokens", CHAT, {"messages": HELLO, "n": 99, "logprobs": True, "min_tokens": 9999}),
    (
        "sampling_params.max_new_tokens",
        "/generate",
        {"text": "a", "n": 2, "stream": True, **SCORED, **ENDLESS},
    ),
    ("logit_bias", COMPLETIONS, {"prompt": [[5]] * 1024, "logit_bias": dict.fromkeys(range(4096), 1)}),
    ("choice", COMPLETIONS, {"prompt": [[5]] * 1024, "choice": ["a" * 200_000]}),
    ("resume_token_ids", CHAT, {"messages": HELLO, "n": 11, "resume_token_ids": [[5] * 100_000] * 11}),
    ("kv_transfer_params", COMPLETIONS, {"prompt": "a", "kv_transfer_params": {"x": [[]] * 2000}}),
    ("kv_transfer_params", "/generate", {"text": "a", "kv_transfer_params": {"handoff": "a" * 2 * MIB}}),
]


@pytest.mark.parametrize(("field", "path", "body"), TOO_MUCH)
def test_a_product_of_legal_fields_is_refused_by_field(field, path, body):
    with pytest.raises(RequestError) as refused:
        prepare_body(input_processor(vocab_size=4096), path, body)
    assert (refused.value.status, refused.value.field) == (400, field)


def test_what_is_large_but_cheap_or_may_end_early_is_accepted(inputs):
    for path, body in [
        (COMPLETIONS, {"prompt": [PROMPT] * 256, "echo": True, "logprobs": 1, "max_tokens": 1}),
        (COMPLETIONS, {"prompt": PROMPT, "echo": True, "n": 128}),
        (COMPLETIONS, {"prompt": "a", "n": 128, "logprobs": 20, "stream": True, **ENDLESS}),
        (COMPLETIONS, {"prompt": [[5]] * 1024, "logit_bias": dict.fromkeys(range(200), 1)}),
        (CHAT, {"messages": HELLO, "n": 128, "logprobs": True, "top_logprobs": 20}),
        ("/generate", {"input_ids": PROMPT, "n": 128, "logprob_start_len": 1990, **SCORED}),
    ]:
        assert prepare_body(inputs, path, body).batch


@pytest.mark.parametrize(
    ("path", "body", "field"),
    [
        (COMPLETIONS, {"prompt": ["a", "b", ""], "add_special_tokens": False}, "prompt"),
        (COMPLETIONS, {"prompt": ["a", [5], [-1], [5]]}, "prompt"),
        (COMPLETIONS, {"prompt": [[5], [5], PROMPT], "max_tokens": 130_000}, "max_tokens"),
        ("/generate", {"input_ids": [[5], [5], []]}, "input_ids"),
    ],
)
def test_the_error_for_a_list_of_prompts_names_the_bad_one(inputs, path, body, field):
    with pytest.raises(RequestError, match="at index 2 of the batch") as refused:
        prepare_body(inputs, path, body)
    assert refused.value.field == field


class Stream:
    """One choice, for which the test plays the engine."""

    def __init__(self, inputs, account, path=COMPLETIONS, body=None):
        self.prepared = prepare_body(inputs, path, body or {"prompt": "a", "stream": True})
        [processed], self.aborted = self.prepared.batch, []
        logprobs = processed.request.params.logprobs
        self.collector = RequestOutputCollector(1, self.aborted.append, account, logprobs)
        self.processor = OutputProcessor(processed, self.collector, inputs.tokenizer, ())
        self.writer = routes.ROUTES[path].writer(self.prepared, [self.processor], inputs.tokenizer, "tiny")

    def generate(self, count):
        for _ in range(count):
            self.collector.put(EngineCoreOutput(0, [70]))


@pytest.fixture
def budget(monkeypatch):
    """A request may hold 100 tokens, and all of them together 150."""
    monkeypatch.setattr(output_budget, "MAX_REQUEST_BYTES", 100 * token_bytes(None))
    monkeypatch.setattr(output_budget, "MAX_TOTAL_BYTES", 150 * token_bytes(None))
    return OutputBudget()


async def status_of(stream):
    with pytest.raises(RequestError) as ended:
        await stream.processor.get()
    assert stream.aborted == [None] and not stream.collector.unread
    return ended.value.status


def test_a_stream_may_be_of_any_length_but_not_fall_any_distance_behind(inputs, budget):
    async def run():
        stream = Stream(inputs, OutputAccount(budget))
        for _ in range(5):
            stream.generate(100)
            assert len((await stream.processor.get())[0].token_ids) == 100 and not budget.used_bytes
        stream.generate(101)
        assert await status_of(stream) == 400 and not budget.used_bytes

    asyncio.run(run())


def test_a_whole_reply_is_limited_over_all_of_its_prompts(inputs, budget):
    async def run():
        account = OutputAccount(budget, keeps_output=True)
        first, second = Stream(inputs, account), Stream(inputs, account)
        for stream in (first, second):
            stream.generate(50)
            await stream.processor.get()
        second.generate(1)
        assert [await status_of(first), await status_of(second)] == [400, 400]

    asyncio.run(run())


def test_when_all_requests_hold_too_much_only_the_largest_is_ended(inputs, budget):
    async def run():
        stalled, other = (Stream(inputs, OutputAccount(budget)) for _ in range(2))
        stalled.generate(90)
        other.generate(70)
        assert await status_of(stalled) == 429
        assert len((await other.processor.get())[0].token_ids) == 70

    asyncio.run(run())


def test_a_whole_reply_that_nobody_reads_counts_until_it_is_cut_off(monkeypatch):
    monkeypatch.setattr(output_budget, "MAX_TOTAL_BYTES", 9 * MIB)

    async def run():
        budget, sent, stalled = OutputBudget(), [], asyncio.Event()

        async def send(message):
            sent.append(len(message.get("body", b"")))
            if sent[-1]:
                stalled.set()
                await asyncio.Future()

        response = whole_response(bytes(8 * MIB), lambda: OutputAccount(budget))
        sending = asyncio.create_task(response({}, None, send))
        await stalled.wait()
        with pytest.raises(RequestError, match="waiting for its readers"):
            OutputAccount(budget).reserve(2 * MIB)
        OutputAccount(budget).add(2 * MIB)
        await asyncio.wait_for(sending, 60)
        assert (sum(sent), budget.used_bytes) == (MIB, 2 * MIB)

    asyncio.run(run())


async def most_tokens_in_one_turn(processor, work):
    """Run `work`, and return the most tokens that it read without letting another task run."""
    task, most = asyncio.ensure_future(work), 0
    while not task.done():
        before = processor.completion_tokens
        await asyncio.sleep(0)
        most = max(most, processor.completion_tokens - before)
    await task
    return most


def test_a_long_backlog_and_a_long_resume_are_read_in_turns_with_other_streams(inputs):
    ids = random.Random(0).choices(range(40, 100), k=5000)

    async def run():
        body = {"prompt": "a", "max_tokens": 20_000, "logprobs": 0, "resume_token_ids": [ids]}
        stream, whole = Stream(inputs, None, body=body), WholeChoice()
        assert await most_tokens_in_one_turn(stream.processor, stream.processor.replay()) == TOKENS_PER_READ
        scores = [Logprobs(-position, [], []) for position in range(len(ids))]
        stream.collector.put(EngineCoreOutput(0, list(ids), "length", list(scores)))

        async def read():
            while updates := await stream.processor.get():
                whole.add(*updates)

        assert await most_tokens_in_one_turn(stream.processor, read()) == TOKENS_PER_READ
        [replayed], update = stream.processor.replayed, whole.whole()
        assert replayed.text == update.text == inputs.tokenizer.decode(ids)
        assert (update.token_ids, update.logprobs, update.finish_reason) == (ids, scores, "length")

    asyncio.run(run())


def test_a_cumulative_stream_grows_linearly(inputs, monkeypatch):
    monkeypatch.setattr(routes.generate, "_CHUNK_BYTES_PER_TOKEN", 1000)

    async def run():
        writer = Stream(inputs, None, "/generate", {"text": "a", "stream": True}).writer
        return [writer.chunk(Update(0, [70], "a", "length" if i == 2999 else None)) for i in range(3000)]

    chunks = asyncio.run(run())
    assert all(chunks[:200]) and sum(map(len, chunks)) < 3000 * 1300
    assert json.loads(chunks[-1][6:])["output_ids"] == [70] * 3000


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (COMPLETIONS, {"prompt": "a", "logprobs": 20}),
        (CHAT, {"messages": HELLO, "logprobs": True, "top_logprobs": 20}),
        ("/generate", {"text": "a", **SCORED}),
    ],
)
def test_a_reply_holds_its_logprobs_as_json_and_not_as_objects(inputs, path, body):
    count, score = 4000, Logprobs(-1.25, list(range(40, 60)), [-2.5] * 20)

    async def run():
        writer = Stream(inputs, None, path, body).writer
        update = Update(0, [70] * count, "", "length", [score] * count, [0] * count)
        tracemalloc.start()
        try:
            reply = writer.whole([update])
            return tracemalloc.get_traced_memory()[0] / len(orjson.dumps(reply))
        finally:
            tracemalloc.stop()

    assert asyncio.run(run()) < 1.5
