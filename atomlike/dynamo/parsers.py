"""Dynamo's names for the formats of tool calls and reasoning. Its frontend does the parsing."""

from atomlike.frontend.description import EngineDescription

# Dynamo has no parser for Granite's calls.
TOOL_PARSERS = {
    "deepseek_v3": "deepseek_v3_1",
    "deepseek_v32": "deepseek_v4",
    "glm45": "glm47",
    "gpt_oss": "harmony",
    "hermes": "hermes",
    "kimi_k2": "kimi_k2",
    "kimi_k3": "kimi_k3",
    "llama3_json": "llama3_json",
    "mimo": "qwen3_coder",
    "minimax_m2": "minimax_m2",
    "minimax_m3": "minimax_m3",
    "mistral": "mistral",
    "phi4_mini_json": "phi4",
    "pythonic": "pythonic",
    "qwen3_coder": "qwen3_coder",
}
# Some of our parsers read an older or a newer form too. A marker in the chat template tells it apart.
_VARIANTS = (
    ("deepseek_v3", "```json", "deepseek_v3"),
    ("deepseek_v32", "function_calls", "deepseek_v3_2"),
    # Dynamo would drop the arguments of the first, and the whole call of the second. Plain text is better.
    ("glm45", "</arg_key>\n", None),
    ("mistral", "[ARGS]", None),
)
REASONING_PARSERS = {
    "gpt_oss": "gpt_oss",
    "granite": "qwen3",  # Dynamo's "granite" is for an older format, which has no tags.
    "kimi_k3": "kimi_k3",
    "minimax_m3": "minimax_m3",
    "mistral": "mistral",
    "think": "qwen3",
}


def tool_parser(engine: EngineDescription) -> str | None:
    name, template = engine.tool_call_parser or "", engine.chat_template or ""
    for ours, marker, theirs in _VARIANTS:
        if ours == name and marker in template:
            return theirs
    return TOOL_PARSERS.get(name)


def reasoning_parser(engine: EngineDescription) -> str | None:
    return REASONING_PARSERS.get(engine.reasoning_parser or "")
