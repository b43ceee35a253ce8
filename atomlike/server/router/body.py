"""JSON objects whose values stay as the bytes they came in, so that no prompt or id blob is ever parsed."""

import json
import re
import secrets
from typing import Any, TypeVar

import msgspec
from msgspec import Raw

from atomlike.errors import RequestError

T = TypeVar("T")
Fields = dict[str, Any]  # each value is Raw, or was put there by the router

ID_FIELDS = ("prompt_token_ids", "prompt_token_ids_b64")
_PROMPT_FIELDS = ("tools", "system", "messages", "prompt", "text", "input_ids", "prompt_token_ids")
_SGLANG_NAMES = {"max_tokens": "max_new_tokens", "seed": "sampling_seed"}
_SEVERAL = re.compile(rb'\[\s*["\[]')
_FIELDS_DECODER = msgspec.json.Decoder(dict[str, Raw])

encode = msgspec.json.encode


def split_fields(data: bytes | Raw) -> Fields:
    try:
        try:
            return _FIELDS_DECODER.decode(data)
        except msgspec.DecodeError:
            # Half a surrogate pair, which the workers mend and msgspec refuses.
            loose = json.loads(bytes(data))
            return {name: Raw(json.dumps(value)) for name, value in loose.items() if name.isprintable()}
    except (ValueError, AttributeError, RecursionError):
        raise RequestError("body", "is not a JSON object, or is nested too deeply") from None


def read(fields: Fields, name: str, kind: type[T] | Any = Any) -> T | None:
    """A small field's value. None if it is absent or of another type, which a worker will report."""
    value = fields.get(name)
    try:
        return msgspec.json.decode(value, type=kind) if isinstance(value, Raw) else value
    except (msgspec.DecodeError, RecursionError, UnicodeError):
        return None


def nested(fields: Fields, name: str) -> Fields:
    value = fields.get(name)
    return split_fields(value) if isinstance(value, Raw) and memoryview(value)[:1] == b"{" else {}


def prompt_bytes(body: Fields) -> bytes:
    return b"".join(body[name] for name in _PROMPT_FIELDS if name in body)


def _several_prompts(body: Fields) -> Raw | None:
    values = (body.get(name) for name in ("prompt", "text", "input_ids"))
    return next((value for value in values if value and _SEVERAL.match(value)), None)


def count_prompts(body: Fields) -> int:
    several = _several_prompts(body)
    return len(read({"prompts": several}, "prompts", list[Raw]) or [several])


def _sampling_value(path: str, body: Fields, name: str) -> int | None:
    """Return the value that a worker will use for `n`, `max_tokens` or `seed`, or None if none is given."""
    places = [(body, name)]
    if path == "/generate":
        params = nested(body, "sampling_params")
        places = [(params, _SGLANG_NAMES.get(name, name)), (params, name), *places]
    elif name == "max_tokens" and path != "/v1/messages":
        places = [(body, "max_completion_tokens"), *places]
    return next((value for place in places if (value := read(*place, int)) is not None), None)


def count_choices(path: str, body: Fields) -> int:
    return count_prompts(body) * (_sampling_value(path, body, "n") or 1)


def wants_no_tokens(path: str, body: Fields) -> bool:
    return _sampling_value(path, body, "max_tokens") == 0


def ensure_seed(path: str, body: Fields) -> None:
    """With a seed, another worker goes on with the tokens that this one would have drawn."""
    # One seed for several prompts would tie their draws together. A malformed seed is left for the worker.
    unseeded = _sampling_value(path, body, "seed") is None and bytes(body.get("seed", b"null")) == b"null"
    if unseeded and count_prompts(body) == 1:
        body["seed"] = secrets.randbits(53)


def prefill_request(body: Fields) -> Fields:
    leg = {name: value for name, value in body.items() if name not in ("stream_options", "resume_token_ids")}
    leg.pop("return_prompt_token_ids", None)
    if "max_completion_tokens" in leg:
        leg["max_completion_tokens"] = 1
    return leg | {
        "stream": False,
        "max_tokens": 1,
        "return_token_ids": True,  # so that decode need not tokenize
        "kv_transfer_params": {"do_remote_decode": True, "do_remote_prefill": False},
    }


def extract_ticket(reply: bytes) -> Fields:
    """The `kv_transfer_params` for decode, from prefill's reply. Empty if it has none."""
    fields = split_fields(reply)
    ticket = nested(fields, "kv_transfer_params")
    if ticket and "prompt_token_ids" in fields:
        ticket["prompt_token_ids"] = fields["prompt_token_ids"]
    return ticket
