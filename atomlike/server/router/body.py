"""Reads and edits the top-level fields of a JSON body.

Each value stays as the bytes in which it arrived until it is asked for. A long prompt or list of token ids
is therefore never parsed, and reaches the worker unchanged. A client's body costs a few passes over its
bytes, and never a Python object for each of its items.
"""

import codecs
import contextlib
import itertools
import json
import re
import secrets
from typing import Any, TypeVar

import msgspec
from msgspec import Raw

from atomlike.errors import RequestError
from atomlike.server.http.limits import SMALL_BODY_BYTES
from atomlike.text.turns import BILLING_HEADER

T = TypeVar("T")
Fields = dict[str, Any]  # Each value is `Raw`, unless the router has set it.

MAX_FIELDS = 1024  # This bounds the fields of a request, and those of its `sampling_params`.
_PROMPT_FIELDS = (
    "cache_salt",
    "tools",
    "system",
    "messages",
    "prompt",
    "input",
    "text",
    "input_ids",
    "prompt_token_ids",
)
_SGLANG_NAMES = {"max_tokens": "max_new_tokens", "seed": "sampling_seed"}
_BATCH = re.compile(rb'\[\s*["\[]')  # This matches a list of strings or of lists, but not one of token ids.
_BILLING_LINE = re.compile(BILLING_HEADER.encode() + rb'[^"\\]*')
_FIELDS_DECODER = msgspec.json.Decoder(dict[str, Raw])
# These are what msgspec rejects and a worker accepts, each with a stand-in that msgspec accepts.
_MASKS = (
    # The escape of a surrogate, which may be half of a pair. Its stand-in has a byte that UTF-8 never uses.
    (b"\\ud", b"\\n\xfe"),
    (b"\\uD", b"\\n\xff"),
    # A random number is valid both as a value and inside a string, and no client can know it.
    *((word, b"1E%d" % secrets.randbits(40)) for word in (b"NaN", b"Infinity")),
)

encode = msgspec.json.encode


class _FieldName(str):
    """msgspec does not know this type, so it calls a hook for each name, which can count them."""


def split_fields(data: bytes | Raw) -> Fields:
    """Split a JSON object from a worker into its top-level fields."""
    try:
        return _FIELDS_DECODER.decode(data)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        raise _not_an_object() from None


def split_request(data: bytes | Raw) -> Fields:
    """Split a JSON object from a client. Like a worker, this accepts more than msgspec does."""
    with contextlib.suppress(msgspec.DecodeError, UnicodeError):
        return _split_within_limit(data)
    data = bytes(data).removeprefix(codecs.BOM_UTF8)
    try:
        if len(data) <= SMALL_BODY_BYTES:  # Python's parser is lenient, but builds every value.
            loose = json.loads(data)
            return {name: Raw(json.dumps(value)) for name, value in loose.items() if name.isprintable()}
        for word, mask in _MASKS:
            data = data.replace(word, mask)
        fields = _split_within_limit(data)
    except RequestError:
        raise
    except (msgspec.DecodeError, ValueError, AttributeError, RecursionError):
        raise _not_an_object() from None
    return {_unmask(name.encode()).decode(): Raw(_unmask(bytes(value))) for name, value in fields.items()}


def _unmask(data: bytes) -> bytes:
    for word, mask in _MASKS:
        data = data.replace(mask, word)
    return data


def _split_within_limit(data: bytes | Raw) -> Fields:
    numbers = itertools.count(1)

    def count(_: type, name: str) -> _FieldName:
        if next(numbers) > MAX_FIELDS:
            raise OverflowError  # msgspec would turn a `RequestError`, like any ValueError, into its own.
        return _FieldName(name)

    try:
        fields = msgspec.json.decode(data, type=dict[_FieldName, Raw], dec_hook=count)
    except OverflowError:
        raise RequestError("body", f"has an object with more than {MAX_FIELDS} fields") from None
    except RecursionError:
        raise _not_an_object() from None
    return {str(name): value for name, value in fields.items()}


def _not_an_object() -> RequestError:
    return RequestError("body", "is not a JSON object, or is nested too deeply")


def read(fields: Fields, name: str, kind: type[T] | Any) -> T | None:
    """Parse a small field. Returns None if it is absent, or has the wrong type, which a worker reports."""
    value = fields.get(name)
    try:
        return msgspec.json.decode(value, type=kind) if isinstance(value, Raw) else value
    except (msgspec.DecodeError, RecursionError, UnicodeError):
        return None


def nested(fields: Fields, name: str) -> Fields:
    """Split a field that holds an object. The result is empty if it holds anything else."""
    value = fields.get(name)
    return split_request(value) if isinstance(value, Raw) and memoryview(value)[:1] == b"{" else {}


def prompt_bytes(body: Fields) -> bytes:
    """Return the JSON of the fields that make up the prompt, for prefix affinity to hash.

    Claude Code's billing header is left out, as it is from the prompt.
    """
    return _BILLING_LINE.sub(b"", b"".join(body[name] for name in _PROMPT_FIELDS if name in body), count=1)


def _prompt_batch(body: Fields) -> Raw | None:
    values = (body.get(name) for name in ("prompt", "text", "input_ids"))
    return next((value for value in values if value is not None and _BATCH.match(value)), None)


def has_several_prompts(body: Fields) -> bool:
    batch = _prompt_batch(body)
    return batch is not None and read({"prompts": batch}, "prompts", tuple[Raw]) is None


def _count_prompts(body: Fields) -> int:
    batch = _prompt_batch(body)
    return len(read({"prompts": batch}, "prompts", list[Raw]) or [batch])


def _sampling_value(path: str, body: Fields, name: str) -> int | None:
    """Return the value that a worker will use for `n`, `max_tokens` or `seed`, or None if none is given.

    These fields have several spellings, and the order here must be the server's. The server's own code cannot
    be called, because it needs the whole request parsed. tests/router/test_body.py compares the two.
    """
    places = [(body, name)]
    if path == "/generate":
        params = nested(body, "sampling_params")
        places = [(params, _SGLANG_NAMES.get(name, name)), (params, name), *places]
    elif name == "max_tokens" and path != "/v1/messages":
        places = [(body, "max_completion_tokens"), *places]
    return next((value for place in places if (value := read(*place, int)) is not None), None)


def count_choices(path: str, body: Fields) -> int:
    """This lists the prompts, so call it only once a worker has accepted their number."""
    return _count_prompts(body) * (_sampling_value(path, body, "n") or 1)


def wants_no_tokens(path: str, body: Fields) -> bool:
    return _sampling_value(path, body, "max_tokens") == 0


def ensure_seed(path: str, body: Fields) -> None:
    """Add a seed if there is none, so that after a failover the next worker samples the same tokens."""
    # A batch of prompts gets no seed, because one seed would correlate their samples. A malformed seed is
    # left for the worker to reject.
    unseeded = _sampling_value(path, body, "seed") is None and bytes(body.get("seed", b"null")) == b"null"
    if unseeded and not has_several_prompts(body):
        body["seed"] = secrets.randbits(53)


def prefill_request(body: Fields) -> Fields:
    """Return the request that makes a prefill worker compute the prompt and hold its KV for decode."""
    dropped = ("stream_options", "resume_token_ids", "return_prompt_token_ids")
    request = {name: value for name, value in body.items() if name not in dropped}
    if "max_completion_tokens" in request:
        request["max_completion_tokens"] = 1
    return request | {
        "stream": False,
        "max_tokens": 1,
        "return_token_ids": True,  # With the ids, decode need not tokenize the prompt again.
        "kv_transfer_params": {"do_remote_decode": True, "do_remote_prefill": False},
    }


def extract_ticket(reply: bytes) -> Fields:
    """Return the `kv_transfer_params` for decode from prefill's reply. They are empty if it has none."""
    fields = split_fields(reply)
    ticket = nested(fields, "kv_transfer_params")
    if ticket and "prompt_token_ids" in fields:
        ticket["prompt_token_ids"] = fields["prompt_token_ids"]
    return ticket


def says_engine_died(reply: bytes) -> bool:
    """Whether a worker's error reply says that its engine stopped while it had the request."""
    with contextlib.suppress(RequestError):
        return "engine_died" in nested(split_fields(reply), "error")
    return False
