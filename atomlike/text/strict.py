"""The grammar for strict tools when no call is forced.

The model writes what it likes until it opens a call. From there to the call's end it is held to its own
format, to the name of a tool, and, if that tool is strict, to its schema. The parser sees only text, so an
opener counts whether it is written as one token or spelt out.
"""

import html
import json
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from atomlike.errors import RequestError
from atomlike.text.calls import Section, SeparatedCall
from atomlike.text.formats import TOOL_FORMATS
from atomlike.text.frames import CLOSE, OPEN, SEPARATOR
from atomlike.text.parameters import ParameterType, kinds_of, listed_values
from atomlike.text.parser import OutputSyntax
from atomlike.text.rules import MAX_GRAMMAR_BYTES, arguments_rule, json_rule, literal, marker_ids
from atomlike.text.schema import Flattener
from atomlike.text.tagged import GLM_CALL, TaggedCall
from atomlike.text.tokenizer import Tokenizer

# Given a key, or None for any key, and a type, this returns the rule for what stands before the value.
_Head = Callable[[str | None, ParameterType], str]
_EITHER_KEY = "arguments|parameters"
# Some vocabularies have a token for these too.
_TAGS = ("<function=", "</function>", "<parameter=", "</parameter>", "</invoke>", "</tool_call>")
_FREE_KEY = r"/[\w.$@:-]{1,128}/"


def strict_rules(
    tokenizer: Tokenizer, syntax: OutputSyntax, schemas: Mapping[str, Any], vocab_size: int
) -> dict[str, str]:
    builder = _Builder(tokenizer, syntax, schemas, vocab_size)
    start = {"gpt_oss": _gpt_oss, "kimi_k3": _kimi_k3, None: _unframed}[syntax.frame](builder)
    return {"start": start} | builder.rules


def _any_of(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"


class _Builder:
    def __init__(
        self, tokenizer: Tokenizer, syntax: OutputSyntax, schemas: Mapping[str, Any], vocab_size: int
    ) -> None:
        self.syntax, self.schemas = syntax, schemas
        self.rules = {"ANY": "/(?s:.*)/", "TEXT": "/(?s:.+)/", "SPACE": r"/[ \n]{1,8}/"}
        self._names: dict[tuple[str, str], str] = {}
        self._size = 0
        self._flattener = Flattener()
        ids = {token for token in marker_ids(tokenizer) if token < vocab_size}
        self._markers = added = {text: token for text, token in tokenizer.added.items() if token in ids}
        # Of the format's tags, these are single tokens that a grammar does not take for text.
        self._tags = {text: added[text] for text in (*syntax.markers(), *_TAGS) if text in added}
        self._splitter = re.compile(f"({'|'.join(map(re.escape, sorted(self._tags))) or '$^.'})")

    def define(self, body: str, form: str = "r{}") -> str:
        """Name a rule, or with the form "R{}" a lexeme. Equal ones share their name."""
        is_new = (form, body) not in self._names
        # A repeat takes no room, but it took time to build, so it counts a little.
        self._size += len(body) if is_new else len(body) // 16
        if self._size > MAX_GRAMMAR_BYTES:
            raise RequestError("tools", f"the strict ones make a grammar of over {MAX_GRAMMAR_BYTES} bytes")
        if is_new:
            head = form.format(len(self._names))
            self._names[form, body] = head.partition("[")[0]
            self.rules[head] = body
        return self._names[form, body]

    def spell(self, text: str) -> str:
        """The rule for some of the format's markup, with its tags as single tokens where they are."""
        parts = filter(None, self._splitter.split(text))
        return " ".join(f"<[{self._tags[it]}]>" if it in self._tags else literal(it) for it in parts)

    def _split(self, text: str) -> tuple[str, str]:
        """Cut markup before its first single token."""
        plain = self._splitter.split(text)[0]
        return plain, text[len(plain) :]

    def text_until(self, opener: str) -> str:
        """The rule for any text and then `opener`, which may also be spelt out."""
        spelt_out = self.define(f"ANY {literal(opener)}", "r{}[lazy]")
        plain, rest = self._split(opener)
        before = self.define(f"ANY {literal(plain)}", "R{}") if plain else "TEXT?"
        return _any_of([spelt_out, f"{before} {self.spell(rest)}"]) if rest else spelt_out

    def free_text(self, *reserved: str) -> str:
        """The rule for a piece of text, or for a marker that is no part of the `reserved` markup."""
        markup = "\0".join(reserved)
        ids = {token for text, token in self._markers.items() if text not in markup}
        firsts, lasts = (sorted(token for token in ids if token + step not in ids) for step in (-1, 1))
        ranges = ",".join(f"{first}-{last}" for first, last in zip(firsts, lasts, strict=True))
        return f"(TEXT | <[{ranges}]>)" if ids else "TEXT"

    def json_arguments(self, name: str) -> str:
        strict = self.syntax.tools[name].strict
        return self.define(arguments_rule(self.schemas[name] if strict else {"type": "object"}))

    def tagged_arguments(self, name: str, head: _Head, end: str, *, own_lines: bool = False) -> str:
        """The rule for a tool's arguments in the order of its schema, each as `head`, a value and `end`."""
        tool, root = self.syntax.tools[name], self.schemas[name]
        anything = f"({head(None, ParameterType())} {self._text_value('ANY', end)} SPACE?)*"
        if not tool.strict:
            return self.define(anything)
        shapes = []
        for shape in self._flattener.options(root, root) if root else [{"properties": {}}]:
            properties, required = shape.get("properties"), shape.get("required")
            if not isinstance(properties, Mapping):
                shapes.append('""' if shape.get("additionalProperties") is False else anything)
                continue
            parts, needed = [], set(map(str, required)) if isinstance(required, list) else set()
            for key, schema in properties.items():
                if options := self._flattener.options(schema, root):
                    kind = tool.parameters.get(key, ParameterType())
                    if kind.is_json:
                        value = self._json_value(schema, root, _python_constants(options) * own_lines, end)
                    else:
                        value = self._string_value(options, end, own_lines)
                    parts.append(f"({head(key, kind)} {value} SPACE?){'' if key in needed else '?'}")
            shapes.append(" ".join(parts) or '""')
        return self.define(" | ".join(shapes) or '""')

    def _json_value(self, schema: Any, root: Any, constants: list[str], end: str) -> str:
        usable = schema if isinstance(schema, Mapping) else {}
        value = self.define(json_rule(usable, "tools", root=root, lenient=True))
        return f'{_any_of([value, *constants])} "\\n"? {self.spell(end)}'

    def _string_value(self, options: list[Mapping[str, Any]], end: str, own_lines: bool) -> str:
        bodies = []
        for option in options:
            kinds, values = kinds_of(option), listed_values(option)
            if "null" in kinds:
                bodies += ['"null"', '"None"'] if own_lines else ['"null"']
            if values is not None:
                bodies += [literal(value) for value in values if isinstance(value, str)]
            elif "string" in kinds:
                if not option.get("minLength"):
                    return self._text_value("ANY", end)
                bodies.append("TEXT")  # A string with any other limit on its length is written as JSON.
        return self._text_value(_any_of(bodies or ['""']), end, "\n" * own_lines)

    def _text_value(self, body: str, end: str, padding: str = "") -> str:
        """The value and the text of `end` are one lexeme, since a lexeme takes all that it can."""
        plain, rest = self._split(end)
        lexeme = self.define(f"({body} & ~(ANY {literal(end)} ANY)) {literal(padding + plain)}", "R{}")
        return f"{lexeme} {self.spell(rest)}"


def _python_constants(options: list[Mapping[str, Any]]) -> list[str]:
    """The literals of Python that stand for values which the options allow."""
    return [
        f'"{constant}"'
        for constant, kind in ((True, "boolean"), (False, "boolean"), (None, "null"))
        if any(
            kind in kinds_of(option) and any(it is constant for it in listed_values(option) or [constant])
            for option in options
        )
    ]


def _unframed(builder: _Builder) -> str:
    assert builder.syntax.tool_format is not None
    name = builder.syntax.tool_format
    tool_format = TOOL_FORMATS[name]
    # A call with no opener may come first, or straight after the reasoning.
    thought_end = [builder.syntax.tags.end] if tool_format.bare and builder.syntax.thinking != "off" else []
    pieces, endings = [builder.free_text(*tool_format.openers, *thought_end)], []
    if isinstance(section := tool_format.read, Section):
        form = section.call
        assert isinstance(form, TaggedCall | SeparatedCall)
        call = _tagged_call(builder, form) if isinstance(form, TaggedCall) else _separated_call(builder, form)
        calls = f"({builder.spell(form.begin)} {call} SPACE?)+"
        pieces.append(f"{builder.text_until(form.begin)} {call}")
        for opener, closer in section.closers.items():
            pieces.append(f"{builder.text_until(opener)} SPACE? {calls} {builder.spell(closer)}")
    elif name == "glm45":
        pieces.append(f"{builder.text_until(GLM_CALL.begin)} {_tagged_call(builder, GLM_CALL)}")
    elif name == "hermes":
        call, closer = _json_call(builder, "arguments"), builder.spell("</tool_call>")
        pieces.append(f"{builder.text_until('<tool_call>')} SPACE? {call} SPACE? {closer}")
    else:  # In these formats nothing closes the calls, so they end the reply.
        calls = {"mistral": _mistral_calls, "granite": _listed_calls, "llama3_json": _llama_calls}[name](
            builder
        )
        endings += [f"{builder.text_until(opener)} SPACE? {calls}" for opener in tool_format.openers]
    bare = _bare_calls(builder) if tool_format.bare else None
    for thought in map(builder.text_until, thought_end):
        pieces.append(thought)
        endings.append(f"{thought} {bare}")
    reply = f"{_any_of(pieces)}* {_any_of(endings) + '?' if endings else ''}"
    return f"{bare} | {reply}" if bare else reply


def _json_call(builder: _Builder, key: str) -> str:
    named = _any_of(f"{literal(_quoted(name))} {_after_name(builder, name, key)}" for name in builder.schemas)
    return builder.define(rf'/\{{\s{{0,8}}("type": ?"function", ?)?"name": ?/ {named}')


def _quoted(name: str) -> str:
    return json.dumps(name, ensure_ascii=False)


def _after_name(builder: _Builder, name: str, key: str) -> str:
    end = builder.define(r'/(, ?"id": ?"[a-zA-Z0-9]{9}")?\s{0,8}\}/', "R{}")  # Mistral's models add an id.
    return rf'/,\s{{0,8}}"({key})": ?/ {builder.json_arguments(name)} {end}'


def _listed_calls(builder: _Builder) -> str:
    call = _json_call(builder, _EITHER_KEY)
    return builder.define(f'"[" SPACE? {call} ("," SPACE? {call})* SPACE? "]" SPACE?')


def _llama_calls(builder: _Builder) -> str:
    call = _json_call(builder, _EITHER_KEY)
    return builder.define(f'{call} (";" SPACE? {call})* SPACE?')


def _bare_calls(builder: _Builder) -> str:
    """With no opener, an answer becomes a call as soon as it has named a tool as a call does."""
    more, options = f"(/[,;]/ SPACE? {_json_call(builder, _EITHER_KEY)})*", []
    for bracket, closer in (("", ""), (r"\[\s*", 'SPACE? "]"')):
        start = rf'/\s*{bracket}\{{\s*("type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*/'
        firsts = []
        for name in builder.schemas:
            head = builder.define(f"{start} {literal(_quoted(name))}", "r{}[lazy]")
            firsts.append(f"{head} {_after_name(builder, name, _EITHER_KEY)}")
        options.append(f"{_any_of(firsts)} {more} {closer}")
    return builder.define(" | ".join(options))


def _mistral_calls(builder: _Builder) -> str:
    call_id = f"({builder.spell('[CALL_ID]')} /[a-zA-Z0-9]{{1,16}}/)?"
    separator = builder.define(f"{call_id} ({builder.spell('[ARGS]')})?")
    named = (f"{literal(name)} {separator} {builder.json_arguments(name)}" for name in builder.schemas)
    call = builder.define(_any_of(named))
    return builder.define(f"{_listed_calls(builder)} | {call} ({builder.spell('[TOOL_CALLS]')} {call})*")


def _separated_call(builder: _Builder, form: SeparatedCall) -> str:
    separator, options = builder.spell(form.separator), []
    for name in builder.schemas:
        arguments = builder.json_arguments(name)
        if builder.syntax.tool_format == "kimi_k2":
            head = rf"/ ?(functions\.)?/ {literal(name)} /:[0-9]{{1,6}} ?/"
            options.append(f'{builder.define(head, "R{}")} {separator} " "? {arguments}')
        else:  # The first is DeepSeek-V3.1's form, and the second is that of V3 and R1.
            fence = literal(f"{name}\n```json\n")
            options.append(f"{literal(name)} {separator} {arguments}")
            options.append(rf'"function" {separator} {fence} {arguments} /\n?```/')
    return builder.define(f"{_any_of(options)} SPACE? {builder.spell(form.end)}")


def _tagged_call(builder: _Builder, form: TaggedCall) -> str:
    def head(key: str | None, kind: ParameterType) -> str:
        is_string = kind.kinds == {"string"} and not kind.is_json
        flags = ["false"] if kind.is_json else ["true"] if is_string else ["true", "false"]
        flags = [f' string="{flag}"' for flag in flags] if form.declares_strings else [""]
        after = _any_of(
            builder.spell(form.quote + flag + form.key_end + "\n" * form.own_lines) for flag in flags
        )
        value_begin = f"SPACE? {builder.spell(form.value_begin)}" if form.value_begin else ""
        named = _FREE_KEY if key is None else literal(key)
        return (
            f"{builder.spell(form.key_begin + form.quote)} {named} {builder.define(f'{after} {value_begin}')}"
        )

    options = []
    for name in builder.schemas:
        arguments = builder.tagged_arguments(name, head, form.value_end, own_lines=form.own_lines)
        options.append(f"{literal(form.quote + name + form.quote + form.name_end)} SPACE? {arguments}")
    return builder.define(f"{_any_of(options)} {builder.spell(form.end)}")


def _gpt_oss(builder: _Builder) -> str:
    start, channel, constrain, message = (
        builder.spell(f"<|{name}|>") for name in ("start", "channel", "constrain", "message")
    )
    kind = builder.define(f'{channel} ("analysis" | "commentary")')
    json_type = builder.define(f'((" " {constrain}? | {constrain}) ("json" | "code"))? {message}')
    calls = []
    for name in builder.schemas:
        to = literal(f" to=functions.{name}")
        calls.append(f"({kind} {to} | {to} {kind}) {json_type} {builder.json_arguments(name)}")
    header = builder.define(f'{kind} {message} | {channel} "final" {json_type}')
    said = _any_of(builder.text_until(f"<|{name}|>") for name in ("end", "call", "return"))
    return f'({header} {said} {start} "assistant")* ({header} (TEXT | {said})? | {_any_of(calls)})'


def _kimi_k3(builder: _Builder) -> str:
    def head(key: str | None, kind: ParameterType) -> str:
        named = _FREE_KEY if key is None else literal(html.escape(key))
        types = _any_of(map(literal, sorted(kind.kinds | ({"number"} if "integer" in kind.kinds else set()))))
        after = builder.define(f"""{literal('" type="')} {types} {builder.spell(f'"{SEPARATOR}')}""")
        return f"""{builder.spell(f'{OPEN}argument key="')} {named} {after}"""

    def tag(marker: str, name: str) -> str:
        return builder.spell(f"{marker}{name}{SEPARATOR}")

    calls = []
    for name in builder.schemas:
        named = builder.spell(f'{OPEN}call tool="{html.escape(name)}" index="')
        tagged = builder.tagged_arguments(name, head, f"{CLOSE}argument{SEPARATOR}")
        calls.append(f"""{named} /[0-9]{{1,3}}/ {builder.spell(f'"{SEPARATOR}')} {tagged}""")
    tools = f"{tag('', 'tools')} ({_any_of(calls)} {tag(CLOSE, 'call')})+ {tag(CLOSE, 'tools')}"
    element = _any_of([tag("", "think"), tag("", "response"), tools])
    return f"({builder.free_text(OPEN)} | {builder.text_until(OPEN)} {element})*"
