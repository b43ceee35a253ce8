"""The parts of /v1/responses that need no server: history, custom tools' input and the store."""

import json
import random

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from atomlike.errors import RequestError
from atomlike.server.response_store import ResponseStore, StoredResponse
from atomlike.server.routes.responses.custom_input import CustomInputReader
from atomlike.server.routes.responses.history import chat_messages, pack_reasoning
from atomlike.server.routes.responses.request import ResponsesRequest
from atomlike.server.routes.responses.tools import Toolbox
from tests.server.tools import input_processor, prepare_body

USER = {"role": "user", "content": "Hello"}


def messages(*items, **fields):
    return chat_messages(msgspec.convert({"input": items, **fields}, ResponsesRequest), Toolbox())


@pytest.mark.parametrize(
    "kept",
    [
        {"content": [{"type": "reasoning_text", "text": "Hm é"}], "encrypted_content": None},
        {"content": None, "summary": [], "encrypted_content": pack_reasoning("Hm é")},
        {"summary": [{"type": "summary_text", "text": "Hm é"}], "encrypted_content": "another provider's"},
    ],
)
def test_reasoning_comes_back_in_whichever_form_the_client_kept(kept):
    call = {"type": "custom_tool_call", "call_id": "c", "name": "patch", "input": 'a"b'}
    items = USER, {"type": "reasoning", **kept}, {"role": "assistant", "content": "So."}, call
    _, turn = messages(*items)
    assert (turn["reasoning_content"], turn["content"]) == ("Hm é", "So.")
    assert json.loads(turn["tool_calls"][0]["function"]["arguments"]) == {"input": 'a"b'}
    assert messages(*items, USER, reasoning={"context": "current_turn"})[1]["reasoning_content"] is None


def test_an_image_from_a_tool_does_not_end_the_conversation():
    output = [{"type": "input_text", "text": "Here"}, {"type": "input_image", "image_url": "data:,"}]
    [result] = messages({"type": "function_call_output", "call_id": "c", "output": output})
    assert (
        result["content"][0]["text"] == "Here" and "input_image was left out" in result["content"][1]["text"]
    )


def test_truncation_drops_old_turns_however_long_they_are():
    inputs, last = input_processor(blocks=8), [{"role": "assistant", "content": "Hi"}, USER]
    inputs.info = msgspec.structs.replace(inputs.info, max_model_len=128)
    items = [{"role": "user", "content": "#" * (9 << 20)}, USER, *last]
    prepared = prepare_body(inputs, "/v1/responses", {"input": items, "truncation": "auto"})
    assert prepared.batch == prepare_body(inputs, "/v1/responses", {"input": items[1:]}).batch
    with pytest.raises(RequestError, match="context length, 128 tokens"):
        prepare_body(inputs, "/v1/responses", {"input": items[:1], "truncation": "auto"})


def read_input(pieces):
    reader = CustomInputReader()
    return "".join(map(reader.push, pieces)), reader.finish()


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.text('\\"\nu0dé🙂\0/ '), st.booleans(), st.data())
def test_a_custom_tools_input_is_streamed_exactly_however_it_is_cut(text, only_ascii, data):
    arguments = json.dumps({"input": text}, ensure_ascii=only_ascii)
    cut = data.draw(st.integers(0, len(arguments)))
    assert read_input(arguments) == read_input([arguments[:cut], arguments[cut:]]) == (text, "")
    assert read_input(arguments[:cut]) == read_input([arguments[:cut]])


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ('{"patch": "a\\nb"}', "a\nb"),
        ("{}", ""),
        ("ls -l", "ls -l"),
        ('{"a": 1, "b": 2}', '{"a": 1, "b": 2}'),
        ('{"input": "\\d+\nx\\ud83d!"}', "\\d+\nx\ufffd!"),
    ],
)
def test_a_custom_tools_input_survives_a_careless_model(arguments, text):
    assert "".join(read_input(arguments)) == text


def stored(*items):
    """Each item is a new object, as it is when a client sends it again."""
    *given, output = (bytes(bytearray(item.encode())) for item in items)
    return StoredResponse(b"reply", given, [output])


def test_a_conversation_takes_memory_in_proportion_to_its_length():
    store, items, sizes = ResponseStore(1 << 30), [], []
    for turn in range(200):
        items += [f"question {turn:03}" * 100, f"answer {turn:03}" * 100]
        store.put("a", str(turn), stored(*items))
        sizes.append(store.num_bytes)
    assert sizes[-1] == 200 * sizes[0] and store.get("a", "57") == stored(*items[:116])


def test_the_owner_who_holds_most_loses_the_least_recently_used_response():
    for max_bytes, max_responses in ((20_000, 1000), (1 << 30, 10)):
        store = ResponseStore(max_bytes, max_responses)
        store.put("quiet", "q", stored("q", "r"))
        for i in range(100):
            store.put("busy", str(i), stored(str(i) * 500, "r"))
            assert (
                store.get("busy", "0")
                and store.num_bytes <= max_bytes
                and store.num_responses <= max_responses
            )
        assert store.get("quiet", "q") and store.get("busy", "99") and not store.get("busy", "1")
        assert store.get("quiet", "99") is None and not store.delete("quiet", "99")


def test_a_response_that_cannot_fit_evicts_nothing():
    store = ResponseStore(5000)
    store.put("a", "small", stored("q", "r"))
    store.put("a", "large", stored("q" * 5000, "r"))
    assert store.get("a", "small") and not store.get("a", "large")


def test_deleting_in_any_order_keeps_the_rest_and_frees_everything():
    rng, store, expected = random.Random(0), ResponseStore(1 << 30), {}
    for _ in range(1000):
        name = str(rng.randrange(20))
        if rng.random() < 0.4:
            assert store.delete("a", name) == (expected.pop(name, None) is not None)
        else:
            expected[name] = stored(*rng.choices("xy", k=rng.randint(1, 5)))
            store.put("a", name, expected[name])
        assert {name: store.get("a", name) for name in expected} == expected
    assert all(store.delete("a", name) for name in expected)
    assert (store.num_bytes, store.num_responses) == (0, 0)
