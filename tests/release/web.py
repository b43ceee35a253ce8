"""Facts about HTTP: request fields, replies and metrics, of the server and of the router."""

import contextlib
import http.client
import json
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from tests.release.facts import shape
from tests.release.subject import API_KEY

# Clients branch on the values of these fields. Of the others, only the type is held.
_EXACT = {"object", "type", "role", "finish_reason", "stop_reason", "status", "owned_by", "code", "param"}
_EXACT |= {"kv_role", "kv_connector", "do_remote_prefill", "do_remote_decode"}
_HEADERS = ("WWW-Authenticate", "Retry-After", "Cache-Control")

_STREAM = {"stream": True}
_CHAT = {"messages": [{"role": "user", "content": "Hello"}], "temperature": 0}
_SHORT = {"max_tokens": 4, "ignore_eos": True, "temperature": 0}
_SCHEMA = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
_TOOLS = {"tools": [{"type": "function", "function": {"name": "weather", "parameters": _SCHEMA}}]}
_ANTHROPIC_TOOLS = {"tools": [{"name": "weather", "input_schema": _SCHEMA}], "tool_choice": {"type": "any"}}
_SGLANG = {"max_new_tokens": 4, "ignore_eos": True, "temperature": 0}
_SGLANG_SCORES = {"return_logprob": True, "top_logprobs_num": 1, "logprob_start_len": 0}
# The model is random, so a grammar makes it say what a case needs.
_THOUGHT = {"regex": "hm</think>yes", "max_tokens": 32}

# Each of these is asked for whole and as a stream.
_GENERATING = {
    "/v1/completions": {
        "plain": {"prompt": "Hello", **_SHORT, "stream_options": {"include_usage": True}},
        "scored": {"prompt": "Hi", **_SHORT, "logprobs": 0, "echo": True, "return_token_ids": True}
        | {"regex": "H+"},
        "stopped": {"prompt": "Hello", "choice": ["yes"], "max_tokens": 8},
    },
    "/v1/chat/completions": {
        "plain": {**_CHAT, **_SHORT, "stream_options": {"include_usage": True}},
        "scored": {**_CHAT, **_SHORT, "logprobs": True, "top_logprobs": 2, "return_token_ids": True},
        "tool call": {**_CHAT, **_TOOLS, "tool_choice": "required", "max_tokens": 200},
        "reasoning": {**_CHAT, **_THOUGHT, "chat_template_kwargs": {"enable_thinking": True}},
    },
    "/v1/messages": {
        "plain": {**_CHAT, **_SHORT, "logit_bias": {"70": 100}},
        "tool call": {**_CHAT, **_ANTHROPIC_TOOLS, "max_tokens": 200},
        "reasoning": {**_CHAT, **_SHORT, "logit_bias": {"70": 100}}
        | {"thinking": {"type": "enabled", "budget_tokens": 1024}},
    },
    "/generate": {
        "plain": {"text": "Hello", "sampling_params": _SGLANG},
        "scored": {"input_ids": [5, 6], "sampling_params": _SGLANG, "return_text_in_logprobs": True}
        | _SGLANG_SCORES,
        "stopped batch": {"text": ["a", "b"], "sampling_params": {"choice": ["yes"], "stop": "s"}},
    },
}
# By name: the method, the path, the body and further headers.
_OTHERS = {
    "GET /health": ("GET", "/health"),
    "HEAD /health": ("HEAD", "/health"),
    "GET /v1/models": ("GET", "/v1/models"),
    "GET /server_info": ("GET", "/server_info"),
    "POST /tokenize (text)": ("POST", "/tokenize", {"prompt": "Hello"}),
    "POST /tokenize (chat)": ("POST", "/tokenize", _CHAT),
    "POST /detokenize": ("POST", "/detokenize", {"tokens": [70, 71]}),
    "POST /v1/messages/count_tokens": ("POST", "/v1/messages/count_tokens", _CHAT),
    "POST /generate (as `curl -d` sends it)": (
        "POST",
        "/generate",
        {"text": "Hello", "sampling_params": _SGLANG},
        {"Content-Type": "application/x-www-form-urlencoded"},
    ),
    "POST /tokenize (as `curl -d` sends it)": (
        "POST",
        "/tokenize",
        {"prompt": "Hello"},
        {"Content-Type": "application/x-www-form-urlencoded"},
    ),
    "error (out of range)": ("POST", "/v1/completions", {"prompt": "a", "top_p": 2}),
    "error (out of range, streamed)": (
        "POST",
        "/v1/completions",
        {"prompt": "a", "top_p": 2, "stream": True},
    ),
    "error (wrong type)": ("POST", "/detokenize", {"tokens": "a"}),
    "error (nested field)": ("POST", "/generate", {"text": "a", "sampling_params": {"top_p": 2}}),
    "error (Anthropic's)": ("POST", "/v1/messages", {**_CHAT, "max_tokens": 1, "top_p": 2}),
    "error (not JSON)": ("POST", "/v1/chat/completions", b"{"),
    "error (too long)": ("POST", "/v1/completions", {"prompt": "a" * 2000}),
    "error (too large)": ("POST", "/v1/completions", b"", {"Content-Length": str(1 << 30)}),
    "error (other model)": ("POST", "/v1/completions", {"prompt": "a", "model": "other"}),
    "error (no such route)": ("GET", "/nothing"),
    "error (wrong method)": ("GET", "/v1/completions"),
}


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes


def ask(service, method, path, body=None, headers=None):
    data = json.dumps(body).encode() if isinstance(body, dict) else body
    usual = {"Content-Type": "application/json", "Authorization": f"Bearer {API_KEY}"}
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", service.port, timeout=120)) as connection:
        connection.request(method, path, data, usual | (headers or {}))
        reply = connection.getresponse()
        return Reply(reply.status, reply.headers, reply.read())


def _describe(name, reply):
    kind = reply.headers.get_content_type()
    facts = {f"{name} answers": f"{reply.status} {kind}"}
    facts |= {f"{name} header {key}": reply.headers[key] for key in _HEADERS if key in reply.headers}
    if kind == "text/event-stream":
        return facts | _describe_stream(name, reply.body.decode())
    if kind == "application/json" and reply.body:
        return facts | shape(name, json.loads(reply.body), exact=_EXACT)
    return facts


def _describe_stream(name, text):
    events = [
        dict(line.split(": ", 1) for line in block.splitlines()) for block in text.strip().split("\n\n")
    ]
    facts = {f"{name} ends with [DONE]": events[-1]["data"] == "[DONE]"}
    by_name = {}
    for event in events:
        if event["data"] != "[DONE]":
            by_name.setdefault(event.get("event", "chunk"), []).append(json.loads(event["data"]))
    for event, chunks in by_name.items():
        facts |= shape(f"{name} {event}", *chunks, exact=_EXACT)
    return facts


def _common_replies(service):
    facts = {}
    for path, cases in _GENERATING.items():
        for case, body in cases.items():
            whole = {key: value for key, value in body.items() if key != "stream_options"}
            facts |= _describe(f"POST {path} ({case})", ask(service, "POST", path, whole))
            facts |= _describe(f"POST {path} ({case}, streamed)", ask(service, "POST", path, body | _STREAM))
    for name, request in _OTHERS.items():
        facts |= _describe(name, ask(service, *request))
    return facts


def _keys(service):
    """Which routes are open, and both ways to give a key."""
    nobody = {"Authorization": ""}
    facts = _describe("error (no key)", ask(service, "GET", "/v1/models", headers=nobody))
    for path in "/health", "/metrics":
        facts[f"GET {path} with no key answers"] = ask(service, "GET", path, headers=nobody).status
    other_way = ask(service, "GET", "/v1/models", headers=nobody | {"x-api-key": API_KEY})
    return facts | {"GET /v1/models with x-api-key answers": other_way.status}


def server(subject, files):
    plain, prefill, decode, _ = subject.servers
    facts = _common_replies(plain) | _keys(prefill)
    for role, service in ("plain", plain), ("prefill", prefill), ("decode", decode):
        facts |= _describe(f"GET /kv_transfer_info ({role})", ask(service, "GET", "/kv_transfer_info"))
    facts |= _describe("error (no profiler folder)", ask(plain, "POST", "/start_profile"))
    for path in "/start_profile", "/stop_profile":
        facts |= _describe(f"POST {path}", ask(decode, "POST", path))

    config = json.loads(ask(plain, "GET", "/server_info").body)["config"]
    given = ("model", "device")
    facts |= {f"default of config.{key}": value for key, value in config.items() if key not in given}
    transfer = json.loads(ask(decode, "GET", "/server_info").body)["config"]["kv_transfer_config"]
    del transfer["kv_role"]
    facts |= {f"default of config.kv_transfer_config.{key}": value for key, value in transfer.items()}
    return facts | _hand_over(prefill, decode)


def _hand_over(prefill, decode):
    """Carry a ticket from prefill to decode on each route, as another project's router does."""
    facts = {}
    for path, cases in _GENERATING.items():
        body = {key: value for key, value in cases["plain"].items() if key != "stream_options"}
        first = ask(prefill, "POST", path, body | {"kv_transfer_params": {"do_remote_decode": True}})
        ticket = json.loads(first.body).get("kv_transfer_params")
        facts |= shape(f"POST {path} (prefill leg)", {"kv_transfer_params": ticket}, exact=_EXACT)
        moved = decode.metric("kv_transfer_bytes_total")
        second = ask(decode, "POST", path, body | {"kv_transfer_params": ticket})
        facts[f"POST {path} (decode leg) answers"] = second.status
        facts[f"POST {path} (decode leg) loads KV"] = decode.metric("kv_transfer_bytes_total") > moved
    return facts


def ops(subject, files):
    with subject.start_hybrid() as hybrid:
        return {"GET /server_info (Kimi-K3, -tp 2 -dcp 2) ops": set(hybrid.json("/server_info")["ops"])}


def router(subject, files):
    return _common_replies(subject.servers.router) | _keys(subject.servers.router)


def requests(subject, files):
    """Every request field, from the OpenAPI description."""
    description = subject.servers.plain.json("/openapi.json")
    facts = {}

    def alternatives(schema):
        if "$ref" in schema:
            return alternatives(description["components"]["schemas"][schema["$ref"].rpartition("/")[2]])
        nested = schema.get("anyOf") or schema.get("oneOf")
        return [each for part in nested for each in alternatives(part)] if nested else [schema]

    def visit(name, schema):
        if schema.get("default") is not None:
            facts[f"{name} default"] = schema["default"]
        for each in alternatives(schema):
            facts.setdefault(name, set()).update(
                [json.dumps(value).strip('"') for value in each.get("enum", ())]
                or [f"<{each.get('type', 'anything')}>"]
            )
            if each.get("properties"):
                facts[f"{name} needs"] = sorted(each.get("required", ()))
            for field, part in each.get("properties", {}).items():
                visit(f"{name}.{field}", part)
            if each.get("items"):
                visit(f"{name}[]", each["items"])

    for path, methods in description["paths"].items():
        facts[f"{path} methods"] = set(methods)
        if body := methods.get("post", {}).get("requestBody"):
            visit(f"POST {path} body", body["content"]["application/json"]["schema"])
    return facts


def metrics(subject, files):
    facts = {}
    for role, service in subject.servers._asdict().items():
        reply = ask(service, "GET", "/metrics")
        facts[f"{role} /metrics answers"] = f"{reply.status} {reply.headers.get_content_type()}"
        families = list(text_string_to_metric_families(reply.body.decode()))
        if role in (
            "prefill",
            "decode",
        ):  # Their families are the plain server's, which are described in full.
            facts[f"{role} has"] = {family.name for family in families}
            continue
        for family in families:
            name = f"{role} {family.name}"
            facts[f"{name} type"] = family.type
            facts[f"{name} series"] = {sample.name for sample in family.samples}
            for sample in family.samples:
                for label, value in sample.labels.items():
                    shown = "<url>" if value.startswith("http://") else value
                    facts.setdefault(f"{name} label {label}", set()).add(shown)
    return facts
