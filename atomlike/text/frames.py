"""Parsers for framed formats, which wrap all of a model's output in markup.

Other formats write the answer as plain text and mark only reasoning and tool calls; see formats.py.
"""

import html
import re

from atomlike.text.arguments import ArgumentsWriter
from atomlike.text.output_scanner import OutputScanner, drop
from atomlike.text.scanner import Read

OPEN, CLOSE, SEPARATOR = "<|open|>", "<|close|>", "<|sep|>"
_MESSAGE_ENDS = ("<|end|>", "<|call|>", "<|return|>")


def gpt_oss(out: OutputScanner, thinking: bool) -> Read[None]:
    """Parse gpt-oss's messages, each HEADER <|message|> BODY <|end|>. The header says what the body is."""
    while True:
        header, marker = yield from out.collect("<|message|>")
        if marker is None:
            if "<|" not in header and not header.startswith(" to="):
                out.content(header)  # The model is not using this format.
            return
        if (recipient := re.search(r"to=(?:functions\.)?([^\s<]+)", header)) and out.tools:
            out.call(recipient[1])
            is_json = yield from out.accept("{", keep=True)
            if is_json:
                yield from out.json_value(out.arguments)
            elif (yield from out.accept(*_MESSAGE_ENDS, keep=True)) or (
                out.finished and not out.text.strip()
            ):
                out.arguments("{}")
            sink = drop if is_json else out.arguments
        else:
            sink = out.reasoning if "<|channel|>analysis" in header else out.content
        yield from out.until(_MESSAGE_ENDS, sink)


def kimi_k3(out: OutputScanner, thinking: bool) -> Read[None]:
    """Parse Kimi-K3's elements, each <|open|>TAG key="value"<|sep|> BODY <|close|>TAG<|sep|>.

    The prompt has already opened the first element.
    """
    marker = yield from out.until([OPEN, CLOSE], out.reasoning if thinking else out.content)
    call: ArgumentsWriter | None = None  # the call that is open
    while marker is not None:
        head, marker = yield from out.collect(SEPARATOR) if marker == OPEN else _closing(out)
        if marker is None:
            break
        tag = head.partition(" ")[0]
        attributes = {key: html.unescape(value) for key, value in re.findall(r'\b(\w+)="([^"]*)"', head)}
        sink = {"think": out.reasoning, "response": out.content}.get(tag, drop)
        if call and tag in ("call", "/call", "/tools", "/message"):
            call.close()
            call = None
        if tag == "call" and attributes.get("tool") and out.tools:
            call = ArgumentsWriter(out, attributes["tool"])
        elif tag == "json" and call and not call.keys:
            yield from out.json_value(out.arguments)
            call = None
        elif tag == "argument" and call:
            kind = attributes.get("type")
            is_string = None if kind is None else kind == "string"
            value = yield from call.begin_value(attributes.get("key", ""), is_string)
            if (yield from out.up_to([CLOSE, f"{OPEN}argument "], value.write)):
                value.end()
            elif not value.end_with_output():
                return
        marker = yield from out.until([OPEN, CLOSE], sink)
    if call and out.finished:
        call.close()


def _closing(out: OutputScanner) -> Read[tuple[str, str | None]]:
    tag, marker = yield from out.collect(SEPARATOR)
    return f"/{tag}", marker


FRAMED_FORMATS = {"gpt_oss": gpt_oss, "kimi_k3": kimi_k3}
