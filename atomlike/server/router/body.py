"""What the router reads from a request's fields, and what it changes in them. It never parses a prompt."""

import contextlib
import re
import secrets

from msgspec import Raw

from atomlike.errors import RequestError
from atomlike.server.raw_json import Fields, nested, read, split_fields
from atomlike.text.turns import BILLING_HEADER

_PROMPT_FIELDS = (
    "cache_salt",
    "tools",
    "system",
    "instructions",
    "previous_items",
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
