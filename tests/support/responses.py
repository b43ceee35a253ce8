"""Checks of /v1/responses that the server's and the router's tests share."""

import openai
import pydantic
from openai.lib.streaming.responses import ResponseStreamState
from openai.types.responses import ResponseStreamEvent

_EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
_TEXT_KEYS = {"function_call": "arguments", "custom_tool_call": "input"}


def final_response(events):
    """Check a stream against the `openai` package's types and accumulator, and return its last response."""
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    state = ResponseStreamState(input_tools=[], text_format=openai.omit)
    for event in events:
        state.handle_event(_EVENT.validate_python(event))
    response = events[-1]["response"]
    assert [event["type"] for event in events[:2]] == ["response.created", "response.in_progress"]
    assert events[-1]["type"] == f"response.{response['status']}"
    assert {name: events[0]["response"][name] for name in ("id", "created_at")}.items() <= response.items()
    assert _items(events, "done") == response["output"]
    for added, item in zip(_items(events, "added"), response["output"], strict=True):
        assert (added["id"], added.get("call_id")) == (item["id"], item.get("call_id"))
        deltas = [e["delta"] for e in events if e["type"].endswith(".delta") and e["item_id"] == item["id"]]
        assert item["type"] == "tool_search_call" or "".join(deltas) == _text(item)
    return response


def _items(events, stage):
    return [event["item"] for event in events if event["type"] == f"response.output_item.{stage}"]


def _text(item):
    return (
        item["content"][0]["text"] if "content" in item else item[_TEXT_KEYS.get(item["type"], "arguments")]
    )


def said(response):
    """Return the output as (name or type, text) pairs, which have nothing random in them."""
    return [(item.get("name", item["type"]), _text(item)) for item in response["output"]]
