import math

import msgspec
import numpy as np
import pytest

from atomlike.errors import RequestError
from atomlike.protocol.sampling import SamplingParams

BAD = {
    "n": [0, 1_000_000, 1.5, True, None],
    "max_tokens": [-1, 0, 2**31, "3"],
    "min_tokens": [-1, 9],
    "temperature": [math.nan, math.inf, -0.1, 10**400, "hot"],
    "top_k": [-2, 0.5],
    "top_p": [0, 1.01, math.nan],
    "min_p": [-0.1, 1.1],
    "repetition_penalty": [0, math.inf],
    "presence_penalty": [2.5],
    "frequency_penalty": [-2.5],
    "logit_bias": [{1: 1e300}, {1: math.nan}, {-1: 1}, {"-1": 1}, {"x": 1}, [1]],
    "seed": [2**64, -(2**63) - 1, 1.0],
    "stop": [[""], [1], 5, ["x"] * 65, "x" * 1025],
    "stop_token_ids": [[-1], 3, "12", [1] * 1025],
    "ignore_eos": ["yes"],
    "logprobs": [-1, 21],
    "prompt_logprobs": [21],
}


@pytest.mark.parametrize("field", BAD)
def test_a_bad_value_is_refused_by_name(field):
    for value in BAD[field]:
        with pytest.raises(RequestError) as refusal:
            SamplingParams(**{"max_tokens": 8, field: value})
        assert refusal.value.field == field


def test_a_lone_string_is_one_stop():
    assert SamplingParams(stop="own fox").stop == ("own fox",)


def test_whatever_is_accepted_can_cross_to_the_engine():
    params = SamplingParams(
        max_tokens=np.int64(0),
        prompt_logprobs=0,
        temperature=np.float32(0.5),
        top_k=2**70,
        seed=2**64 - 1,
        logit_bias={"7": 1},
        stop=["half \ud83d"],
        stop_token_ids=np.arange(2),
    )
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(params), type=SamplingParams) == params
    assert (params.logit_bias, params.stop) == ({7: 1.0}, ("half \ufffd",))
