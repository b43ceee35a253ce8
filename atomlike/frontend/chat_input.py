"""A conversation with its tools, and the checks on those tools."""

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Struct

from atomlike.errors import RequestError

MAX_TOOLS = 512


class ChatInput(Struct, frozen=True, kw_only=True):
    """What a chat template renders. The messages and tools are in OpenAI's format."""

    messages: Sequence[Mapping[str, Any]]
    tools: Sequence[Mapping[str, Any]] | None = None
    tool_choice: str | Mapping[str, Any] | None = None
    parallel_tool_calls: bool = True
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: Mapping[str, Any] | None = None


def tool_parameters(tools: Sequence[Mapping[str, Any]] | None) -> dict[str, Any]:
    """Check the tools, and return the JSON schema of each one's parameters by its name."""
    if len(tools or ()) > MAX_TOOLS:
        raise RequestError("tools", f"has more than {MAX_TOOLS} entries")
    found = {}
    for i, tool in enumerate(tools or ()):
        function = tool.get("function") if isinstance(tool, Mapping) else None
        if not isinstance(function, Mapping) or tool.get("type", "function") != "function":
            raise RequestError(f"tools[{i}]", 'must be {"type": "function", "function": {...}}')
        name, parameters = function.get("name"), function.get("parameters") or {}
        if not isinstance(name, str) or not name or name in found:
            raise RequestError(f"tools[{i}].function.name", "must be a name that no other tool has")
        if not isinstance(parameters, Mapping):
            raise RequestError(f"tools[{i}].function.parameters", "must be a JSON schema")
        found[name] = parameters
    return found


def chosen_tools(conversation: ChatInput) -> tuple[dict[str, Any], bool]:
    """Return the parameters of the tools that `tool_choice` allows, and whether it forces a call."""
    tools, choice = tool_parameters(conversation.tools), conversation.tool_choice
    if choice in (None, "auto", "none"):
        return ({} if choice == "none" else tools), False
    if choice == "required":
        if not tools:
            raise RequestError("tool_choice", "requires a call, but there are no tools")
        return tools, True
    function = choice.get("function") if isinstance(choice, Mapping) else None
    name = function.get("name") if isinstance(function, Mapping) else None
    if not isinstance(name, str):
        raise RequestError("tool_choice", 'must be "auto", "none", "required" or a named function')
    if name not in tools:
        raise RequestError("tool_choice", f"names {name!r}, which is not among the tools")
    return {name: tools[name]}, True


def string_parameters(parameters: Mapping[str, Any]) -> list[str]:
    """Return the names of the parameters that accept a string."""

    def takes_string(schema: Any) -> bool:
        if not isinstance(schema, Mapping):
            return False
        kind, options = schema.get("type"), schema.get("anyOf")
        listed = isinstance(kind, list) and "string" in kind
        return kind == "string" or listed or (isinstance(options, list) and any(map(takes_string, options)))

    properties = parameters.get("properties")
    return (
        [name for name, schema in properties.items() if takes_string(schema)]
        if isinstance(properties, Mapping)
        else []
    )
