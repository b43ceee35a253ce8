"""Dynamo's names for the formats of tool calls and reasoning. Its frontend does the parsing."""

from atomlike.frontend.description import EngineDescription

# Dynamo has no parser for Granite's calls.
TOOL_PARSERS = {
    "deepseek_v3": "deepseek_v3_1",
    "deepseek_v32": "deepseek_v3_2",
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
REASONING_PARSERS = {
    "gpt_oss": "gpt_oss",
    "granite": "qwen3",  # Dynamo's "granite" is for an older format, which has no tags.
    "kimi_k3": "kimi_k3",
    "minimax_m3": "minimax_m3",
    "mistral": "mistral",
    "think": "qwen3",
}


def tool_parser(engine: EngineDescription) -> str | None:
    """Where one of our parsers reads two of Dynamo's formats, the chat template tells them apart."""
    name, template = engine.tool_call_parser, engine.chat_template or ""
    if name == "deepseek_v3" and "```json" in template:
        return "deepseek_v3"
    if name == "deepseek_v32" and "function_calls" not in template:
        return "deepseek_v4"
    return TOOL_PARSERS.get(name or "")


def reasoning_parser(engine: EngineDescription) -> str | None:
    return REASONING_PARSERS.get(engine.reasoning_parser or "")
