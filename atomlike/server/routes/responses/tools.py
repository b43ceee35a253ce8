"""Presents a request's tools to the model as functions, which are all that chat templates know."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

from msgspec import Struct

from atomlike.errors import RequestError
from atomlike.server.reply import Json
from atomlike.server.routes.responses.request import (
    CustomToolFormat,
    SingleToolSpec,
    ToolChoiceSpec,
    ToolSelector,
    ToolSpec,
)
from atomlike.text.lark_pattern import MAX_PATTERN_CHARACTERS, lark_pattern
from atomlike.text.patterns import translate_pattern
from atomlike.text.rules import MAX_GRAMMAR_BYTES

CUSTOM_PARAMETER = "input"  # A custom tool is a function whose only parameter is this string.
TOOL_SEARCH = "tool_search"

CallType = Literal["function_call", "custom_tool_call", "tool_search_call"]
_CALL_TYPES: dict[str, CallType] = {
    "function": "function_call",
    "custom": "custom_tool_call",
    TOOL_SEARCH: "tool_search_call",
}
# Clients run these themselves, but only OpenAI's models know their parameters.
_PREDEFINED = ("apply_patch", "computer", "computer_use_preview", "local_shell", "shell")


class CallTarget(Struct, frozen=True):
    """How a call to one of the model's functions is written in the reply."""

    type: CallType
    name: str
    namespace: str | None = None


def function_name(name: str, namespace: str | None) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def is_left_out(tool: ToolSpec) -> bool:
    """Whether this is a hosted tool that a request can do without.

    Codex offers web search unless it is told not to, and it always sets `external_web_access`. A hosted
    tool search has nothing to find, because the model is shown the deferred tools from the start.
    """
    if tool.type == TOOL_SEARCH:
        return tool.execution != "client"
    return tool.type == "web_search" and tool.external_web_access is not None


class Toolbox:
    """A request's tools, by the names under which the model sees them."""

    def __init__(self) -> None:
        self.functions: dict[str, Json] = {}
        self.targets: dict[str, CallTarget] = {}
        self._formats: dict[str, tuple[CustomToolFormat, str]] = {}  # These are grammars, with their fields.

    def add(self, tools: list[ToolSpec], field: str, *, may_repeat: bool = False) -> list[str]:
        """Return the tools' names. With `may_repeat`, a tool replaces an earlier one of the same name."""
        names = []
        for at, tool, namespace, preface in _flatten(tools, field):
            if tool.type not in _CALL_TYPES:
                raise _unsupported(tool.type, at)
            own_name = TOOL_SEARCH if tool.type == TOOL_SEARCH else tool.name
            if not own_name:
                raise _no_name(at)
            name = function_name(own_name, namespace)
            if name in self.targets and not may_repeat:
                raise RequestError(f"{at}.name", "must be a name that no other tool has")
            description = "\n\n".join(filter(None, (preface, tool.description)))
            self.functions[name] = {"name": name, "description": description} | _signature(tool, at)
            self.targets[name] = CallTarget(_CALL_TYPES[tool.type], own_name, namespace)
            self._formats.pop(name, None)
            if tool.type == "custom" and tool.format and tool.format.type == "grammar":
                self._formats[name] = tool.format, f"{at}.format.definition"
            names.append(name)
        return names

    def choose(self, choice: str | ToolChoiceSpec) -> tuple[list[Json], str | Json]:
        """Return `tools` and `tool_choice` as a chat request has them."""
        names = list(self.functions)
        chosen: str | Json
        if isinstance(choice, str):
            chosen = choice
        elif choice.type == "allowed_tools":
            listed = enumerate(choice.tools or ())
            allowed = {name for i, each in listed for name in self._find(each, f"tool_choice.tools[{i}]")}
            names, chosen = [name for name in names if name in allowed], choice.mode or "auto"
        else:
            chosen = {"type": "function", "function": {"name": self._find(choice, "tool_choice")[0]}}
        return [{"type": "function", "function": self.functions[name]} for name in names], chosen

    @property
    def num_grammars(self) -> int:
        return len(self._formats)

    def enforced(self, tools: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
        """Make each custom tool that has a grammar strict, with the grammar as its input's pattern.

        The template does not get these, because a model reads the grammar itself more easily.
        """
        result, size = list(tools), 0
        for i, name in enumerate(tool["function"]["name"] for tool in tools):
            if name in self._formats:
                pattern = _pattern(*self._formats[name])
                if (size := size + len(pattern)) > MAX_GRAMMAR_BYTES:
                    raise RequestError("tools", f"have grammars of over {MAX_GRAMMAR_BYTES} bytes in all")
                function = {"name": name, "strict": True, "parameters": _custom_parameters(pattern=pattern)}
                result[i] = {"type": "function", "function": function}
        return result

    def _find(self, choice: ToolSelector, field: str) -> list[str]:
        if choice.type == "namespace":
            found = [name for name, target in self.targets.items() if target.namespace == choice.name]
        elif choice.type in _CALL_TYPES:
            if not (wanted := TOOL_SEARCH if choice.type == TOOL_SEARCH else choice.name):
                raise _no_name(field)
            exact = function_name(wanted, choice.namespace)
            alike = (name for name, target in self.targets.items() if target.name == wanted)
            found = [exact] if exact in self.targets else [] if choice.namespace else list(alike)
        else:
            raise _unsupported(choice.type, field)
        if not found:
            raise RequestError(field, f"names {str(choice.name)[:200]!r}, which is not among the tools")
        return found


def _flatten(
    tools: list[ToolSpec], field: str
) -> Iterator[tuple[str, SingleToolSpec, str | None, str | None]]:
    """Yield each tool's field, the tool, its namespace, and any text that goes before its description."""
    for i, tool in enumerate(tools):
        if tool.type == "namespace":
            # The namespace is described once, with its first member.
            for j, member in enumerate(tool.tools or ()):
                yield f"{field}[{i}].tools[{j}]", member, tool.name, None if j else tool.description
        elif not is_left_out(tool):
            yield f"{field}[{i}]", tool, None, None


def _signature(tool: SingleToolSpec, field: str) -> Json:
    if tool.type == "custom":
        return _custom_signature(tool.format or CustomToolFormat("text"), f"{field}.format")
    parameters = tool.parameters or {"type": "object", "properties": {}}
    return {"parameters": parameters} | ({"strict": True} if tool.strict else {})


def _custom_signature(wanted: CustomToolFormat, field: str) -> Json:
    description = "The tool's whole input, as free text."
    if wanted.type == "grammar":
        if wanted.syntax is None or wanted.definition is None:
            raise RequestError(field, "needs a syntax and a definition")
        kind = "Lark grammar" if wanted.syntax == "lark" else "regular expression"
        description = f"The tool's whole input. It must match this {kind}:\n{wanted.definition}"
    return {"parameters": _custom_parameters(description=description)}


def _custom_parameters(**keywords: str) -> Json:
    properties = {CUSTOM_PARAMETER: {"type": "string", **keywords}}
    return {"type": "object", "properties": properties, "required": [CUSTOM_PARAMETER]}


def _pattern(wanted: CustomToolFormat, field: str) -> str:
    definition = wanted.definition or ""
    try:
        if len(definition) > MAX_PATTERN_CHARACTERS:
            raise ValueError(f"it has over {MAX_PATTERN_CHARACTERS} characters")
        pattern = f"^(?:{lark_pattern(definition) if wanted.syntax == 'lark' else definition})$"
        if translate_pattern(pattern) is None:  # A tool's schema would lose such a pattern without a word.
            raise ValueError("it has a backreference, an anchor in the middle or the like")
    except ValueError as error:
        raise RequestError(field, f"cannot be enforced: {error}") from None
    return pattern


def _no_name(field: str) -> RequestError:
    return RequestError(f"{field}.name", "is required beside type; only chat completions nest it in function")


def _unsupported(kind: str, field: str) -> RequestError:
    cause = (
        "is built into OpenAI's models, and this model does not know it"
        if kind in _PREDEFINED
        else "would have to be run by the server, and this server runs no tools"
    )
    return RequestError(
        field, f"a tool of type {kind[:200]!r} {cause}; declare a function or a custom tool instead"
    )
