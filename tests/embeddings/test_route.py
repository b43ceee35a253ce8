"""/v1/embeddings on a server whose checkpoint is a base model that pools by the mean, and on a router."""

import numpy as np
import openai
import pytest
from msgspec.structs import replace

from atomlike.errors import RequestError
from atomlike.server.routes.embeddings import MAX_INPUTS
from tests.router.fake_workers import FakeWorker, metric, routed
from tests.router.tools import in_a_loop
from tests.server.tools import CONTEXT, HELLO, input_processor, prepare_body, refusal
from tests.support import pd
from tests.support.embedders import embedder, oracle_embedding

PATH = "/v1/embeddings"
TEXTS = ["The lighthouse keeper trims his lamp at dusk.", "é", "Rain on the harbour. " * 3]
FLAGS = "--dtype", "float32", "--max-model-len", 64, "--max-num-batched-tokens", 24


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = embedder(tmp_path_factory.mktemp("model"), "mistral", "mean", headless=True)
    with pd.server(model, *FLAGS, "--served-model-name", "tiny") as started:
        yield started
        pd.wait_for_idle(started)
        assert "Traceback" not in started.log


def tokenize(server, text):
    return server.json("/tokenize", {"prompt": text})["tokens"]


def vectors(server, **body):
    data = server.json(PATH, body)["data"]
    assert [entry["index"] for entry in data] == list(range(len(data)))
    return np.array([entry["embedding"] for entry in data], np.float32)


def test_the_openai_client_gets_the_embeddings_of_transformers(server):
    ids = [tokenize(server, text) for text in TEXTS]
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
        reply = client.embeddings.create(model="tiny", input=TEXTS)  # It asks for base64.
        short = client.embeddings.create(model="tiny", input=ids[0], dimensions=8).data[0].embedding
    ours = np.array([entry.embedding for entry in reply.data], np.float32)
    np.testing.assert_allclose(ours, [oracle_embedding("mistral", each, "mean") for each in ids], atol=2e-5)
    np.testing.assert_allclose(short, oracle_embedding("mistral", ids[0], "mean", dimensions=8), atol=2e-5)
    assert reply.usage.prompt_tokens == reply.usage.total_tokens == sum(map(len, ids))
    for given, wanted in ((TEXTS, ours), (ids, ours), (TEXTS[2], ours[2:]), ([ids[0], TEXTS[1]], ours[:2])):
        np.testing.assert_array_equal(vectors(server, input=given), wanted)
    for field in ("normalize", "use_activation"):
        raw = oracle_embedding("mistral", ids[0], "mean", normalize=False)
        np.testing.assert_allclose(vectors(server, input=TEXTS[0], **{field: False})[0], raw, atol=2e-4)


def test_a_large_batch_keeps_its_order(server):
    """Its body goes to the preprocess pool, and its reply is written in a thread."""
    wanted = np.tile(vectors(server, input=[[5], [6], [7]]), (300, 1))
    np.testing.assert_array_equal(vectors(server, input=[[5], [6], [7]] * 300, priority=1), wanted)


def test_a_long_input_is_cut_only_if_asked(server):
    text = TEXTS[0] * 9
    ids = tokenize(server, text)
    assert refusal(server, PATH, {"input": text}) == (400, "input")
    for given in (text, ids):
        cut = vectors(server, input=given, truncate_prompt_tokens=-1)
        np.testing.assert_array_equal(cut, vectors(server, input=ids[:64]))
        cut = vectors(server, input=given, truncate_prompt_tokens=9, truncation_side="left")
        np.testing.assert_array_equal(cut, vectors(server, input=ids[-9:]))


@pytest.mark.parametrize(
    ("field", "values"),
    [
        ("input", [None, "", [], [[]], ["a", ""], [331], [5, "a"], 5, ["a"] * (MAX_INPUTS + 1)]),
        ("dimensions", [0, 73, 1.5]),
        ("truncate_prompt_tokens", [0, -2, 65]),
        ("encoding_format", ["bytes"]),
        ("embed_dtype", ["float16"]),
        ("data_parallel_rank", [1]),
    ],
)
def test_a_bad_field_is_named(server, field, values):
    for value in values:
        assert refusal(server, PATH, {"input": "a", field: value}) == (400, field)


def test_a_model_with_no_head_is_healthy_and_refuses_to_generate(server):
    assert refusal(server, PATH, {"input": "a", "model": "other"}) == (404, "model")
    for path in ("/v1/completions", "/v1/chat/completions", "/v1/messages", "/generate"):
        own = {"/v1/completions": {"prompt": "a"}, "/generate": {"text": "a"}}
        status, reply = server.request(path, own.get(path, {"messages": HELLO, "max_tokens": 1}))
        assert status == 400 and b"has no LM head" in reply
    assert server.json("/health_generate") and server.json("/get_model_info")["is_generation"] is False
    assert f"curl {server.url}{PATH} " in server.log


def test_the_cost_of_one_request_is_limited():
    inputs = input_processor()
    with pytest.raises(RequestError, match="more than 1048576 tokens in all"):
        prepare_body(inputs, PATH, {"input": [[5] * CONTEXT] * 9})
    inputs.info = replace(inputs.info, hidden_size=8192)
    with pytest.raises(RequestError, match="ask for base64"):
        prepare_body(inputs, PATH, {"input": [[5]] * MAX_INPUTS})
    prepared = prepare_body(inputs, PATH, {"input": [[5]] * MAX_INPUTS, "encoding_format": "base64"}, "key")
    assert {processed.request.cache_salt for processed in prepared.batch} == {"key"}


@in_a_loop
async def test_the_router_asks_one_prefill_worker_and_fails_over_to_decode():
    body = {"input": ["a", "b"]}
    prefill, decode = FakeWorker(reply=b'{"by": "prefill"}'), FakeWorker(reply=b'{"by": "decode"}')
    async with routed(decode, prefill_workers=[prefill]) as client:
        reply = await client.post(PATH, json=body | {"kv_transfer_params": {"do_remote_decode": True}})
        assert await reply.json() == {"by": "prefill"}
        assert (prefill.bodies, decode.bodies, prefill.released) == ([body], [], [])
        prefill.status = 503
        assert await (await client.post(PATH, json=body)).json() == {"by": "decode"}
        assert await metric(client, "router_failovers_total") == 1
        decode.status = 400
        assert (await client.post(PATH, json=body)).status == 400 and len(decode.bodies) == 2


@pytest.mark.slow
def test_a_disaggregated_fleet_embeds_even_after_losing_prefill(tmp_path):
    model = embedder(tmp_path, "qwen3_next", "last")
    with pd.deployment(model, "shm", FLAGS, FLAGS) as (prefill, decode, router):
        ours = vectors(router, input=TEXTS)
        wanted = [oracle_embedding("qwen3_next", tokenize(router, text), "last") for text in TEXTS]
        np.testing.assert_allclose(ours, wanted, atol=2e-5)
        assert prefill.metric("prompt_tokens_total") > decode.metric("prompt_tokens_total") == 0
        pd.wait_for_idle(prefill)
        prefill.kill()
        np.testing.assert_array_equal(vectors(router, input=TEXTS), ours)
