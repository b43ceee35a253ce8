"""A reader that falls behind gets several tokens in one chunk, and its stream adds up to the same reply."""

import asyncio
import json
from itertools import pairwise

import pytest

from atomlike.frontend.output_collector import RequestOutputCollector
from atomlike.frontend.output_processor import OutputProcessor
from atomlike.protocol.engine_messages import EngineCoreOutput
from atomlike.protocol.plan import Logprobs
from atomlike.server import routes
from tests.server.tools import HELLO, SPEECH, TOOLS, WEATHER, input_processor, prepare_body
from tests.support import pd

SPEECHES = {
    "everything": SPEECH,
    "only calls": SPEECH.partition("\n")[2],
    "only reasoning": "<think>Hm 🙂.</think>",
    "only text": "🙂 Let me see.",
    "only a marker": "<tool_",
}
BODIES = {
    "/v1/completions": {"prompt": "Hello", "logprobs": 0, "stop": ["me sea", '"now"']},
    "/v1/chat/completions": {"messages": HELLO, "tools": TOOLS, "logprobs": True},
    "/v1/messages": {
        "messages": HELLO,
        "max_tokens": 300,
        "tools": [{"name": "weather", "input_schema": WEATHER}, {"name": "now", "input_schema": {}}],
    },
    "/generate": {"text": "Hello", "return_logprob": True},
}


@pytest.fixture(scope="module")
def inputs():
    return input_processor()


async def stream(inputs, path, token_ids, reads):
    """Return the events that a client gets if it reads after each token count in `reads`, and at the end."""
    prepared = prepare_body(inputs, path, BODIES[path] | {"stream": True})
    [processed], tokenizer = prepared.batch, inputs.tokenizer
    collector = RequestOutputCollector(1, cancel=lambda index: None)
    processor = OutputProcessor(processed, collector, tokenizer, ())
    writer = routes.ROUTES[path].writer(prepared, [processor], tokenizer, "tiny")
    sent = b""
    for start, end in pairwise([0, *reads, len(token_ids)]):
        for position in range(start, end):
            finish_reason = "length" if position == len(token_ids) - 1 else None
            scores = None if writer.params.logprobs is None else [Logprobs(-position, [], [])]
            collector.put(EngineCoreOutput(0, [token_ids[position]], finish_reason, scores))
        sent += b"".join(map(writer.chunk, await processor.get()))
    return [json.loads(line[6:]) for line in sent.splitlines() if line.startswith(b"data: {")]


@pytest.mark.parametrize("speech", SPEECHES)
@pytest.mark.parametrize("path", BODIES)
def test_a_stream_adds_up_to_the_same_reply_however_its_tokens_are_grouped(inputs, path, speech):
    token_ids = inputs.tokenizer.encode(SPEECHES[speech], add_special_tokens=False)

    def reply_after(reads):
        return pd.fold(asyncio.run(stream(inputs, path, token_ids, reads)))

    each_token = range(1, len(token_ids))
    expected = reply_after(each_token)
    assert reply_after([]) == expected
    for count in each_token:
        assert reply_after([count]) == expected, f"one read after {count} tokens"
        assert reply_after(each_token[count - 1 :: count]) == expected, f"a read every {count} tokens"
