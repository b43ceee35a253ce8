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
_SEVERAL = re.compile(rb'\[\s*["\[]')
_SKIM = msgspec.json.Decoder(dict[str, Raw])

encode = msgspec.json.encode


def skim(data: bytes | Raw) -> Fields:
    try:
        try:
            return _SKIM.decode(data)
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
    return skim(value) if isinstance(value, Raw) and memoryview(value)[:1] == b"{" else {}


def prompt_bytes(body: Fields) -> bytes:
    return b"".join(body[name] for name in _PROMPT_FIELDS if name in body)


def _several_prompts(body: Fields) -> Raw | None:
    values = (body.get(name) for name in ("prompt", "text", "input_ids"))
    return next((value for value in values if value and _SEVERAL.match(value)), None)


def count_prompts(body: Fields) -> int:
    several = _several_prompts(body)
    return len(read({"prompts": several}, "prompts", list[Raw]) or [several])


def count_choices(body: Fields) -> int:
    n = read(body, "n", int) or read(nested(body, "sampling_params"), "n", int) or 1
    return count_prompts(body) * n


def wants_no_tokens(body: Fields) -> bool:
    return 0 in (read(body, "max_tokens", int), read(nested(body, "sampling_params"), "max_new_tokens", int))


def give_seed(body: Fields) -> None:
    """With a seed, another worker goes on with the tokens that this one would have drawn."""
    seeds = (body.get("seed"), *map(nested(body, "sampling_params").get, ("seed", "sampling_seed")))
    # One seed for several prompts would tie their draws together.
    if all(seed is None or bytes(seed) == b"null" for seed in seeds) and count_prompts(body) == 1:
        body["seed"] = secrets.randbits(53)


def prefill_leg(body: Fields) -> Fields:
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


def ticket_in(reply: bytes) -> Fields:
    """The `kv_transfer_params` for decode, from prefill's reply. Empty if it has none."""
    fields = skim(reply)
    ticket = nested(fields, "kv_transfer_params")
    if ticket and "prompt_token_ids" in fields:
        ticket["prompt_token_ids"] = fields["prompt_token_ids"]
    return ticket
