"""The chaos benchmark's requests: every generating route, with a mix of the options that shape an answer."""

import random
from dataclasses import dataclass
from typing import Any

from tests.support import pd

_WORDS = ("the", "lamp", "keeper", "boat", "stair", "at", "night", "tide")
_HANG_UP_SHARE = 0.12


@dataclass(frozen=True)
class Request:
    path: str
    body: dict[str, Any]
    hang_up_after_s: float | None  # None: the client reads the whole reply


def make_request(luck: random.Random) -> Request:
    # Prompts start in one of a few ways, so that some are found in a prefix cache.
    ids = [
        *pd.ids(luck.randint(0, 300), luck.randrange(6)),
        *luck.choices(range(5, 320), k=luck.randint(1, 20)),
    ]
    text = " ".join([*_WORDS * luck.randrange(5), *luck.choices(_WORDS, k=luck.randint(1, 12))])
    messages = [{"role": "user", "content": text}]
    sampling = {"seed": luck.randrange(2**31), "max_tokens": luck.choice([1, 2, 8, 8, 24, 90])}
    option: dict[str, Any] = luck.choice(
        [
            {},
            {"temperature": 0},
            {"n": 3},
            {"stop": ["e", "at"]},
            {"presence_penalty": 0.7, "top_p": 0.9},
            {"min_tokens": 1, "top_k": 5},
            {"regex": "[a-z ]{4,30}"},
        ]
    )
    path, body = luck.choice(
        [
            ("/v1/completions", {"prompt": ids, "return_token_ids": True, **sampling, **option}),
            ("/v1/completions", {"prompt": ids, "logprobs": 2, **sampling, **option}),
            ("/v1/completions", {"prompt": text, "echo": True, "logprobs": 5, **sampling}),
            ("/v1/completions", {"prompt": [text, text[::-1]], **sampling}),
            ("/v1/chat/completions", {"messages": messages, "logprobs": True, **sampling, **option}),
            ("/v1/messages", {"messages": messages, **sampling}),
            ("/generate", {"input_ids": ids, "sampling_params": sampling | option}),
        ]
    )
    # Most clients that leave do so within the few milliseconds of the hand-off.
    hang_up_after_s = 0.3 * luck.random() ** 3 if luck.random() < _HANG_UP_SHARE else None
    return Request(path, body | {"stream": luck.random() < 0.6}, hang_up_after_s)
