"""A model with real weights calls a tool through OpenAI's client, and answers from the result."""

import json

import openai
import pytest

from atomlike import hub
from tests.support.processes import GRANITE_4, Service

pytestmark = pytest.mark.slow

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "Get the current weather in a city.", "parameters": CITY}


@pytest.fixture(scope="module")
def client():
    hub.locate(GRANITE_4, weights=True)  # The download can take longer than a server is given to start.
    with Service("serve", GRANITE_4, "--max-model-len", 1024) as server:
        yield openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


@pytest.mark.parametrize("streamed", [False, True])
def test_granite_4_calls_a_tool_and_uses_its_result(client, streamed):
    messages = [{"role": "user", "content": "What is the temperature in Oslo right now?"}]

    def ask():
        # The streamed case also has the call held to its schema by a grammar.
        tools = [{"type": "function", "function": WEATHER | {"strict": streamed}}]
        request = {
            "model": GRANITE_4,
            "messages": messages,
            "tools": tools,
            "temperature": 0,
            "max_tokens": 48,
        }
        if not streamed:
            return client.chat.completions.create(**request).choices[0]
        with client.chat.completions.stream(**request) as stream:
            return stream.get_final_completion().choices[0]

    first = ask()
    [call] = first.message.tool_calls
    assert (first.finish_reason, first.message.content or "") == ("tool_calls", "")
    assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Oslo"})
    messages += [first.message, {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 17}'}]
    second = ask()
    assert second.finish_reason == "stop" and "17" in second.message.content
