"""Split a chat model's output into reasoning, content and tool calls."""

import hashlib
import secrets
from typing import Literal

from msgspec import Struct

from atomlike.text.calls import bare_json_calls
from atomlike.text.formats import REASONING_TAGS, TOOL_FORMATS, ReasoningTags, ToolFormat
from atomlike.text.frames import FRAMED_FORMATS, OPEN, SEPARATOR
from atomlike.text.output_scanner import OutputPiece, OutputScanner
from atomlike.text.parameters import ToolTypes
from atomlike.text.scanner import Read

Thinking = Literal["off", "optional", "open"]


class OutputSyntax(Struct, frozen=True, kw_only=True):
    """Tells the parser what to expect in the output of one request."""

    thinking: Thinking = "off"  # "open" means that the prompt has already begun a thinking block.
    reasoning_format: str = "think"  # a key of REASONING_TAGS
    frame: str | None = None  # a key of FRAMED_FORMATS, if the format wraps the whole output in markup
    tool_format: str | None = None
    tools: dict[str, ToolTypes] = {}
    bare_calls: bool = False  # whether a grammar lets the answer be a JSON list of calls
    one_call: bool = False
    earlier_calls: int = 0  # the number of tool calls in the conversation so far

    @property
    def tags(self) -> ReasoningTags:
        return REASONING_TAGS[self.reasoning_format]

    def call_id(self, name: str, index: int, seed: str | None = None) -> str:
        """Make a tool call's id. Its form matters, since some templates check it or show it to the model.

        It is random, unless a `seed` is given, from which another server can make the same one.
        """
        if self.tool_format == "kimi_k2":
            return f"functions.{name}:{self.earlier_calls + index}"
        source = f"{seed or secrets.token_hex(12)} {self.earlier_calls + index}"
        digits = hashlib.sha256(source.encode()).hexdigest()
        return digits[:9] if self.tool_format == "mistral" else f"call_{digits[:24]}"

    def markers(self) -> set[str]:
        """Text that the parser has to see, even where special tokens are skipped."""
        markers = {self.tags.begin, self.tags.end} if self.thinking != "off" and not self.frame else set()
        for name in (self.tool_format, self.frame):
            if name is not None:
                markers |= {*TOOL_FORMATS[name].openers, *TOOL_FORMATS[name].markers}
        return markers


def first_thinking_state(prompt_end: str, tags: ReasoningTags = REASONING_TAGS["think"]) -> Thinking:
    """Whether the output starts in a thinking block, may open one, or has thinking turned off.

    A template may open the block itself, or close an empty one to turn thinking off.
    """
    end = prompt_end.rstrip()
    if end.endswith((tags.begin, f"{OPEN}think{SEPARATOR}")):
        return "open"
    return "off" if end.endswith(tags.end) else "optional"


class Parser:
    """Parses one choice's output incrementally. `push` returns the pieces that its text completes."""

    def __init__(self, syntax: OutputSyntax) -> None:
        self._out = OutputScanner(syntax.tools, one_call=syntax.one_call)
        self._reading = _read(self._out, syntax)

    def push(self, text: str, *, last: bool = False, finished: bool = False) -> list[OutputPiece]:
        """`finished` says that the model ended the text itself, so a call that it left open is complete."""
        out = self._out
        out.finished = finished
        out.feed(text, self._reading, last=last)
        pieces, out.pieces = out.pieces, []
        return pieces


def _read(out: OutputScanner, syntax: OutputSyntax) -> Read[None]:
    if syntax.frame:
        yield from FRAMED_FORMATS[syntax.frame](out, syntax.thinking == "open")
        return
    tool_format, tags = TOOL_FORMATS[syntax.tool_format] if syntax.tool_format else None, syntax.tags
    ends: tuple[str, ...] = ()
    if syntax.thinking != "off" and ((yield from out.accept(tags.begin)) or syntax.thinking == "open"):
        # Where a grammar forces calls, they come after the reasoning, and only those follow their schemas.
        yield from _reasoning(out, tags.end, None if syntax.bare_calls else tool_format)
        if tags.answer and (yield from out.accept(tags.answer[0])):
            ends = tags.answer[1:]
            yield from out.skip_space()
    elif syntax.thinking == "optional" and tags.lone_end and (yield from out.accept(tags.end)):
        yield from out.skip_space()
    if syntax.bare_calls:
        yield from _try_calls(out, bare_json_calls(out))
    elif tool_format and tool_format.bare and not ends:
        yield from _try_calls(out, tool_format.bare(out))
    markers = (*(tool_format.openers if tool_format else ()), *ends)
    while marker := (yield from out.until(markers, out.content, trim=bool(markers))):
        if tool_format and marker not in ends:
            opening = out.trimmed if tool_format.hides_openers else out.trimmed + marker
            yield from _try_calls(out, tool_format.read(out, marker), opening)


def _reasoning(out: OutputScanner, end: str, tool_format: ToolFormat | None) -> Read[None]:
    markers = (end, *(tool_format.openers if tool_format else ()))
    yield from out.skip_space()
    while (opener := (yield from out.until(markers, out.reasoning, trim=True))) and opener != end:
        assert tool_format is not None
        if (yield from _calls_that_end_reasoning(out, end, tool_format, opener)):
            break
    yield from out.skip_space()


def _calls_that_end_reasoning(
    out: OutputScanner, end: str, tool_format: ToolFormat, first: str
) -> Read[bool]:
    """Read calls that the model began before it closed its reasoning. Returns whether it meant them.

    It did not if it reasons on, or if it makes other calls afterwards. So their pieces are held back until
    what follows them has been seen, and if they are only a thought, their text is put back.
    """
    opening, before, held = out.trimmed + first, out.calls, list[OutputPiece]()
    opener: str | None = first
    out.mark()
    out.held = held
    while opener:
        count = out.calls
        yield from tool_format.read(out, opener)
        opener = (yield from out.accept(*tool_format.openers)) if out.calls > count else None
    out.held = None
    names = [text for kind, text in held if kind == "call"]
    meant = bool(names) and all(name in out.tools for name in names) and end not in out.recorded()
    is_closed = meant and (yield from out.accept(end))
    if is_closed and not tool_format.drafts:
        meant = not (yield from out.accept(*tool_format.openers, keep=True))
    elif meant:
        yield from out.skip_space()
        meant = not (yield from out.peek())
    if meant:
        out.commit()
        out.pieces += held
    else:
        out.calls = before
        out.reasoning(opening + out.rewind())
    return meant


def _try_calls(out: OutputScanner, reading: Read[None], opening: str = "") -> Read[None]:
    """Run `reading`. If it finds no call, its text and the `opening` before it come out as content."""
    before = out.calls
    out.mark()
    yield from reading
    if out.calls == before:
        out.content(opening + out.rewind())
    else:
        yield from out.skip_space()
