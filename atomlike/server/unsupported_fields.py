"""The fields that OpenAI, vLLM or SGLang act on, and that this server refuses.

Ignoring one would mislead the client. A field that can have no effect on the reply here is not refused, and
docs/api.md lists those.
"""

from typing import Any

_FLAGS = (
    "disable_additional_properties",
    "disable_any_whitespace",
    "include_internal_content",
    "return_bytes",
    "return_cached_tokens_details",
    "return_entropy",
    "return_flat_raw_output_top_logprobs",
    "return_flat_raw_sampling_mask",
    "return_flat_raw_top_logprobs",
    "return_hidden_states",
    "return_indexer_topk",
    "return_input_ids_in_sglext",
    "return_meta_info",
    "return_output_ids_in_sglext",
    "return_routed_experts",
    "return_sampling_mask",
    "return_spec_tokens_details",
    "return_weight_versions",
    "use_beam_search",
    "watermarking",
)
_COLLECTIONS = (
    "audio_data",
    "decision_layout",
    "doc_split_options",
    "functions",
    "image_data",
    "logits_processors",
    "logprob_token_ids",
    "mcp_servers",
    "multi_item_delimiter_indices",
    "positional_embed_overrides",
    "repetition_detection",
    "session_params",
    "stop_regex",
    "token_ids_logprob",
    "token_ids_logprob_rows",
    "token_indices_to_pool",
    "video_data",
)
_OTHERS = (
    "audio",
    "chat_template",
    "custom_logit_processor",
    "guided_whitespace_pattern",
    "input_embeds",
    "lora_id",
    "lora_path",
    "moderation",
    "prompt_embeds",
    "prompt_logprobs",  # Only completions and chat completions have a place for them in the reply.
    "structural_tag",
    "task",
    "web_search_options",
    "whitespace_pattern",
)

# Each field has the values, besides null, that ask for nothing and so are accepted. A route that declares a
# field of the same name takes any value.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(_FLAGS, (False,)),
    **dict.fromkeys(_COLLECTIONS, ([], {})),
    **dict.fromkeys(_OTHERS, ()),
    "beam_width": (1,),
    "bidir_prefix_len": (-1,),
    "function_call": ("none",),
    "length_penalty": (1,),
    "max_thinking_tokens": (-1,),
    "modalities": (["text"], []),
    "suffix": ("",),
    "thinking_token_budget": (-1,),
    "watermark": ({}, {"enabled": False}),
}
