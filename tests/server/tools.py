"""Helpers for the server's tests.

The model has random weights. To make it say a given text, a test passes that text as the only `choice`.
"""

import json
import socket

from atomlike.config import make_config
from atomlike.frontend.input_processor import InputProcessor
from atomlike.frontend.tokenizer_bundle import load_bundle
from atomlike.protocol.cache_spec import CacheGroup, CacheKind
from atomlike.protocol.executor import MonoInfo, WorkerInfo
from atomlike.server import routes
from tests.support.checkpoints import EOS, VOCAB_SIZE, tiny

KEYS = ("first-key", "second-key")
CONTEXT = 131072
TEMPLATE = (
    "{% if tools %}<|im_start|>system\nCall with <tool_call>: {{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}"
    "{% for _ in range(spin | default(0)) %}{% for _ in range(spin) %}{% endfor %}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{{ '<think>\n' if enable_thinking else '<think></think>' if enable_thinking is false }}{% endif %}"
)
HELLO = [{"role": "user", "content": "Hello"}]
WEATHER = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Zürich"]}, "metric": {"type": "boolean"}},
    "required": ["city", "metric"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "Today's", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "now", "description": "The time", "parameters": {}}},
]
FLAT_TOOLS = [{"type": "function", **tool["function"]} for tool in TOOLS]  # As /v1/responses takes them.
SPEECH = (
    "<think>Hm 🙂.</think>Let me see.\n"
    '<tool_call>{"name": "weather", "arguments": {"city": "Zürich"}}</tool_call>'
    '<tool_call>{"name": "now", "arguments": {}}</tool_call>'
)


def long_model():
    return tiny("llama", max_position_embeddings=CONTEXT)


def worker_info(blocks=CONTEXT // 16, vocab_size=VOCAB_SIZE):
    """Return what an engine would report for `long_model`, for tests that start none."""
    return WorkerInfo(
        architecture="LlamaForCausalLM",
        fingerprint="",
        device="cpu",
        dtype="float32",
        kv_cache_dtype="float32",
        threads=1,
        vocab_size=vocab_size,
        eos_token_ids=(EOS,),
        max_model_len=CONTEXT,
        max_num_batched_tokens=512,
        max_num_seqs=8,
        groups=(CacheGroup(kind=CacheKind("paged"), blocks=blocks, block_tokens=16),),
        depth=1,
        async_scheduling=False,
        ops={},
        mono=MonoInfo(enabled=False),
    )


def input_processor(**info):
    return InputProcessor(
        load_bundle(make_config(model=long_model(), chat_template=TEMPLATE)), worker_info(**info)
    )


def prepare_body(inputs, path, body, caller=""):
    return routes.prepare(inputs, path, json.dumps(body).encode(), caller, ["tiny"])


def refusal(server, path, body, headers=None):
    """Return the status, and the field that is blamed."""
    status, reply = server.request(path, body, headers)
    assert status != 200, reply
    error = json.loads(reply)["error"]
    assert error["message"].startswith(error["param"] or "") and error["type"]
    return status, error["param"]


def joined(events, index=0):
    """Join one choice of a streamed completion into the shape of an unstreamed one."""
    parts = [choice for event in events for choice in event["choices"] if choice["index"] == index]
    assert [part["finish_reason"] is None for part in parts] == [True] * (len(parts) - 1) + [False]
    whole = {**parts[0], **parts[-1], "text": "".join(part["text"] for part in parts)}
    if "token_ids" in whole:
        whole["token_ids"] = [token for part in parts for token in part["token_ids"]]
    if whole["logprobs"]:
        whole["logprobs"] = {
            key: [x for part in parts for x in part["logprobs"][key]] for key in whole["logprobs"]
        }
    return whole


def connect(server, path, body, length=None):
    """Send a request, and return its socket without reading from it."""
    data = json.dumps(body).encode()
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=120)
    head = f"POST {path} HTTP/1.1\r\nHost: x\r\nConnection: close\r\nContent-Length: {length or len(data)}"
    connection.sendall(head.encode() + b"\r\n\r\n" + data)
    return connection


def read_to_end(connection):
    with connection, connection.makefile("rb") as reply:
        return reply.read()
