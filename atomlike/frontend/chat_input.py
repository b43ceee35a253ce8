"""A conversation with its tools, and the checks on those tools."""

from collections.abc import Container, Mapping, Sequence
from typing import Any

from msgspec import Struct

from atomlike.errors import RequestError
from atomlike.text.parameters import ToolTypes, tool_types
from atomlike.text.schema import Flattener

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


def strict_tools(conversation: ChatInput) -> set[str]:
    """Return the names of the tools whose calls must follow their schemas even if no call is forced."""
    functions = (tool["function"] for tool in conversation.tools or ())
    return {function["name"] for function in functions if function.get("strict") is True}


def types_for_parser(
    tools: Mapping[str, Any], strict: Container[str] = (), *, nested: bool = False
) -> dict[str, ToolTypes]:
    """Return what the parser needs to know about each of the chosen tools."""
    flattener = Flattener()
    return {
        name: tool_types(schema, flattener, strict=name in strict, nested=nested)
        for name, schema in tools.items()
    }
