"""The served OpenAPI schema is true of real replies, and the app takes middleware as any FastAPI app does."""

import asyncio
import json
import urllib.request

import jsonschema_rs
import pytest

from atomlike.config import make_config
from atomlike.frontend.serving_llm import ServingLLM
from atomlike.server.app import ServerApp
from atomlike.server.http import sockets
from atomlike.server.http.auth import Keys
from atomlike.server.http.listener import listening
from atomlike.server.routes import ROUTES
from atomlike.server.settings import ServerConfig
from tests.server.tools import FLAT_TOOLS, HELLO, KEYS, SPEECH, TOOLS, WEATHER, long_model
from tests.support.processes import Service

SHORT = {"max_tokens": 12, "seed": 1, "ignore_eos": True}
# A grammar lets a model think first, and a random model that starts to think does not stop.
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
IDS = {"return_token_ids": True}
USAGE = {"stream_options": {"include_usage": True}}
VLLM = {"prompt_logprobs": 1, "stream_options": {"continuous_usage_stats": True}}
ANTHROPIC_CALL = {
    "tools": [{"name": "weather", "input_schema": WEATHER}],
    "tool_choice": {"type": "tool", "name": "weather"},
    "thinking": {"type": "disabled"},
}
SGLANG_LOGPROBS = {"return_logprob": True, "top_logprobs_num": 2, "logprob_start_len": 0}
# Between them, these bodies make each route send every field that it can.
BODIES = {
    "/v1/completions": [
        {"prompt": "Hi", **SHORT},
        {"prompt": ["Hi", "Ho"], "n": 2, "echo": True, "logprobs": 2, **SHORT, **IDS, **USAGE},
        {"prompt": "Hi", "choice": ["yes"], **IDS},
        {"prompt": "Hi", "choice": ["yes"], "stop": "s", **VLLM},
    ],
    "/v1/chat/completions": [
        {"messages": HELLO, "logprobs": True, "top_logprobs": 2, **SHORT, **IDS, **USAGE},
        {"messages": HELLO, "return_prompt_text": True, **SHORT, **VLLM},
        {"messages": HELLO, "tools": TOOLS, "choice": [SPEECH]},
        {"messages": HELLO, "tools": TOOLS, "choice": [SPEECH.partition("\n")[2]], **NO_THINKING},
    ],
    "/v1/responses": [
        {"input": "Hi", "top_logprobs": 2, **SHORT, **IDS},
        {"input": "Hi", "tools": FLAT_TOOLS, "choice": [SPEECH], "include": ["reasoning.encrypted_content"]},
        {"input": "Hi", "tools": [{"type": "custom", "name": "weather"}], "choice": [SPEECH]},
    ],
    "/v1/messages": [
        {"messages": HELLO, **SHORT, **IDS},
        {"messages": HELLO, "thinking": {"type": "enabled"}, **SHORT},
        {"messages": HELLO, "max_tokens": 300, **ANTHROPIC_CALL, **IDS},
        {"messages": HELLO, "max_tokens": 9, "logit_bias": {70: 100}, "stop_sequences": list("abcdefgh")},
    ],
    "/generate": [
        {"text": "Hi", "sampling_params": SHORT, **SGLANG_LOGPROBS, "return_text_in_logprobs": True, **IDS},
        {"text": ["Hi", "Ho"], "sampling_params": {"choice": ["yes"], "stop": "s"}, **SGLANG_LOGPROBS},
        {"text": "Hi", "sampling_params": {"choice": ["yes"]}},
    ],
    "/v1/messages/count_tokens": [{"messages": HELLO}],
    "/v1/embeddings": [{"input": "Hi"}, {"input": [[70], [71]], "encoding_format": "base64"}],
    "/tokenize": [{"prompt": "Hi", "return_token_strs": True}, {"messages": HELLO}],
    "/detokenize": [{"tokens": [70]}],
}


class SchemaChecker:
    """Sends requests to a server, and checks each reply against the schema that the server serves."""

    def __init__(self, server, headers=None):
        self.server, self.headers = server, headers
        self.document = json.loads(server.request("/openapi.json", headers=headers)[1])
        # The served schema lets later versions add fields. Here a field that it does not list must fail.
        for schema in self.document["components"]["schemas"].values():
            schema["additionalProperties"] = False

    def check(self, path, body=None, status=200):
        """Return the reply's JSON, or for a stream the list of its events."""
        actual, raw = self.server.request(path, body, self.headers)
        assert actual == status, raw
        responses = self.document["paths"][path]["get" if body is None else "post"]["responses"]
        content = responses["200" if status == 200 else "default"]["content"]
        streamed = status == 200 and bool(body and body.get("stream"))
        schema = content["text/event-stream" if streamed else "application/json"]["schema"]
        assert schema, f"{path} has no type"
        validator = jsonschema_rs.Draft202012Validator(schema | {"components": self.document["components"]})
        lines = [line[6:] for line in raw.splitlines() if line.startswith(b"data: {")] if streamed else [raw]
        replies = list(map(json.loads, lines))
        assert replies
        for reply in replies:
            validator.validate(reply)
        return replies if streamed else replies[0]


@pytest.mark.parametrize("path", ROUTES)
def test_replies_events_and_errors_match_the_schema(server, path):
    checker = SchemaChecker(server)
    for body in BODIES[path]:
        checker.check(path, body)
        if ROUTES[path].generates:
            checker.check(path, body | {"stream": True})
    checker.check(path, {"tokens": 5, "top_p": "high"}, status=400)


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/messages", "/v1/responses"])
def test_an_error_inside_a_stream_matches_the_schema(server, path):
    too_complex = {"type": "object", "properties": {i: {} for i in range(600)}}
    body = {
        "prompt": "x",
        "messages": HELLO,
        "max_tokens": 99,
        "thinking": {"type": "disabled"},
        "stream": True,
    }
    body |= {"json_schema": too_complex, "output_format": {"type": "json_schema", "schema": too_complex}}
    if path == "/v1/responses":
        body |= {"input": body.pop("prompt"), **NO_THINKING}
    events = SchemaChecker(server).check(path, body)
    assert events[-2 if path == "/v1/responses" else -1]["error"]["code"] == 400


def test_replies_without_a_tokenizer_match_the_schema(keyed):
    checker = SchemaChecker(keyed, {"x-api-key": KEYS[0]})
    assert checker.check("/health")["tokenizer"] is False
    for path in (path for path, route in ROUTES.items() if route.generates):
        body = {"prompt_token_ids": [5, 6], "messages": HELLO, "return_logprob": True, **SHORT}
        body |= {"logprobs": True} if "chat" in path else {"logprobs": 1}
        checker.check(path, body)
        checker.check(path, body | {"stream": True})


def test_control_routes_and_tickets_match_the_schema(server, tmp_path):
    flags = "--threads", 1, "--num-kv-blocks", 256, "--max-model-len", 512, "--torch-profiler-dir", tmp_path
    with Service(
        "serve", long_model(), *flags, "--kv-transfer-config", '{"kv_role": "kv_producer"}'
    ) as prefill:
        checker = SchemaChecker(prefill)
        gets, posts = (
            ["/health", "/v1/models", "/server_info", "/kv_transfer_info"],
            ["/start_profile", "/stop_profile"],
        )
        gets += ["/health_generate", "/get_server_info", "/get_model_info", "/get_load"]
        others = {
            "/metrics",
            "/openapi.json",
            "/release_kv",
            "/v1/responses/{id}",
            "/v1/responses/{id}/input_items",
            "/v1/models/{id}",
        }
        assert set(checker.document["paths"]) == {*ROUTES, *gets, *posts, *others}
        for path in gets:
            checker.check(path)
            SchemaChecker(server).check(path)
        for path in posts:
            checker.check(path, {})
        for path in (path for path, route in ROUTES.items() if route.generates):
            body = BODIES[path][0] | {"kv_transfer_params": {"do_remote_decode": True}}
            assert checker.check(path, body)["kv_transfer_params"]
            assert any(
                "kv_transfer_params" in event for event in checker.check(path, body | {"stream": True})
            )


def test_the_schema_says_which_routes_need_a_key_and_docs_shows_it(server, keyed):
    document = SchemaChecker(keyed, {"x-api-key": KEYS[0]}).document
    assert [name for scheme in document["security"] for name in scheme] == ["bearer", "x-api-key"]
    assert document["paths"]["/health"]["get"]["security"] == [] and {} not in document["security"]
    status, page = server.request("/docs")
    assert status == 200 and b"SwaggerUI" in page and b"/v1/chat/completions" in page
    assert keyed.request("/docs")[0] == 401


def test_a_stream_passes_through_added_middleware():
    seen = []

    def tracing(app):
        async def call(scope, receive, send):
            async def traced_send(message):
                if message["type"] == "http.response.start":
                    message["headers"] = [*message["headers"], (b"x-traced", b"yes")]
                seen.append(message.get("body", b""))
                await send(message)

            await app(scope, receive, traced_send)

        return call

    def fetch(url):
        body = json.dumps({"prompt": [5], "stream": True, **SHORT}).encode()
        with urllib.request.urlopen(f"{url}/v1/completions", body, timeout=120) as reply:
            return reply.headers["x-traced"], reply.read()

    async def serve_one():
        async with ServingLLM(make_config(model=long_model(), threads=1, num_kv_blocks=64)) as llm:
            app = ServerApp(llm, ServerConfig(), Keys())
            app.add_middleware(tracing)
            with sockets.reserve("127.0.0.1", 0) as sock:
                async with listening(app, sock):
                    return await asyncio.to_thread(fetch, sockets.url_of(sock))

    header, body = asyncio.run(serve_one())
    assert header == "yes" and body == b"".join(seen)
    assert b'"finish_reason":"length"' in body and seen[-1] == b"data: [DONE]\n\n"
