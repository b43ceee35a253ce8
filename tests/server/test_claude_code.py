"""Requests to /v1/messages as Claude Code sends them."""

import json
import secrets

import anthropic
import pytest

from atomlike.errors import RequestError
from atomlike.frontend.routing import prefix_hashes
from atomlike.protocol.token_ids import count_ids, unpack_ids
from atomlike.server.raw_json import split_request
from atomlike.server.router import body as bodies
from tests.server.tools import HELLO, WEATHER, input_processor, prepare_body
from tests.support import pd

MESSAGES = "/v1/messages"
CACHED = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
TOOLS = [{"name": "weather", "input_schema": WEATHER, "defer_loading": True, **CACHED}]
USE = {"type": "tool_use", "id": "toolu_1", "name": "weather", "input": {"city": "Oslo"}}


def text(words):
    return {"type": "text", "text": words}


def billing():
    return text(f"x-anthropic-billing-header: cc_version=2.1.0; cch={secrets.token_hex(3)};")


@pytest.fixture(scope="module")
def inputs():
    return input_processor()


def prompt(inputs, path=MESSAGES, **body):
    prepared = prepare_body(inputs, path, {"messages": HELLO, "max_tokens": 1, **body})
    return inputs.tokenizer.decode(unpack_ids(prepared.batch[0].request.prompt).tolist())


def test_the_billing_line_stays_out_of_the_prompt_on_every_route(inputs):
    plain = prompt(inputs, system="Be brief.")
    assert prompt(inputs, system=[billing(), text("Be brief.")]) == plain
    assert prompt(inputs, system=f"{billing()['text']}\nBe brief.") == plain
    assert prompt(inputs, system=[billing()]) == prompt(inputs)
    translated = [{"role": "system", "content": [billing(), text("Be brief.")]}, *HELLO]
    assert prompt(inputs, "/v1/chat/completions", messages=translated) == plain
    assert "billing" in prompt(inputs, messages=[{"role": "user", "content": [billing()]}])


def test_the_billing_line_does_not_hide_a_prefix_from_the_router():
    def hashes(instruction):
        body = json.dumps({"system": [billing(), text(instruction)], "messages": HELLO}).encode()
        return list(prefix_hashes(bodies.prompt_bytes(split_request(body))))

    assert hashes("Be brief.") == hashes("Be brief.") != hashes("Be wordy.")


def test_a_session_reads_each_turn_from_the_cache(server):
    history = [{"role": "user", "content": [text(secrets.token_hex(40)) | CACHED]}]
    with anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0) as client:

        def asked():
            return {
                "model": "tiny",
                "system": [billing(), text("You are an agent.") | CACHED],
                "messages": history,
                "tools": TOOLS,
                "thinking": {"type": "adaptive"},
                "output_config": {"effort": "high"},
                "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
                "betas": ["claude-code-20250219", "context-management-2025-06-27"],
            }

        def answered():
            extra = {"cache_salt": "session", "seed": 1, "ignore_eos": True}
            return asked() | {"max_tokens": 4, "metadata": {"user_id": "u"}, "extra_body": extra}

        messages = client.beta.messages  # These add ?beta=true to the path.
        first = messages.create(**answered())
        length = messages.count_tokens(**asked()).input_tokens
        assert (first.usage.input_tokens, first.usage.cache_read_input_tokens) == (length, 0)
        [thought] = first.content
        assert thought.signature
        history += [{"role": "assistant", "content": first.content}, {"role": "user", "content": "Go on."}]
        with messages.stream(**answered()) as stream:
            at_start = next(iter(stream)).message.usage.model_dump()
            second = stream.get_final_message()
        assert second.content[0].signature
        for usage in (at_start, second.usage.model_dump()):
            assert length - 32 < usage["cache_read_input_tokens"] <= length
            assert pd.prompt_tokens(usage) == messages.count_tokens(**asked()).input_tokens
        assert messages.create(**answered()).usage.input_tokens <= 16


PAGE = {"type": "web_search_result", "title": "Tides", "url": "u", "encrypted_content": "OPAQUE"}
PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "OPAQUE"}}


@pytest.mark.parametrize(
    ("block", "shown"),
    [
        ({"type": "tool_reference", "tool_name": "tide"}, "The tool tide is available."),
        ({"type": "tool_addition", "tool": {"type": "tool_reference", "name": "tide"}}, "tide is now"),
        ({"type": "tool_removal", "tool": {"type": "tool_reference", "name": "tide"}}, "tide is no longer"),
        ({"type": "document", "title": "T", "source": {"type": "text", "data": "Noon"}}, "T\nNoon"),
        ({"type": "document", "source": {"type": "content", "content": [text("a"), text("b")]}}, "a\nb"),
        ({"type": "search_result", "title": "T", "source": "u", "content": [text("Noon")]}, "T\nu\nNoon"),
        ({"type": "compaction", "content": "So far", "encrypted_content": "OPAQUE"}, "So far"),
        ({"type": "from_next_year", "note": "Noon", "inner": [PDF]}, '"note": "Noon"'),
    ],
    ids=lambda value: value["type"] if isinstance(value, dict) else "",
)
def test_a_block_that_holds_only_text_is_shown_wherever_it_stands(inputs, block, shown):
    result = {"type": "tool_result", "tool_use_id": USE["id"], "content": [block]}
    for later in (
        [{"role": "assistant", "content": [USE]}, {"role": "user", "content": [result]}],
        *([{"role": role, "content": [block]}] for role in ("system", "assistant", "user")),
    ):
        rendered = prompt(inputs, messages=HELLO + later)
        assert shown in rendered and "OPAQUE" not in rendered


def test_what_anthropics_servers_ran_becomes_a_call_and_its_result(inputs):
    blocks = [
        text("Searching."),
        USE | {"type": "server_tool_use"},
        {"type": "web_search_tool_result", "tool_use_id": USE["id"], "content": [PAGE]},
        {"type": "fallback", "to": {"model": "OPAQUE"}},
        text("At noon."),
    ]
    turns = prompt(inputs, messages=[*HELLO, {"role": "assistant", "content": blocks}]).split("<|im_start|>")
    assert turns[2].startswith("assistant\nSearching.<tool_call>") and "Oslo" in turns[2]
    assert turns[3].startswith("tool\n") and "Tides" in turns[3] and "OPAQUE" not in turns[3]
    assert turns[4:] == ["assistant\nAt noon."]


def test_a_final_call_is_not_cut_off_as_text_to_continue(inputs):
    assert "Oslo" in prompt(inputs, messages=[*HELLO, {"role": "assistant", "content": [text("Hm."), USE]}])


def test_a_tool_that_a_block_defines_is_offered(inputs):
    definition = {"name": "tide", "input_schema": {"type": "object"}, "strict": True}
    added = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": definition}}
    messages = [*HELLO, {"role": "system", "content": [added]}]
    offered = prompt(inputs, messages=messages, tools=TOOLS).partition("<|im_end|>")[0]
    assert '"weather"' in offered and '"tide"' in offered and offered.count('"strict": true') == 1


@pytest.mark.parametrize(
    ("body", "field", "reason"),
    [
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools[0].type", "server-side"),
        ({"tools": [{"name": "tide"}]}, "tools[0].input_schema", "is required"),
        ({"messages": [{"role": "user", "content": [PDF]}]}, "messages[0].content", "PDF"),
    ],
)
def test_a_refusal_gives_the_true_cause(inputs, body, field, reason):
    with pytest.raises(RequestError, match=reason) as refusal:
        prompt(inputs, **body)
    assert refusal.value.field == field


def test_max_tokens_is_a_ceiling_and_a_long_prompt_asks_for_compaction():
    small = input_processor(blocks=8)
    request = prepare_body(small, MESSAGES, {"messages": HELLO, "max_tokens": 32000}).batch[0].request
    assert count_ids(request.prompt) + request.params.max_tokens == 128
    with pytest.raises(RequestError, match=r"prompt is too long: \d+ tokens > 127 maximum"):
        prompt(small, system="a b " * 128)


def test_a_call_that_is_cut_short_keeps_its_complete_arguments(server):
    schema = WEATHER | {"properties": {"city": {"const": "Oslo"}, "metric": {"const": "x" * 200}}}
    asked = {"tools": [{"name": "weather", "input_schema": schema}], "tool_choice": {"type": "any"}}
    asked |= {"messages": HELLO, "max_tokens": 100, "thinking": {"type": "disabled"}}
    reply = server.json(MESSAGES, asked)
    assert (reply["stop_reason"], reply["content"][0]["input"]) == ("max_tokens", {"city": "Oslo"})
