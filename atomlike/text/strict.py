"""The grammar for strict tools when no call is forced.

The model writes what it likes until it opens a call. From there to the call's end it is held to its own
format, to the name of a tool, and, if that tool is strict, to its schema. The parser sees only text, so an
opener counts whether it is written as one token or spelt out.
"""

import html
import json
from collections.abc import Mapping
from typing import Any

from atomlike.text.calls import CallForm, Section, SeparatedCall
from atomlike.text.formats import TOOL_FORMATS
from atomlike.text.frames import CLOSE, OPEN, SEPARATOR
from atomlike.text.nested import NAMESPACE
from atomlike.text.parameters import ParameterType
from atomlike.text.parser import OutputSyntax
from atomlike.text.pythonic import FENCES
from atomlike.text.rules import literal
from atomlike.text.strict_builder import StrictBuilder, StrictParameter, TagRules, any_of
from atomlike.text.tagged import GLM_CALL, TaggedCall
from atomlike.text.tokenizer import Tokenizer

_EITHER_KEY = "arguments|parameters"
_KEY = r"[\w.$@:-]{1,128}"
_FREE_KEY = f"/{_KEY}/"


def strict_rules(
    tokenizer: Tokenizer, syntax: OutputSyntax, schemas: Mapping[str, Any], vocab_size: int
) -> dict[str, str]:
    builder = StrictBuilder(tokenizer, syntax, schemas, vocab_size)
    start = {"gpt_oss": _gpt_oss, "kimi_k3": _kimi_k3, None: _unframed}[syntax.frame](builder)
    return {"start": start} | builder.rules


def _unframed(builder: StrictBuilder) -> str:
    assert builder.syntax.tool_format is not None
    name = builder.syntax.tool_format
    tool_format = TOOL_FORMATS[name]
    # A call with no opener may come first, or straight after the reasoning.
    thought_end = [builder.syntax.tags.end] if tool_format.bare and builder.syntax.thinking != "off" else []
    pieces, endings = [builder.free_text(*tool_format.openers, *thought_end)], []
    if isinstance(section := tool_format.read, Section):
        form = section.call
        call = _call_in_section(builder, form)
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
        endings += [
            f"{builder.text_until(opener)} SPACE? {_CALLS_AFTER[name](builder, opener)}"
            for opener in tool_format.openers
        ]
    bare = _bare_calls(builder, with_python=name == "pythonic") if tool_format.bare else None
    for thought in map(builder.text_until, thought_end):
        pieces.append(thought)
        endings.append(f"{thought} {bare}")
    reply = f"{any_of(pieces)}* {any_of(endings) + '?' if endings else ''}"
    return f"{bare} | {reply}" if bare else reply


def _call_in_section(builder: StrictBuilder, form: CallForm) -> str:
    if isinstance(form, TaggedCall):
        return _tagged_call(builder, form)
    return _separated_call(builder, form) if isinstance(form, SeparatedCall) else _nested_call(builder)


def _json_call(builder: StrictBuilder, key: str) -> str:
    named = any_of(f"{literal(_quoted(name))} {_after_name(builder, name, key)}" for name in builder.schemas)
    return builder.define(rf'/\{{\s{{0,8}}("type": ?"function", ?)?"name": ?/ {named}')


def _quoted(name: str) -> str:
    return json.dumps(name, ensure_ascii=False)


def _after_name(builder: StrictBuilder, name: str, key: str) -> str:
    end = builder.define(r'/(, ?"id": ?"[a-zA-Z0-9]{9}")?\s{0,8}\}/', "R{}")  # Mistral's models add an id.
    return rf'/,\s{{0,8}}"({key})": ?/ {builder.json_arguments(name)} {end}'


def _listed_calls(builder: StrictBuilder, opener: str = "") -> str:
    call = _json_call(builder, _EITHER_KEY)
    return builder.define(f'"[" SPACE? {call} ("," SPACE? {call})* SPACE? "]" SPACE?')


def _llama_calls(builder: StrictBuilder, opener: str) -> str:
    call = _json_call(builder, _EITHER_KEY)
    return builder.define(f'{call} (";" SPACE? {call})* SPACE?')


def _phi_calls(builder: StrictBuilder, opener: str) -> str:
    call = _json_call(builder, _EITHER_KEY)
    calls = f'{call} ("," SPACE? {call})* SPACE?'
    if opener.endswith("["):
        return builder.define(f'{calls} "]"')
    return builder.define(f'("[" SPACE? {calls} "]" SPACE? | {calls}) ({builder.spell("<|/tool_call|>")})?')


def _pythonic_calls(builder: StrictBuilder, opener: str) -> str:
    call, end = _json_call(builder, _EITHER_KEY), builder.spell("<|python_end|>")
    in_json = f"{call} (/[,;]/? SPACE? {call})* SPACE? | {_listed_calls(builder)}"
    in_python = f'"[" SPACE? {_python_call(builder)} {_rest_of_python_list(builder)}'
    return builder.define(f"({end})? ({in_json} | {in_python}) ({end})?")


def _python_call(builder: StrictBuilder) -> str:
    named = (f"{literal(name + '(')} {_python_arguments(builder, name)}" for name in builder.schemas)
    return builder.define(any_of(named))


def _rest_of_python_list(builder: StrictBuilder) -> str:
    return builder.define(f'("," SPACE? {_python_call(builder)})* SPACE? "]"')


def _python_arguments(builder: StrictBuilder, name: str) -> str:
    """The rule for what follows a call's opening bracket. A strict tool's values are written as JSON."""
    value = "python_value"
    builder.rules |= {
        value: r"PYTHON_STRING | /[\w.+-]+/ | /[\[({]/ python_items? /[\])}]/",
        "python_items": f'{value} (/[,:]/ SPACE? {value})* ","?',
        "PYTHON_STRING": r"""/"([^"\\]|\\(?s:.))*"|'([^'\\]|\\(?s:.))*'/""",
    }
    free = f'{_FREE_KEY} "=" {value}'
    shapes = [
        f'({free} ("," SPACE? {free})*)?' if shape is None else _between_commas(builder, shape)
        for shape in builder.shapes(name)
    ]
    return builder.define(f'{any_of(shapes)} ")"')


def _between_commas(builder: StrictBuilder, arguments: list[StrictParameter]) -> str:
    first = later = '""'  # These are the rules for the remaining arguments, if none or some came before.
    for argument in reversed(arguments):
        pair = builder.define(f"{literal(argument.key + '=')} {builder.json_value(argument, python=True)}")
        first = builder.define(f"{pair} {later}" + ("" if argument.is_required else f" | {first}"))
        later = builder.define(f'("," SPACE? {pair}){"" if argument.is_required else "?"} {later}')
    return first


def _bare_calls(builder: StrictBuilder, *, with_python: bool) -> str:
    """With no opener, an answer becomes a call as soon as it has named a tool as a call does."""
    more, options = f"(/[,;]/? SPACE? {_json_call(builder, _EITHER_KEY)})*", []
    lead = rf"\s*(({'|'.join(FENCES)})\s*)?" if with_python else r"\s*"
    for bracket, closer in (("", ""), (r"\[\s*", 'SPACE? "]"')):
        start = rf'/{lead}{bracket}\{{\s*("type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*/'
        firsts = []
        for name in builder.schemas:
            head = builder.define(f"{start} {literal(_quoted(name))}", "r{}[lazy]")
            firsts.append(f"{head} {_after_name(builder, name, _EITHER_KEY)}")
        options.append(f"{any_of(firsts)} {more} {closer}")
    if not with_python:
        return builder.define(" | ".join(options))
    firsts = []
    for name in builder.schemas:
        head = builder.define(rf"/{lead}\[\s*/ {literal(name + '(')}", "r{}[lazy]")
        firsts.append(f"{head} {_python_arguments(builder, name)}")
    options.append(f"{any_of(firsts)} {_rest_of_python_list(builder)}")
    return builder.define(f'{any_of(options)} (SPACE? "```")?')


def _mistral_calls(builder: StrictBuilder, opener: str) -> str:
    call_id = f"({builder.spell('[CALL_ID]')} /[a-zA-Z0-9]{{1,16}}/)?"
    separator = builder.define(f"{call_id} ({builder.spell('[ARGS]')})?")
    named = (f"{literal(name)} {separator} {builder.json_arguments(name)}" for name in builder.schemas)
    call = builder.define(any_of(named))
    return builder.define(f"{_listed_calls(builder)} | {call} ({builder.spell('[TOOL_CALLS]')} {call})*")


_CALLS_AFTER = {
    "mistral": _mistral_calls,
    "granite": _listed_calls,
    "llama3_json": _llama_calls,
    "phi4_mini_json": _phi_calls,
    "pythonic": _pythonic_calls,
}


def _separated_call(builder: StrictBuilder, form: SeparatedCall) -> str:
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
    return builder.define(f"{any_of(options)} SPACE? {builder.spell(form.end)}")


def _tagged_call(builder: StrictBuilder, form: TaggedCall) -> str:
    def head(key: str | None, kind: ParameterType) -> str:
        is_string = kind.kinds == {"string"} and not kind.is_json
        flags = ["false"] if kind.is_json else ["true"] if is_string else ["true", "false"]
        flags = [f' string="{flag}"' for flag in flags] if form.declares_strings else [""]
        after = any_of(
            builder.spell(form.quote + flag + form.key_end + "\n" * form.own_lines) for flag in flags
        )
        value_begin = f"SPACE? {builder.spell(form.value_begin)}" if form.value_begin else ""
        named = _FREE_KEY if key is None else literal(key)
        return (
            f"{builder.spell(form.key_begin + form.quote)} {named} {builder.define(f'{after} {value_begin}')}"
        )

    options, tags = [], TagRules(head, form.value_end, own_lines=form.own_lines, python=form.python)
    for name in builder.schemas:
        arguments = builder.tagged_arguments(name, tags)
        options.append(f"{literal(form.quote + name + form.quote + form.name_end)} SPACE? {arguments}")
    return builder.define(f"{any_of(options)} {builder.spell(form.end)}")


def _nested_call(builder: StrictBuilder) -> str:
    """Each part ends with the next tag's NAMESPACE, since nothing else shows where a value stops."""
    namespace = builder.spell(NAMESPACE)
    any_tag = builder.define(rf"/<\/?{_KEY}>/ & ~/<\/?(invoke|tool_call)>/", "R{}")
    tags = TagRules(
        lambda key, kind: any_tag if key is None else literal(f"<{key}>"),
        NAMESPACE,
        after=lambda key: "" if key is None else f"{literal(f'</{key}>')} SPACE? {namespace}",
    )
    named = (
        f"{literal(_quoted(name) + '>')} SPACE? {namespace} {builder.tagged_arguments(name, tags)}"
        for name in builder.schemas
    )
    return builder.define(f'{any_of(named)} "</invoke>"')


def _gpt_oss(builder: StrictBuilder) -> str:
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
    said = any_of(builder.text_until(f"<|{name}|>") for name in ("end", "call", "return"))
    return f'({header} {said} {start} "assistant")* ({header} (TEXT | {said})? | {any_of(calls)})'


def _kimi_k3(builder: StrictBuilder) -> str:
    def head(key: str | None, kind: ParameterType) -> str:
        named = _FREE_KEY if key is None else literal(html.escape(key))
        types = any_of(map(literal, sorted(kind.kinds | ({"number"} if "integer" in kind.kinds else set()))))
        after = builder.define(f"""{literal('" type="')} {types} {builder.spell(f'"{SEPARATOR}')}""")
        return f"""{builder.spell(f'{OPEN}argument key="')} {named} {after}"""

    def tag(marker: str, name: str) -> str:
        return builder.spell(f"{marker}{name}{SEPARATOR}")

    calls = []
    for name in builder.schemas:
        named = builder.spell(f'{OPEN}call tool="{html.escape(name)}" index="')
        tagged = builder.tagged_arguments(name, TagRules(head, f"{CLOSE}argument{SEPARATOR}"))
        calls.append(f"""{named} /[0-9]{{1,3}}/ {builder.spell(f'"{SEPARATOR}')} {tagged}""")
    tools = f"{tag('', 'tools')} ({any_of(calls)} {tag(CLOSE, 'call')})+ {tag(CLOSE, 'tools')}"
    element = any_of([tag("", "think"), tag("", "response"), tools])
    return f"({builder.free_text(OPEN)} | {builder.text_until(OPEN)} {element})*"
