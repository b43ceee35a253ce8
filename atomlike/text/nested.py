"""The reader of MiniMax-M3's calls, whose arguments are XML elements that may hold further elements.

A member of an object is <key>value</key>, and a member of a list is <item>value</item>. Every tag follows
NAMESPACE, which is a token of its own, so a value may hold any other XML.
"""

from atomlike.text.arguments import ValueWriter, as_json
from atomlike.text.calls import is_tool_name
from atomlike.text.output_scanner import OutputScanner
from atomlike.text.parameters import NestedType, ParameterType, ToolTypes
from atomlike.text.scanner import LOOKAHEAD, Read
from atomlike.text.tagged import read_head

NAMESPACE = "]<]minimax[>["
_TAG = f"{NAMESPACE}<"
_ENDS_OF_A_CALL = ("/invoke", "/tool_call", "tool_call")
_MAX_DEPTH = 32


class NestedCall:
    begin, end = f"{_TAG}invoke name=", f"{_TAG}/invoke>"

    def read(self, out: OutputScanner, known_only: bool) -> Read[bool]:
        head, marker = yield from out.look_for(">")
        name = read_head(head)[0]
        if marker is None or not is_tool_name(out, name, known_only):
            return False
        out.take(len(head) + len(marker))
        out.call(name)
        reader = _ElementReader(out, out.tools.get(name) or ToolTypes())
        if (yield from reader.members("", out.nested_type(name), is_list=False)):
            out.content("".join(reader.stray).strip())
            yield from out.accept(self.end)
        else:
            out.take(len(out.text))
        return True


class _ElementReader:
    """Turns one call's elements into JSON as they arrive. Its reads return False if a limit cuts them short.

    A `head` is the JSON that has to go out before a value, and is held back until the value begins.
    """

    def __init__(self, out: OutputScanner, tool: ToolTypes) -> None:
        self._out, self._tool = out, tool
        self._open: list[str] = []  # the closing tags of the elements that are being read
        self.stray: list[str] = []  # This text is no argument. It is sent after the call.

    def members(self, head: str, parent: NestedType, *, is_list: bool) -> Read[bool]:
        opener, closer = "[]" if is_list else "{}"
        before, is_empty = head + opener, True
        while (tag := (yield from self._next_tag())) and not self._ends_members(tag):
            self._take(tag)
            if tag.startswith("/"):
                continue
            nested = parent.item() if is_list else parent.member(tag)
            kind = nested.type if self._open else self._tool.parameters.get(tag, nested.type)
            self._open.append(f"/{tag}")
            before += "" if is_list else f"{as_json(tag)}: "
            if not (yield from self._value(before, kind, nested, in_list=is_list)):
                return False
            own, following = self._open.pop(), (yield from self._next_tag())
            if following == own:
                self._take(own)
            before, is_empty = ", ", False
        if tag == "":
            return False
        self._out.arguments(before + closer if is_empty else closer)
        return True

    def _value(self, head: str, kind: ParameterType, nested: NestedType, *, in_list: bool) -> Read[bool]:
        out, value = self._out, ValueWriter(self._out, head, kind)
        space = yield from out.skip_space()
        if kind.is_json:
            yield from out.json_value(value.write)
        elif (yield from out.accept(_TAG, keep=True)):
            tag = yield from self._next_tag()
            if tag == "":
                return False
            containers = kind.kinds & {"array", "object"} if len(self._open) < _MAX_DEPTH else frozenset()
            if containers and tag and not (tag.startswith("/") or self._ends_members(tag)):
                is_list = containers == {"array"} or ("array" in containers and tag == "item")
                return (yield from self.members(head, nested, is_list=is_list))
            if "string" not in kind.kinds:
                # The template leaves out a key whose value is null, but it has to show such an item.
                is_null = not containers or (in_list and "null" in kind.kinds)
                out.arguments(head + ("null" if is_null else "[]" if "array" in containers else "{}"))
                return True
        value.write("" if kind.is_json else space)
        if not (yield from out.up_to([_TAG], value.write)):
            return value.end_with_output()
        value.end()
        return True

    def _next_tag(self) -> Read[str | None]:
        """Go up to the next tag, and return what is between its brackets.

        Returns None if no tag is near, and "" if a limit ends the text first.
        """
        out = self._out
        yield from out.skip_space()
        if not (marker := (yield from out.skip_to([_TAG], self.stray.append))):
            return marker
        tag, bracket = yield from out.look_for(">", start=len(_TAG))
        if bracket:
            return tag or None
        return None if out.finished or len(tag) == LOOKAHEAD else ""

    def _ends_members(self, tag: str) -> bool:
        return tag in self._open or tag in _ENDS_OF_A_CALL or tag.startswith("invoke name=")

    def _take(self, tag: str) -> None:
        self._out.take(len(f"{_TAG}{tag}>"))
