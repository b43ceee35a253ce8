"""lm-eval and schemathesis, which the `eval` extra installs."""

import json

import pytest
from hypothesis import HealthCheck, Phase, given, settings

from tests.server.tools import HELLO, TOOLS
from tests.support.processes import SMOL
from tests.support.word_problems import PROBLEMS

pytestmark = pytest.mark.slow

EXAMPLES = 12
VALID = {
    "/v1/completions": {"prompt": "x", "max_tokens": 3},
    "/v1/chat/completions": {"messages": HELLO, "max_tokens": 3, "tools": TOOLS},
    "/v1/responses": {"input": "x"},
    "/v1/messages": {"messages": HELLO, "max_tokens": 3},
    "/v1/messages/count_tokens": {"messages": HELLO},
    "/generate": {"text": "x"},
    "/tokenize": {"messages": HELLO},
    "/detokenize": {"tokens": [5]},
}


def test_lm_eval_scores_as_its_own_back_end_does(tmp_path):
    pytest.importorskip("lm_eval")
    from benchmarks.lm_eval_parity import compare

    # With no chat template, this model answers only some questions; after the others it stops at once.
    answered = [problem for problem in PROBLEMS if problem["question"].startswith(("Priya", "Mei"))]
    data = tmp_path / "problems.jsonl"
    data.write_text("\n".join(map(json.dumps, answered)))
    served, own = compare(data, SMOL, problems=2, max_tokens=12)
    assert served.texts == own.texts and all(own.texts)
    assert served.loglikelihoods == pytest.approx(own.loglikelihoods, abs=1e-3)
    assert (served.greedy, served.accuracy, served.exact_match) == (own.greedy, own.accuracy, own.exact_match)


@pytest.mark.parametrize("path", VALID)
@pytest.mark.parametrize("mode", ["positive", "negative"])
def test_schemathesis_finds_no_server_error(server, path, mode):
    schemathesis = pytest.importorskip("schemathesis")
    operation = schemathesis.openapi.from_dict(server.json("/openapi.json"))[path]["POST"]
    cases = operation.as_strategy(generation_mode=schemathesis.GenerationMode(mode))

    def send(body):
        if isinstance(body, dict) and "messages" in body and body.get("max_tokens") is None:
            body = {**body, "max_tokens": 3}  # or a chat would run to the end of the context
        if path == "/v1/responses" and isinstance(body, dict):
            body = {**body, "max_output_tokens": 3}
        status, reply = server.request(path, body)
        assert status < 500, reply

    @settings(
        max_examples=EXAMPLES,
        derandomize=True,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(cases)
    def check(case):
        if isinstance(case.body, dict):
            send(case.body)
            for name, value in case.body.items():  # alone, a field gets past the checks on the others
                send({**VALID[path], name: value})
        elif isinstance(case.body, list | str | int | bytes):
            send(case.body)

    check()
    assert server.request("/health")[0] == 200
