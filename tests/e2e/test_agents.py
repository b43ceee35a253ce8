"""Agent frameworks finish a tool loop on their defaults, and a conversation outlives a server."""

import asyncio
import json
from typing import Literal

import openai
import pytest

from tests.support import pd
from tests.support.agent_model import ANSWER, RESULT, THOUGHT, save_agent_model
from tests.support.cutter import cutter
from tests.support.processes import Service
from tests.support.responses import final_response, said

pytestmark = pytest.mark.slow

PATH, QUESTION = "/v1/responses", "What is the weather in Oslo?"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
ASK = {"model": "agent", "tools": [{"type": "function", "name": "weather", "parameters": CITY}]}
FIRST_TURN = [("reasoning", THOUGHT), ("weather", '{"city": "Oslo"}')]


@pytest.fixture(scope="module")
def services(tmp_path_factory):
    model, name = save_agent_model(tmp_path_factory.mktemp("agent")), ("--served-model-name", "agent")
    servers = pd.server(model, *name), pd.prefill(model, "shm", *name), pd.decode(model, "shm", *name)
    with pd.running(*servers) as (plain, prefill, decode), cutter(decode) as cut:
        # A prefill server can also answer by itself, so it serves as the second replica.
        replicas = Service("route", "--worker", plain.url, prefill.url, "--policy", "round_robin")
        with pd.running(replicas, pd.router([prefill], [cut])) as routers:
            yield {"server": plain, "router": routers[0], "pd": routers[1], "decode": decode, "cut": cut}


@pytest.fixture(params=["server", "router", "pd"])
def base_url(request, services, monkeypatch):
    """Point the clients at a service through the environment, which is all that their users have to set."""
    monkeypatch.setenv("OPENAI_BASE_URL", f"{services[request.param].url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    yield
    if request.param == "pd":
        assert services["decode"].metric("kv_transfer_bytes_total") > 0


@pytest.fixture
def weather():
    def weather(city: Literal["Oslo"]) -> str:
        """Today's weather."""
        weather.cities.append(city)
        return RESULT

    weather.cities = []
    return weather


def result_for(response):
    return [{"type": "function_call_output", "call_id": response["output"][-1]["call_id"], "output": RESULT}]


@pytest.mark.usefixtures("base_url")
@pytest.mark.parametrize("stream", [False, True])
def test_the_openai_client(stream):
    def create(**fields):
        if not stream:
            return client.responses.create(**ASK, **fields)
        with client.responses.stream(**ASK, **fields) as events:
            return events.get_final_response()

    with openai.OpenAI() as client:
        first = create(input=QUESTION)
        result = result_for(first.to_dict())
        assert create(input=result, previous_response_id=first.id).output_text == ANSWER
        assert (
            create(input=[{"role": "user", "content": QUESTION}, *first.output, *result]).output_text
            == ANSWER
        )
        assert create(input=[{"role": "user", "content": QUESTION}, *result]).output_text == ""
        assert said(client.responses.retrieve(first.id).to_dict()) == FIRST_TURN


@pytest.mark.usefixtures("base_url")
@pytest.mark.parametrize("mode", ["whole", "streamed", "chained"])
def test_the_agents_sdk(weather, mode):
    import agents

    agents.set_tracing_disabled(True)
    agent = agents.Agent(
        "Forecaster", instructions="Be brief.", model="agent", tools=[agents.function_tool(weather)]
    )

    async def run():
        async with openai.AsyncOpenAI() as client:  # The SDK's shared client would outlive this event loop.
            config = agents.RunConfig(model_provider=agents.OpenAIProvider(openai_client=client))
            if mode != "streamed":
                chained = mode == "chained"
                return await agents.Runner.run(
                    agent, QUESTION, run_config=config, auto_previous_response_id=chained
                )
            result = agents.Runner.run_streamed(agent, QUESTION, run_config=config)
            async for _ in result.stream_events():
                pass
            return result

    assert asyncio.run(run()).final_output == ANSWER and weather.cities == ["Oslo"]


@pytest.mark.usefixtures("base_url")
@pytest.mark.parametrize("stream", [False, True])
def test_pydantic_ai(services, weather, stream):
    import pydantic_ai

    async def run():
        async with pydantic_ai.Agent("openai:agent", tools=[weather]) as agent:
            if not stream:
                return await agent.run(QUESTION)
            async with agent.run_stream(QUESTION) as result:
                assert await result.get_output() == ANSWER
                return result

    reply = asyncio.run(run()).response
    assert (reply.text, weather.cities) == (ANSWER, ["Oslo"])
    assert reply.provider_response_id.startswith("resp_")


def test_a_stream_can_move_after_any_event_and_is_stored_whole(services):
    front, cut, body = services["pd"], services["cut"], ASK | {"input": QUESTION}
    expected = final_response(services["server"].stream(PATH, body))
    assert said(expected) == FIRST_TURN
    for count in range(100):
        cut.events, before = count, cut.cuts
        events = front.stream(PATH, body)
        response = final_response(events)
        assert said(response) == FIRST_TURN and "token_ids" not in json.dumps(events)
        for name in ("output_tokens", "output_tokens_details"):
            assert response["usage"][name] == expected["usage"][name]
        assert front.json(f"{PATH}/{response['id']}") == response
        if cut.cuts == before:
            break
    cut.events = None
    assert 12 < count < 99


def test_a_conversation_goes_on_after_the_worker_that_began_it_dies(services):
    """This comes last, because it kills a server."""
    front, plain = services["router"], services["server"]
    firsts = [front.json(PATH, ASK | {"input": QUESTION}) for _ in range(2)]
    assert sum(first["id"] in plain.log for first in firsts) == 1
    assert {plain.request(f"{PATH}/{first['id']}")[0] for first in firsts} == {404}
    plain.kill()
    for first in firsts:
        second = front.json(PATH, ASK | {"previous_response_id": first["id"], "input": result_for(first)})
        assert said(second) == [("message", ANSWER)] and second["previous_response_id"] == first["id"]
