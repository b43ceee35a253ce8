"""Preparing requests, on the event loop and in the preprocess pool. These tests start no engine."""

import asyncio
import contextlib
import json
from itertools import pairwise

import psutil
import pytest

from atomlike import ipc
from atomlike.config import make_config
from atomlike.errors import RequestError
from atomlike.frontend.tokenizer_bundle import load_bundle
from atomlike.server import preprocess_pool
from atomlike.server.http.limits import MAX_BODY_BYTES
from atomlike.server.preprocess_pool import INLINE_BYTES, NUM_PROCESSES, PreprocessPool
from atomlike.server.preprocess_process import BodyChunk, PreprocessArgs
from atomlike.server.settings import ServerConfig
from tests.server.tools import (
    CONTEXT,
    HELLO,
    TEMPLATE,
    TOOLS,
    input_processor,
    long_model,
    prepare_body,
    worker_info,
)

COMPLETIONS = "/v1/completions"
CHUNK_BYTES = 64 << 10
BODIES = {
    COMPLETIONS: {"prompt": ["a", "b"], "echo": True, "resume_token_ids": [[5], [6]], "cache_salt": "s"},
    "/v1/chat/completions": {"messages": HELLO, "tools": TOOLS, "stream_options": {"include_usage": True}},
    "/v1/messages": {"messages": HELLO, "max_tokens": 3, "kv_transfer_params": {"do_remote_decode": True}},
    "/generate": {"text": ["a"], "rid": "r", "logprob_start_len": 0, "return_token_ids": True},
    "/tokenize": {"prompt": "a"},
}


def with_pool(test):
    config = make_config(model=long_model(), chat_template=TEMPLATE)
    args = PreprocessArgs(config, ServerConfig(), worker_info(), ("tiny",))

    async def run():
        with contextlib.closing(PreprocessPool(load_bundle(config), args)) as pool:
            await test(pool)

    asyncio.run(run())


def chunks_of(body, padding=0):
    data = json.dumps(body).encode() + b" " * padding
    return [data[start : start + CHUNK_BYTES] for start in range(0, len(data), CHUNK_BYTES)]


def test_a_process_prepares_and_refuses_just_as_the_event_loop_does(monkeypatch):
    async def compare(pool):
        for path, body in BODIES.items():
            inline = await pool.prepare(path, chunks_of(body), "caller")
            assert await pool.prepare(path, chunks_of(body, INLINE_BYTES), "caller") == inline
        for body, expected in (
            ({"prompt": [[5], [5] * 9], "max_tokens": CONTEXT - 5}, (400, "max_tokens")),
            ({"prompt": [5], "model": "other"}, (404, "model")),
        ):
            for padding in (0, INLINE_BYTES):
                with pytest.raises(RequestError) as refusal:
                    await pool.prepare(COMPLETIONS, chunks_of(body, padding), "")
                assert (refusal.value.status, refusal.value.field) == expected
        body = {"input": [*HELLO, {"id": "msg_a_0"}], "previous_response_id": "resp_a", "store": False}
        inline = await pool.split(chunks_of(body))
        monkeypatch.delattr(preprocess_pool, "split_body")  # Only a process can split a body now.
        assert await pool.split(chunks_of(body, INLINE_BYTES)) == inline
        with pytest.raises(RequestError, match="list of items"):
            await pool.split(chunks_of({"input": 5}, INLINE_BYTES))

    with_pool(compare)


def test_a_batch_comes_back_with_one_copy_of_its_settings():
    async def prepare(pool):
        body = {"prompt": [[5]] * 300 + [[5] * (CONTEXT - 9)], "logit_bias": dict.fromkeys(range(200), 1)}
        params = [
            each.request.params for each in (await pool.prepare(COMPLETIONS, chunks_of(body), "")).batch
        ]
        assert [each.max_tokens for each in params] == [16] * 300 + [None]
        assert len(set(map(id, params))) == 2

    with_pool(prepare)


def test_the_event_loop_runs_while_the_largest_body_is_sent(monkeypatch):
    sent, send = [0], ipc.Child.send

    def counting_send(child, message):
        sent[0] += len(message.data) if isinstance(message, BodyChunk) else 0
        send(child, message)

    async def watch(pool):
        chunks = chunks_of({"prompt": [5]}, MAX_BODY_BYTES - 100)
        preparing, totals = asyncio.create_task(pool.prepare(COMPLETIONS, chunks, "")), [0]
        while sent[0] < sum(map(len, chunks)) and not preparing.done():
            await asyncio.sleep(0)
            totals.append(sent[0])
        assert len((await preparing).batch) == 1
        assert max(after - before for before, after in pairwise(totals)) <= 256 << 10

    monkeypatch.setattr(ipc.Child, "send", counting_send)
    with_pool(watch)


def test_a_client_that_leaves_while_its_body_is_sent_does_not_affect_the_next():
    async def leave(pool):
        others = set(psutil.Process().children())
        for token in (5, 6):  # That is one for each process.
            leaving = asyncio.create_task(
                pool.prepare(COMPLETIONS, chunks_of({"prompt": [token]}, 4 << 20), "")
            )
            for _ in range(4):
                await asyncio.sleep(0)
            assert leaving.cancel()
        prepared = await pool.prepare(COMPLETIONS, chunks_of({"prompt": [7]}, INLINE_BYTES), "")
        assert prepared.batch[0].request.prompt == bytes([7, 0, 0, 0])
        assert len(set(psutil.Process().children()) - others) == NUM_PROCESSES

    with_pool(leave)


def test_each_prompt_gets_the_salt_and_its_own_resumed_tokens():
    prepared = prepare_body(input_processor(), COMPLETIONS, BODIES[COMPLETIONS], caller="caller.")
    requests = [processed.request for processed in prepared.batch]
    assert [(request.cache_salt, request.resume) for request in requests] == [
        ("caller.s", [[5]]),
        ("caller.s", [[6]]),
    ]


def test_a_default_limit_gives_way_to_a_kv_cache_that_is_smaller_than_the_context():
    prepared = prepare_body(input_processor(blocks=2), COMPLETIONS, {"prompt": [[5] * 16, [5] * 17]})
    assert [processed.request.params.max_tokens for processed in prepared.batch] == [16, None]
