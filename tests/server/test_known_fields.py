"""No field of OpenAI's, vLLM's or SGLang's requests is silently ignored.

Each one changes what the server prepares, or is refused by name, or is listed in docs/api.md as having no
effect. The names are those of openai 3.76, vLLM 0.36 and SGLang 1.0.
"""

import re
import shutil
from pathlib import Path

import pytest
from tokenizers import Tokenizer, processors

from atomlike.config import make_config
from atomlike.errors import RequestError
from atomlike.frontend.input_processor import InputProcessor
from atomlike.frontend.tokenizer_bundle import load_bundle
from atomlike.protocol.token_ids import unpack_ids
from atomlike.server.unsupported_fields import UNSUPPORTED
from tests.server.tools import HELLO, TEMPLATE, TOOLS, long_model, prepare_body, worker_info

COMPLETIONS, CHAT, GENERATE = "/v1/completions", "/v1/chat/completions", "/generate"
BOS = 1
OPENAI = """
    add_special_tokens allowed_token_ids bad_words bootstrap_host bootstrap_port bootstrap_room cache_salt
    custom_logit_processor custom_params disagg_prefill_dp_rank ebnf ec_transfer_params echo extra_key
    frequency_penalty ignore_eos images_config include_stop_str_in_output kv_transfer_params length_penalty
    logit_bias logprob_token_ids logprobs lora_path max_tokens min_p min_tokens mm_payload mm_processor_kwargs
    model n no_stop_trim presence_penalty priority prompt_logprobs regex repetition_detection
    repetition_penalty request_id response_format return_cached_tokens_details return_hidden_states
    return_mm_kwargs return_routed_experts return_spec_tokens_details return_token_ids return_token_offsets
    return_tokens_as_token_ids return_weight_versions rid routed_dp_rank routed_experts_prompt_start
    routed_experts_start_len seed session_id session_params skip_special_tokens spaces_between_special_tokens
    stop stop_regex stop_token_ids stream stream_interval temperature thinking_token_budget top_k top_p
    truncate_prompt_tokens truncation_side use_beam_search user vllm_xargs watermark watermarking
    stream_options.continuous_usage_stats stream_options.include_internal_content
    stream_options.include_obfuscation stream_options.include_usage structured_outputs.choice
    structured_outputs.disable_additional_properties structured_outputs.disable_any_whitespace
    structured_outputs.grammar structured_outputs.json structured_outputs.json_object structured_outputs.regex
    structured_outputs.structural_tag structured_outputs.whitespace_pattern
    guided_choice guided_decoding_backend guided_grammar guided_json guided_regex guided_whitespace_pattern
"""
SGLANG_SAMPLING = """
    beam_width choice custom_params ebnf frequency_penalty ignore_eos json_schema logit_bias max_new_tokens
    min_new_tokens min_p n no_stop_trim presence_penalty regex repetition_penalty sampling_seed
    skip_special_tokens spaces_between_special_tokens stop stop_regex stop_token_ids stream_interval
    structural_tag temperature top_k top_p use_remaining_context watermark
"""
KNOWN = {
    COMPLETIONS: OPENAI + "best_of custom_labels json_schema prompt prompt_embeds suffix",
    CHAT: OPENAI
    + """
    add_generation_prompt audio chat_template chat_template_kwargs continue_final_message doc_split_options
    documents function_call functions include_reasoning input_ids max_completion_tokens max_dynamic_patch
    media_io_kwargs messages metadata min_dynamic_patch modalities moderation parallel_tool_calls prediction
    prompt_cache_key prompt_cache_options prompt_cache_retention reasoning reasoning_effort
    return_flat_raw_output_top_logprobs return_flat_raw_sampling_mask return_flat_raw_sampling_mask_b64
    return_flat_raw_top_logprobs_b64 return_input_ids_in_sglext return_meta_info return_output_ids_in_sglext
    return_prompt_text return_prompt_token_ids return_sampling_mask safety_identifier sampling_logprobs_mode
    separate_reasoning service_tier store stream_reasoning task thinking tool_choice tools top_logprobs
    use_audio_in_video verbosity video_config web_search_options
    """,
    GENERATE: """
    audio_data background bidir_prefix_len bootstrap_host bootstrap_pair_key bootstrap_port bootstrap_room
    cache_salt conversation_id custom_labels custom_logit_processor decision_layout decode_tp_size
    disagg_prefill_dp_rank encoder_handoff encoder_urls external_trace_header extra_key http_worker_ipc
    image_data image_max_dynamic_patch images_config input_embeds input_ids kv_hints log_metrics
    logprob_start_len lora_id lora_path max_dynamic_patch max_thinking_tokens min_dynamic_patch
    mm_content_hashes mm_hashes mm_processor_kwargs mm_routing_labels modalities multi_item_delimiter_indices
    need_wait_for_mm_inputs no_logs num_items_assigned positional_embed_overrides priority received_time
    require_reasoning return_bytes return_entropy return_flat_raw_output_top_logprobs
    return_flat_raw_sampling_mask return_flat_raw_sampling_mask_b64 return_flat_raw_top_logprobs
    return_flat_raw_top_logprobs_b64 return_hidden_states return_indexer_topk return_logprob
    return_prompt_token_ids return_routed_experts return_sampling_mask return_text_in_logprobs rid
    routed_dp_rank routed_experts_start_len routing_key sampling_logprobs_mode session_id session_params
    stream text token_ids_logprob token_ids_logprob_rows token_indices_to_pool top_logprobs_num
    use_audio_in_video video_config video_data video_max_dynamic_patch watermark
    """
    + " ".join(f"sampling_params.{name}" for name in SGLANG_SAMPLING.split()),
    "/tokenize": """
    add_generation_prompt add_special_tokens chat_template chat_template_kwargs continue_final_message
    documents media_io_kwargs messages mm_processor_kwargs model prompt reasoning_effort response_format
    return_token_strs tool_choice tools
    """,
    "/detokenize": "model skip_special_tokens tokens",
}
BODIES = {
    COMPLETIONS: {"prompt": "Hello"},
    CHAT: {"messages": HELLO},
    GENERATE: {"text": "Hello"},
    "/tokenize": {"messages": HELLO},
    "/detokenize": {"tokens": [BOS, 70]},
}
# A value that asks for something, for each field for which `true` is not one.
VALUES = {
    name: value
    for names, value in [
        ("add_generation_prompt include_reasoning parallel_tool_calls separate_reasoning", False),
        ("beam_width best_of length_penalty logprob_start_len max_completion_tokens max_new_tokens", 2),
        ("max_tokens min_new_tokens min_tokens n priority prompt_logprobs routed_dp_rank sampling_seed", 2),
        ("seed top_k top_logprobs top_logprobs_num truncate_prompt_tokens", 2),
        ("frequency_penalty min_p presence_penalty repetition_penalty temperature top_p", 0.5),
        ("cache_salt extra_key guided_regex model prompt regex request_id rid stop text", "x"),
        ("allowed_token_ids input_ids stop_token_ids tokens", [70]),
        ("bad_words choice guided_choice", ["x"]),
        ("ebnf grammar guided_grammar", 'root ::= "x"'),
        ("guided_json json json_schema", {"type": "integer"}),
        ("reasoning thinking", {"type": "enabled"}),
        ("chat_template_kwargs", {"enable_thinking": True}),
        ("documents", [{"text": "x"}]),
        ("kv_transfer_params", {"do_remote_decode": True}),
        ("logit_bias", {"70": 1}),
        ("messages", HELLO * 2),
        ("reasoning_effort", "low"),
        ("response_format", {"type": "json_object"}),
        ("tool_choice", "required"),
        ("tools", TOOLS),
        ("truncation_side", "right"),
    ]
    for name in names.split()
}
VALUES_BY_ROUTE = {
    (COMPLETIONS, "add_special_tokens"): False,
    (COMPLETIONS, "logprobs"): 2,
    **{(path, "skip_special_tokens"): False for path in (COMPLETIONS, CHAT, GENERATE)},
}
ANSWERED = {"messages": [*HELLO, {"role": "assistant", "content": "Hi"}]}
# What else a request must have for the field to matter.
NEEDS = {
    "continue_final_message": ANSWERED | {"add_generation_prompt": False},
    "echo": ANSWERED,
    "input_ids": {"text": None, "prompt_token_ids": None},
    "logprob_start_len": {"return_logprob": True},
    "parallel_tool_calls": {"tools": TOOLS},
    "require_reasoning": {"sampling_params": {"regex": "x"}},
    "tool_choice": {"tools": TOOLS},
    "top_logprobs": {"logprobs": True},
    "top_logprobs_num": {"return_logprob": True},
    "truncation_side": {"truncate_prompt_tokens": 2},
}
REPLACES = {(GENERATE, "input_ids"): "text", ("/tokenize", "prompt"): "messages"}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """The tokenizer adds a BOS, and the template shows every variable that a field can set."""
    folder = shutil.copytree(long_model(), tmp_path_factory.mktemp("known") / "model")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing("BOS $A", special_tokens=[("BOS", BOS)])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = make_config(model=folder, chat_template="{{ documents }}{{ reasoning_effort }}" + TEMPLATE)
    return InputProcessor(load_bundle(config), worker_info())


def documented(heading, path):
    """The names in the first column of a section's table. A row may be about the tokenizer's routes only."""
    page = (Path(__file__).parents[2] / "docs/api.md").read_text()
    section = page.partition(f"### {heading}\n")[2].partition("\n#")[0]
    rows = [line.split("|")[1:3] for line in section.splitlines() if line.startswith("| `")]
    applying = [names for names, reason in rows if "tokenize" in path or "`/tokenize`" not in reason]
    return set(re.findall(r"`(\w+)`", " ".join(applying)))


def outcome(inputs, path, field):
    outer, _, name = field.rpartition(".")
    without = BODIES[path] | ({} if (path, name) in REPLACES else NEEDS.get(name, {}))
    value = VALUES_BY_ROUTE.get((path, name), VALUES.get(name, True))
    if name in UNSUPPORTED and value in UNSUPPORTED[name]:
        value = 2  # Python holds true to be equal to 1.
    body = without | ({outer: {name: value}} if outer else {name: value})
    body.pop(REPLACES.get((path, name)), None)
    try:
        prepared = prepare_body(inputs, path, body)
    except RequestError as error:
        assert error.field == field
        if error.status == 404:
            return "works"
        assert "not supported" in error.reason
        return "refused"
    return "no effect" if prepared == prepare_body(inputs, path, without) else "works"


@pytest.mark.parametrize("path", KNOWN)
def test_each_field_works_or_is_refused_or_is_said_to_have_no_effect(inputs, path):
    said = dict.fromkeys(documented("Refused", path), "refused")
    said |= dict.fromkeys(documented("Without effect", path), "no effect")
    if path in (COMPLETIONS, CHAT):
        said.pop("prompt_logprobs")
    fields = KNOWN[path].split()
    found = {field: outcome(inputs, path, field) for field in fields}
    assert found == {field: said.get(field.rpartition(".")[2], "works") for field in fields}


def test_the_defaults_that_other_servers_clients_send_are_accepted(inputs):
    defaults = {"use_beam_search": False, "length_penalty": 1.0, "logprob_token_ids": None, "bad_words": []}
    defaults |= {"return_hidden_states": False, "stop_regex": [], "session_params": {}, "priority": 0}
    defaults |= {"thinking_token_budget": -1, "modalities": ["text"], "bidir_prefix_len": -1, "suffix": ""}
    for path in (COMPLETIONS, CHAT, GENERATE):
        assert prepare_body(inputs, path, BODIES[path] | defaults) == prepare_body(inputs, path, BODIES[path])


def test_special_tokens_are_added_to_a_chat_only_on_request_and_survive_truncation(inputs):
    def ids(path, **fields):
        return unpack_ids(prepare_body(inputs, path, BODIES[path] | fields).batch[0].request.prompt).tolist()

    chat, text = ids(CHAT), ids(COMPLETIONS)
    assert ids(CHAT, add_special_tokens=True) == [BOS, *chat]
    assert ids(CHAT, truncate_prompt_tokens=3) == chat[-3:]
    for path in (COMPLETIONS, GENERATE):
        assert ids(path, truncate_prompt_tokens=3) == [BOS, *text[-2:]]
        assert ids(path, truncate_prompt_tokens=3, truncation_side="right") == text[:3]
        assert ids(path, truncate_prompt_tokens=1) == text[-1:]


def test_a_priority_means_the_same_on_every_route(inputs):
    """A launch line of SGLang's may turn priorities on only if it puts low values first, as vLLM does."""
    priorities = [
        prepare_body(inputs, path, BODIES[path] | {"priority": 5}).batch[0].request.params.priority
        for path in (COMPLETIONS, CHAT, GENERATE)
    ]
    assert priorities == [5, 5, 5]


@pytest.mark.parametrize("path", [COMPLETIONS, CHAT, GENERATE])
def test_a_rid_may_be_a_list(inputs, path):
    assert prepare_body(inputs, path, BODIES[path] | {"rid": ["a", "b"]}).request_id == "a"


def test_any_type_of_thinking_but_disabled_turns_it_on(inputs):
    def prepared(kind):
        return prepare_body(inputs, CHAT, BODIES[CHAT] | {"thinking": {"type": kind}})

    assert prepared("auto") == prepared("enabled") != prepared("disabled")
