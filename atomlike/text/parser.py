"""Split a chat model's output into reasoning, content and tool calls."""

import hashlib
import secrets
from typing import Literal

from msgspec import Struct

from atomlike.text.formats import END_THINK, THINK, TOOL_FORMATS, OutputPiece, OutputScanner, json_calls
from atomlike.text.frames import FRAMED_FORMATS, OPEN, SEPARATOR
from atomlike.text.scanner import Read

Thinking = Literal["off", "optional", "open"]


class OutputSyntax(Struct, frozen=True, kw_only=True):
    """Tells the parser what to expect in the output of one request."""

    thinking: Thinking = "off"  # "open" means that the prompt has already begun a thinking block.
    frame: str | None = None  # a key of FRAMES, if the format wraps the whole output in markup
    tool_format: str | None = None
    tools: dict[str, list[str]] = {}  # for each tool, the names of its string parameters
    bare_calls: bool = False  # whether a grammar lets the answer be a JSON list of calls
    one_call: bool = False
    earlier_calls: int = 0  # the number of tool calls in the conversation so far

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
        markers = {THINK, END_THINK} if self.thinking != "off" and not self.frame else set()
        for name in (self.tool_format, self.frame):
            if name is not None:
                markers |= {*TOOL_FORMATS[name].openers, *TOOL_FORMATS[name].markers}
        return markers


def first_thinking_state(prompt_end: str) -> Thinking:
    """Whether the output starts in a thinking block, may open one, or has thinking turned off.

    A template may open the block itself, or close an empty one to turn thinking off.
    """
    end = prompt_end.rstrip()
    if end.endswith((THINK, f"{OPEN}think{SEPARATOR}")):
        return "open"
    return "off" if end.endswith(END_THINK) else "optional"


class Parser:
    """Parses one choice's output incrementally. `push` returns the pieces that its text completes."""

    def __init__(self, syntax: OutputSyntax) -> None:
        self._out = OutputScanner(syntax.tools, one_call=syntax.one_call)
        self._reading = _read(self._out, syntax)

    def push(self, text: str, *, last: bool = False) -> list[OutputPiece]:
        out = self._out
        out.feed(text, self._reading, last=last)
        pieces, out.pieces = out.pieces, []
        return pieces


def _read(out: OutputScanner, syntax: OutputSyntax) -> Read[None]:
    if syntax.frame:
        yield from FRAMED_FORMATS[syntax.frame](out, syntax.thinking == "open")
        return
    if syntax.thinking != "off" and ((yield from out.accept(THINK)) or syntax.thinking == "open"):
        yield from out.skip_space()
        yield from out.until([END_THINK], out.reasoning, trim=True)
        yield from out.skip_space()
    tool_format = TOOL_FORMATS[syntax.tool_format] if syntax.tool_format else None
    if syntax.bare_calls or (tool_format and tool_format.bare):
        yield from _try_calls(out, json_calls(out, known_only=True))
    if tool_format is None:
        yield from out.until((), out.content)
        return
    while opener := (yield from out.until(tool_format.openers, out.content, trim=True)):
        yield from _try_calls(out, tool_format.read(out), out.trimmed + opener)


def _try_calls(out: OutputScanner, reading: Read[None], opening: str = "") -> Read[None]:
    """Run `reading`. If it finds no call, its text and the `opening` before it come out as content."""
    before = out.calls
    out.mark()
    yield from reading
    if out.calls == before:
        out.content(opening + out.rewind())
    else:
        yield from out.skip_space()
