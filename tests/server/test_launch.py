"""A server that is started with a line in vLLM's style, and a router in front of it."""

import json
import shutil

import openai
import pytest
from tokenizers import Tokenizer

from atomlike import LLM, SamplingParams
from tests.server.tools import HELLO, TEMPLATE, long_model
from tests.support.processes import Service

NAMES = ["org/first", "second"]
PAGE, OTHER = {"Origin": "http://page.test"}, {"Origin": "http://other.test"}


@pytest.fixture(scope="module")
def swapped(tmp_path_factory):
    """A folder with only a tokenizer, in which "x" and "y" have each other's ids, and a template."""
    folder = tmp_path_factory.mktemp("tokenizer")
    shutil.copy(long_model() / "tokenizer_config.json", folder)
    content = json.loads((long_model() / "tokenizer.json").read_text())
    vocab = content["model"]["vocab"]
    vocab["x"], vocab["y"] = vocab["y"], vocab["x"]
    (folder / "tokenizer.json").write_text(json.dumps(content))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def services(swapped):
    server = Service(
        *("serve", "--served-model-name", *NAMES, long_model(), "--threads", 1, "--tokenizer", swapped),
        *("--num-gpu-blocks-override", 64, "--swap-space", 4, "--seed", 3, "--log-level", "WARNING"),
        *("--allowed-origins", '["http://page.test"]', "--enable-admin-routes"),
        *("--default-chat-template-kwargs", '{"enable_thinking": false}'),
    )
    router = Service(
        "route", "--worker", server.url, "--allowed-origins", PAGE["Origin"], "--log-level", "error"
    )
    try:
        with server, router:
            yield server, router
    finally:
        router.kill()


@pytest.fixture(params=[0, 1], ids=["server", "router"])
def service(services, request):
    return services[request.param]


def test_every_name_is_listed_found_and_answered_to(service):
    with openai.OpenAI(base_url=f"{service.url}/v1", api_key="none") as client:
        listed = client.models.list().data
        assert [model.id for model in listed] == NAMES
        assert [client.models.retrieve(name) for name in NAMES] == listed
        assert client.chat.completions.create(model=NAMES[1], messages=HELLO, max_tokens=1).model == NAMES[0]
    assert service.json("/v1/models/org/first")["id"] == NAMES[0]
    assert service.request("/v1/models/org")[0] == service.request("/v1/models/..%2F..%2Fhealth")[0] == 404


def test_only_an_allowed_page_reads_replies_or_changes_state(service):
    with openai.OpenAI(base_url=f"{service.url}/v1", api_key="none") as client:
        for headers, marked in (PAGE, PAGE["Origin"]), (OTHER, None):
            reply = client.chat.completions.with_raw_response.create(
                model=NAMES[0], messages=HELLO, max_tokens=1, extra_headers=headers
            )
            assert reply.headers.get("access-control-allow-origin") == marked
        with pytest.raises(openai.PermissionDeniedError):
            client.responses.delete("resp_1", extra_headers=OTHER)
    paths = service.json("/openapi.json")["paths"]
    assert {"/start_profile", "/stop_profile", "/reset_prefix_cache", "/flush_cache"} <= paths.keys()
    computing = ("/v1/", "/generate", "/tokenize", "/detokenize")
    for path in (path for path in paths if "post" in paths[path] and not path.startswith(computing)):
        assert service.request(path, {}, OTHER)[0] == 403, path
    assert service.request("/reset_prefix_cache", {}, PAGE)[0] == 200


@pytest.mark.parametrize("padding", [0, 100_000], ids=["inline", "preprocess process"])
def test_the_tokenizer_and_its_template_serve_prompts_and_grammars(services, swapped, padding):
    tokenizer = Tokenizer.from_file(str(swapped / "tokenizer.json"))
    body = json.dumps({"messages": HELLO, "choice": ["x"], "return_token_ids": True}) + " " * padding
    reply = services[0].json("/v1/chat/completions", body.encode())
    assert reply["choices"][0]["token_ids"][0] == tokenizer.token_to_id("x")
    assert reply["choices"][0]["message"]["content"] == "x"
    assert tokenizer.decode(reply["prompt_token_ids"], False).endswith("<think></think>")


def test_another_run_with_the_same_seed_repeats_samples_that_differ_from_each_other(services):
    body = {"prompt": [9, 8, 7], "max_tokens": 24, "ignore_eos": True, "return_token_ids": True}
    served = [services[0].json("/v1/completions", body)["choices"][0]["token_ids"] for _ in range(2)]
    with LLM(long_model(), seed=3, threads=1, num_gpu_blocks_override=64, disable_log_stats=True) as llm:
        outputs = llm.generate([[5, 6], [9, 8, 7], [9, 8, 7]], SamplingParams(max_tokens=24, ignore_eos=True))
    assert [list(output.token_ids) for output in outputs[1:]] == served and served[0] != served[1]


def test_the_log_has_the_notice_once_and_nothing_below_its_level(services):
    server, router = services
    router.json("/v1/completions", {"prompt": "Hi", "max_tokens": 1})
    assert server.log.count("WARNING --swap-space has no effect") == 1
    assert " INFO " not in server.log + router.log
