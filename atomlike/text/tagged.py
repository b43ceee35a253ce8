"""Readers of tool calls that put each argument between tags, and turn those arguments into JSON."""

import json
import re
from dataclasses import dataclass

from atomlike.text.calls import hermes_calls, is_tool_name
from atomlike.text.output_scanner import OutputScanner
from atomlike.text.parameters import ParameterType, ToolTypes
from atomlike.text.scanner import LOOKAHEAD, Read

_ATTRIBUTES = re.compile(r"""(["'])(.*?)\1(?:\s+string="(true|false)")?""")


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


class ArgumentsWriter:
    """Begins a call, and writes its arguments. A string goes out as it arrives, and any other value whole."""

    def __init__(self, out: OutputScanner, name: str, *, python: bool = False) -> None:
        out.call(name)
        self._out, self._python = out, python
        self.tool = out.tools.get(name) or ToolTypes()
        self.keys: set[str] = set()

    def begin_value(self, key: str, is_string: bool | None) -> Read[None]:
        self._head = f"{', ' if self.keys else '{'}{_json(key)}: "
        self.keys.add(key)
        known = self.tool.parameters.get(key, ParameterType())
        self._type = known if self.tool.strict else known.declared(is_string)
        self._held: list[str] | None = []  # the text so far, until it is known to be a string
        self._start = ""
        if self._type.is_json:  # Any tag inside its strings is text.
            yield from self._out.json_value(self.write)

    def write(self, text: str) -> None:
        if self._held is None:
            self._out.arguments(_json(text)[1:-1])
        elif text:
            self._held.append(text)
            self._start += text[: LOOKAHEAD - len(self._start)]
            if self._type.is_surely_string(self._start):
                self._out.arguments(self._head + _json("".join(self._held))[:-1])
                self._held = None

    def end_value(self) -> None:
        if self._held is None:
            self._out.arguments('"')
        else:
            value = self._type.value_of("".join(self._held), python=self._python)
            self._out.arguments(self._head + _json(value))

    def cut_value(self) -> None:
        """Write as much of a value as there was before a limit ended the text, and leave it open."""
        if text := "".join(self._held or ()):
            is_string = self._type.is_likely_string(text)
            self._out.arguments(self._head + (_json(text)[:-1] if is_string else text))

    def close(self) -> None:
        self._out.arguments("}" if self.keys else "{}")


def _read_head(head: str) -> tuple[str, bool | None]:
    """Return the name that a tag gives, and whether it says that its value is a string, if it says."""
    if quoted := _ATTRIBUTES.fullmatch(head.strip()):
        return quoted[2], None if quoted[3] is None else quoted[3] == "true"
    return head.strip(), None


@dataclass(frozen=True, kw_only=True)
class TaggedCall:
    """BEGIN name NAME_END, then KEY_BEGIN key KEY_END VALUE_BEGIN value VALUE_END for each, and then END."""

    begin: str
    name_end: str = ">"
    key_begin: str
    key_end: str = ">"
    value_begin: str = ""
    value_end: str
    end: str
    closers: tuple[str, ...] = ()  # what may follow the last call
    next_section: tuple[str, ...] = ()  # how a further call begins, if each has a section of its own
    quote: str = ""  # what stands around a name or a key
    declares_strings: bool = False  # whether a key is followed by string="true" or string="false"
    own_lines: bool = False  # whether a value has lines of its own, and is written as Python prints it

    @property
    def _tags(self) -> tuple[str, ...]:
        """What may come after a name or a value."""
        return (self.key_begin, self.end, self.begin, *self.next_section, *self.closers)

    def read(self, out: OutputScanner, known_only: bool) -> Read[bool]:
        name = yield from self._name(out, known_only)
        if name is None:
            return False
        call = ArgumentsWriter(out, name, python=self.own_lines)
        if (yield from out.accept("{", keep=True)):  # A model may give all of the arguments as JSON.
            yield from out.json_value(out.arguments)
            yield from out.accept(self.end)
            return True
        stray: list[str] = []  # This text is no argument. It is sent after the call, so as not to split it.
        while True:
            yield from out.skip_space()
            if (tag := (yield from out.skip_to(self._tags, stray.append))) != self.key_begin:
                break
            out.take(len(tag))
            if not (yield from self._argument(out, call)):
                return True
        if tag != "":
            call.close()
            out.content("".join(stray).strip())
            yield from out.accept(self.end)
        return True

    def _name(self, out: OutputScanner, known_only: bool) -> Read[str | None]:
        """Read the tool's name. If the text only mentions the tag, consume nothing and return None."""
        follows = (*self._tags, "{")
        head, marker = yield from out.look_for(*([self.name_end] if self.name_end else follows))
        name = _read_head(head)[0]
        if not self.name_end:  # This may be a sentence, such as "between <tool_call> and </tool_call>".
            known_only |= head.startswith(" ") or marker not in (self.key_begin, self.end)
        is_last = out.finished and len(head) < LOOKAHEAD and name in out.tools
        if not (marker or is_last) or not is_tool_name(out, name, known_only):
            return None
        if known_only and not (yield from out.is_followed_by(head + self.name_end, follows)):
            return None
        out.take(len(head) + len(self.name_end))
        return name

    def _key(self, out: OutputScanner) -> Read[str | None]:
        """Read a key and what stands before its value. Returns None if the text ends first."""
        before_value = self.value_begin or "\n" * self.own_lines
        head, marker = yield from out.collect(*filter(None, (self.key_end, before_value)))
        if marker != self.key_end:
            return head if marker else None
        if self.value_begin:
            if (yield from out.is_cut_before(self.value_begin)):
                return None
            yield from out.skip_space()
            yield from out.accept(self.value_begin)
        elif self.own_lines and (yield from out.peek()) == "\n":
            out.take(1)
        return head

    def _argument(self, out: OutputScanner, call: ArgumentsWriter) -> Read[bool]:
        """Read a key and its value. Returns False if a limit cuts them short."""
        head = yield from self._key(out)
        if head is None:
            out.take(len(out.text))
            return out.finished
        yield from call.begin_value(*_read_head(head))
        # A grammar sees to it that the value of a strict tool is closed, and holds no other closing tag.
        tags = [self.value_end] + ([] if call.tool.strict else [self.key_begin, self.end, *self.closers])
        # A newline before a tag is no part of the value, unless the value ends properly on its own last line.
        tags += [f"\n{tag}" for tag in tags if self.own_lines or tag != self.value_end]
        while tag := (yield from out.up_to(tags, call.write)):
            if (yield from self._ends_value(out, call, tag)):
                out.take(len(tag) if tag.endswith(self.value_end) else 0)
                break
            call.write(out.take(len(tag)))
        else:
            rest = out.take(len(out.text))
            if not out.finished:
                call.cut_value()
                return False
            call.write(rest.removeprefix("\n"))
        call.end_value()
        return True

    def _ends_value(self, out: OutputScanner, call: ArgumentsWriter, tag: str) -> Read[bool]:
        """Whether the `tag` that is next belongs to the call. A value may be code or XML with such tags."""
        bare = tag.removeprefix("\n")
        if bare == self.value_end:
            if call.tool.strict or bare != tag or bare != "</parameter>":
                return True
            return (yield from out.is_followed_by(tag, self._tags))
        if bare == self.key_begin:
            head, marker = yield from out.look_for(self.key_end, start=len(tag))
            key, known = _read_head(head)[0], call.tool.parameters
            return marker is not None and key not in call.keys and (key in known or not known)
        closers = self.closers if bare == self.end else ()
        return (yield from out.is_followed_by(tag, (self.begin, *self.next_section, *closers)))


def _invoke(prefix: str, *closers: str) -> TaggedCall:
    return TaggedCall(
        begin=f"<{prefix}invoke name=",
        key_begin=f"<{prefix}parameter name=",
        value_end=f"</{prefix}parameter>",
        end=f"</{prefix}invoke>",
        closers=closers,
        quote='"',
        declares_strings=bool(prefix),
    )


DSML = "｜DSML｜"
DSML_CALL = _invoke(DSML, f"</{DSML}function_calls>", f"</{DSML}tool_calls>")
MINIMAX_CALL = _invoke("", "</minimax:tool_call>")
QWEN_CALL = TaggedCall(
    begin="<function=",
    key_begin="<parameter=",
    value_end="</parameter>",
    end="</function>",
    closers=("</tool_call>",),
    next_section=("<tool_call>\n<function=",),
    own_lines=True,
)
GLM_CALL = TaggedCall(
    begin="<tool_call>",
    name_end="",
    key_begin="<arg_key>",
    key_end="</arg_key>",
    value_begin="<arg_value>",
    value_end="</arg_value>",
    end="</tool_call>",
)


def glm_call(out: OutputScanner, opener: str) -> Read[None]:
    if (yield from out.accept("{", keep=True)):
        yield from hermes_calls(out, opener)
    else:
        yield from GLM_CALL.read(out, False)
