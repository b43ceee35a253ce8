"""Readers of tool calls that put each argument between tags, and turn those arguments into JSON."""

import re
from dataclasses import dataclass, replace

from atomlike.text.arguments import ArgumentsWriter
from atomlike.text.calls import hermes_calls, is_tool_name
from atomlike.text.output_scanner import OutputScanner
from atomlike.text.scanner import LOOKAHEAD, Read

_ATTRIBUTES = re.compile(r"""(["'])(.*?)\1(?:\s+string="(true|false)")?""")


def read_head(head: str) -> tuple[str, bool | None]:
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
    own_lines: bool = False  # whether a value has lines of its own
    python: bool = False  # whether True, False and None are written as Python prints them

    @property
    def _tags(self) -> tuple[str, ...]:
        """What may come after a name or a value."""
        return (self.key_begin, self.end, self.begin, *self.next_section, *self.closers)

    def read(self, out: OutputScanner, known_only: bool) -> Read[bool]:
        name = yield from self._name(out, known_only)
        if name is None:
            return False
        call = ArgumentsWriter(out, name, python=self.python)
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
        name = read_head(head)[0]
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
        value = yield from call.begin_value(*read_head(head))
        # A grammar sees to it that the value of a strict tool is closed, and holds no other closing tag.
        tags = [self.value_end] + ([] if call.tool.strict else [self.key_begin, self.end, *self.closers])
        # A newline before a tag is no part of the value, unless the value ends properly on its own last line.
        tags += [f"\n{tag}" for tag in tags if self.own_lines or tag != self.value_end]
        while tag := (yield from out.up_to(tags, value.write)):
            if (yield from self._ends_value(out, call, tag)):
                out.take(len(tag) if tag.endswith(self.value_end) else 0)
                value.end()
                return True
            value.write(out.take(len(tag)))
        return value.end_with_output()

    def _ends_value(self, out: OutputScanner, call: ArgumentsWriter, tag: str) -> Read[bool]:
        """Whether the `tag` that is next belongs to the call. A value may be code or XML with such tags."""
        bare = tag.removeprefix("\n")
        if bare == self.value_end:
            if call.tool.strict or bare != tag or bare != "</parameter>":
                return True
            return (yield from out.is_followed_by(tag, self._tags))
        if bare == self.key_begin:
            head, marker = yield from out.look_for(self.key_end, start=len(tag))
            key, known = read_head(head)[0], call.tool.parameters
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
    python=True,
)
MIMO_CALL = replace(QWEN_CALL, own_lines=False)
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
