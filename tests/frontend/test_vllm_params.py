"""What vLLM's scripts pass to `SamplingParams` works in `LLM`, or is refused by name."""

import numpy as np
import pytest

from atomlike import LLM, RequestError, SamplingParams
from tests.server.tools import HELLO
from tests.support.checkpoints import tiny


def test_the_python_api_takes_vllms_sampling_parameters():
    params = SamplingParams(
        max_tokens=30,
        seed=1,
        allowed_token_ids=np.array([58, 59]),  # These are X and Y.
        bad_words=["XX", "YY"],
        truncate_prompt_tokens=3,
        prompt_logprobs=1,
        logprobs=0,
        stop="XYX",
        include_stop_str_in_output=True,
        spaces_between_special_tokens=False,
    )
    with LLM(tiny("llama"), threads=1) as llm:
        outputs = [*llm.generate(["ABCDE", [5, 6, 7, 8]], params), *llm.chat(HELLO, params)]
        [bare] = llm.generate("A", SamplingParams(max_tokens=4, temperature=0, logprobs=0, detokenize=False))
    assert [output.prompt_token_ids for output in outputs[:2]] == [[37, 38, 39], [6, 7, 8]]
    for output in outputs:
        assert output.text in ("XYX", "YXYX") and len(output.prompt_logprobs) == 2
    assert (bare.text, [score.rank for score in bare.logprobs]) == ("", [1] * 4)


def test_what_cannot_work_is_refused_by_name():
    with pytest.raises(TypeError, match="logits_processors"):
        SamplingParams(logits_processors=[print])
    with pytest.raises(RequestError, match=r"^stop: .*detokenize"):
        SamplingParams(stop="x", detokenize=False)
