"""What a benchmark sends. `atomlike bench`'s flags and a cell's `workload` are these fields."""

import math
from typing import Annotated, Literal

from msgspec import Meta, Struct

from atomlike.bench.goodput import read_limits

_Count = Annotated[int, Meta(ge=1, lt=2**31)]
_Size = Annotated[int, Meta(ge=0, lt=2**31)]
_Scale = Annotated[float, Meta(ge=0, le=1e6)]
_Positive = Annotated[float, Meta(gt=0, le=1e6)]


def _help(text: str) -> Meta:
    return Meta(description=text)


class Workload(Struct, frozen=True, kw_only=True):
    dataset_name: Annotated[
        Literal["random", "agentic", "mooncake", "sharegpt"],
        _help("unrelated prompts, conversations, a trace, or the prompts of a ShareGPT file"),
    ] = "random"
    num_prompts: Annotated[_Count | None, _help("requests to send; default: 1000, or the whole trace")] = None
    num_warmups: Annotated[_Size, _help("unrelated requests sent first, and not counted")] = 0
    max_concurrency: Annotated[_Count | None, _help("most requests in flight; default: no limit")] = None
    request_rate: Annotated[float, Meta(gt=0), _help("requests or conversations begun a second")] = math.inf
    burstiness: Annotated[_Positive, _help("1: Poisson arrivals; less is burstier")] = 1.0
    seed: Annotated[_Size, _help("chooses the prompts, lengths and arrival times")] = 0

    endpoint: Annotated[
        str, Meta(pattern="^/.*completions$", description="a completions or chat completions path")
    ] = "/v1/completions"
    ignore_eos: Annotated[bool, _help("make every reply run to its full length")] = False
    temperature: Annotated[_Scale, _help("sampling temperature")] = 0.0
    token_ids: Annotated[bool, _help("send prompts as token ids, not text")] = False
    request_timeout: Annotated[_Positive, _help("seconds of silence that fail a request")] = 1800.0

    random_input_len: Annotated[_Count, _help("new tokens in a prompt, or in a turn")] = 1024
    random_output_len: Annotated[_Count, _help("tokens in a reply")] = 128
    random_range_ratio: Annotated[
        float, Meta(ge=0, le=1), _help("lengths are uniform from this share up to all; 0 and 1 are exact")
    ] = 1.0
    random_prefix_len: Annotated[_Size, _help("further tokens that every prompt starts with")] = 0

    agentic_turns: Annotated[_Count, _help("requests in a conversation")] = 8
    agentic_context_len: Annotated[_Size, _help("further tokens that open each conversation")] = 0

    dataset_path: Annotated[str | None, _help("the ShareGPT file, or the trace in Mooncake's format")] = None
    trace_length_scale: Annotated[_Positive, _help("multiplies the trace's lengths")] = 1.0
    trace_time_scale: Annotated[_Scale, _help("multiplies the trace's timestamps; 0: all at once")] = 1.0

    sharegpt_output_len: Annotated[_Count | None, _help("tokens in a reply; default: as in the file")] = None
    sharegpt_context_len: Annotated[
        _Count | None, _help("most tokens in a prompt and its reply; default: 2048, and 1024 in the prompt")
    ] = None

    # These are milliseconds, by the latency's name. They change what is reported, and not what is sent.
    goodput: Annotated[dict[str, float], read_limits] = {}

    @property
    def chat(self) -> bool:
        return self.endpoint.endswith("/chat/completions")
