"""Grammars for structured output and forced tool calls. The engine compiles and enforces them."""

import html
import json
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import llguidance
from msgspec import Struct
from msgspec.structs import replace

from atomlike import hub
from atomlike.config import EngineConfig
from atomlike.errors import RequestError
from atomlike.protocol.engine_messages import Grammar
from atomlike.text.ebnf import as_lark
from atomlike.text.frames import CLOSE, OPEN, SEPARATOR
from atomlike.text.parser import OutputSyntax
from atomlike.text.rules import MAX_GRAMMAR_BYTES, arguments_rule, json_rule, literal, marker, marker_ids
from atomlike.text.strict import strict_rules
from atomlike.text.tokenizer import Tokenizer, load_tokenizer

ConstraintKind = Literal["json_schema", "regex", "choice", "grammar"]  # A grammar is EBNF or Lark.
MAX_FORCED_CALLS = 16
_FORCED_LOOKAHEAD = 2048  # characters


class Constraint(Struct, frozen=True):
    """What the answer has to match. `field` is the part of the request that asked for it."""

    kind: ConstraintKind
    value: Any
    field: str


def only_constraint(candidates: Sequence[Constraint]) -> Constraint | None:
    """Return the candidate that has a value, if any. Raises RequestError if several have one."""
    given = [candidate for candidate in candidates if candidate.value is not None]
    if len(given) > 1:
        raise RequestError(given[1].field, f"cannot be used together with {given[0].field}")
    return given[0] if given else None


def build_grammar(
    tokenizer: Tokenizer,
    syntax: OutputSyntax,
    constraint: Constraint | None,
    calls: Mapping[str, Any],
    vocab_size: int | None = None,
) -> Grammar:
    """Build a grammar for optional reasoning, followed by an answer or by tool calls.

    The answer must match `constraint`. `calls` maps each tool that may be called to its parameters' schema.
    If `syntax` has strict tools, the answer is free, and the calls are in the model's own format.
    """
    field = constraint.field if constraint else "tools"
    if any(tool.strict for tool in syntax.tools.values()):
        rules = strict_rules(tokenizer, syntax, calls, vocab_size or tokenizer.size)
    else:
        rules = _answer_or_calls(tokenizer, syntax, constraint, calls)
    grammars = [{"lark_grammar": "".join(f"{name}: {body}\n" for name, body in rules.items())}]
    if constraint and constraint.kind == "grammar":
        grammars.append({"name": "given", "lark_grammar": _lark(constraint.value, field)})
    source = json.dumps({"grammars": grammars}, ensure_ascii=False)
    if len(source) > MAX_GRAMMAR_BYTES:
        raise RequestError(field, f"makes a grammar of {len(source)} bytes; the limit is {MAX_GRAMMAR_BYTES}")
    return Grammar(source=source, field=field)


def _answer_or_calls(
    tokenizer: Tokenizer, syntax: OutputSyntax, constraint: Constraint | None, calls: Mapping[str, Any]
) -> dict[str, str]:
    rules = {"ANY": r"/(?s:.*)/", "SPACE": r"/[ \n]{1,2}/"}
    if constraint:
        rules["answer"] = _answer(constraint)
        # The choices form one lexeme, because the parser allows only 2,000 alternatives in a rule.
        if constraint.kind == "choice":
            rules |= {"answer": "CHOICE", "CHOICE": rules["answer"]}
    for i, schema in enumerate(calls.values()):
        rules[f"arguments{i}"] = arguments_rule(schema)
    if constraint and constraint.kind != "json_schema" and syntax.tags.end in str(constraint.value):
        syntax = replace(syntax, thinking="off")  # The pattern covers the reasoning itself.
    frame = {"gpt_oss": _gpt_oss, "kimi_k3": _kimi_k3, None: _thinking_then_answer}[syntax.frame]
    return rules | frame(tokenizer, syntax, bool(constraint), list(calls))


def _thinking_then_answer(
    tokenizer: Tokenizer, syntax: OutputSyntax, answer: bool, names: list[str]
) -> dict[str, str]:
    rules = {"reply": " | ".join(["answer"] * answer + ["calls"] * bool(names))}
    if names:
        heads = [literal(f'{{"name": {json.dumps(name)}, "arguments": ') for name in names]
        rules["call"] = " | ".join(f'{head} arguments{i} "}}"' for i, head in enumerate(heads))
        rules["calls"] = (
            '"[" call "]"' if syntax.one_call else f'"[" call (", " call){{0,{MAX_FORCED_CALLS - 1}}} "]"'
        )
    if syntax.thinking == "off":
        return rules | {"start": "reply"}
    begin, end = syntax.tags.begin, syntax.tags.end
    if end in tokenizer.added:
        rules["thought"] = f"ANY {marker(tokenizer, end)}"
    else:
        rules["thought[lazy]"] = f"ANY {literal(end)}"
    if syntax.thinking == "open":
        return rules | {"start": "thought SPACE? reply"}
    unthought = f" | {marker(tokenizer, end)}" if syntax.tags.lone_end else ""
    return rules | {"start": f"({marker(tokenizer, begin)} thought SPACE?{unthought})? reply"}


def _gpt_oss(tokenizer: Tokenizer, syntax: OutputSyntax, answer: bool, names: list[str]) -> dict[str, str]:
    start, channel, message, end = (
        marker(tokenizer, f"<|{n}|>") for n in ("start", "channel", "message", "end")
    )
    replies = [f'"final" {message} answer'] * answer
    replies += [
        f"{literal(f'commentary to=functions.{name} json')} {message} arguments{i}"
        for i, name in enumerate(names)
    ]
    analysis = f'{channel} "analysis" {message} ANY {end} {start} "assistant"'
    return {"start": f"({analysis})? {channel} ({' | '.join(replies)})"}


def _kimi_k3(tokenizer: Tokenizer, syntax: OutputSyntax, answer: bool, names: list[str]) -> dict[str, str]:
    def tag(bracket: str, head: str) -> str:
        return f"{marker(tokenizer, bracket)} {head} {marker(tokenizer, SEPARATOR)}"

    def element(name: str, body: str, attributes: str = "") -> str:
        return f"{tag(OPEN, literal(name) + attributes)} {body} {tag(CLOSE, literal(name))}"

    end_think, end_response, end_message = (
        tag(CLOSE, f'"{name}"') for name in ("think", "response", "message")
    )
    replies, rules = [f"answer {end_response}"] * answer, {}
    if names:
        calls = []
        for i, name in enumerate(names):
            named = literal(f' tool="{html.escape(name)}" index="')
            arguments = element("json", f"arguments{i}", " " + literal(' type="object"'))
            calls.append(element("call", arguments, f' {named} /[0-9]{{1,3}}/ "\\""'))
        rules["call"] = " | ".join(calls)
        repeated = "call" if syntax.one_call else f"call{{1,{MAX_FORCED_CALLS}}}"
        replies.append(f"{end_response} {element('tools', repeated)}")
    thought = f"ANY {end_think} {tag(OPEN, literal('response'))}" if syntax.thinking == "open" else ""
    return rules | {"start": f"{thought} ({' | '.join(replies)}) {end_message}"}


def _answer(constraint: Constraint) -> str:
    value, field = constraint.value, constraint.field
    if constraint.kind == "json_schema":
        return json_rule(value, field)
    if constraint.kind == "grammar":
        return "@given"  # It is a grammar of its own, so its names and its `%ignore` reach no other rule.
    if constraint.kind == "regex":
        if not isinstance(value, str):
            raise RequestError(field, "must be a string")
        return f"/{llguidance.regex_to_lark(value)}/" if value else '""'
    if isinstance(value, str) or not value or not all(isinstance(choice, str) for choice in value):
        raise RequestError(field, "must be a list of at least one string")
    return " | ".join(map(literal, value))


def _lark(grammar: Any, field: str) -> str:
    if not isinstance(grammar, str) or not grammar.strip():
        raise RequestError(field, "must be a grammar in EBNF or in Lark")
    if len(grammar) > MAX_GRAMMAR_BYTES:
        raise RequestError(field, f"has {len(grammar)} characters; the limit is {MAX_GRAMMAR_BYTES}")
    try:
        return as_lark(grammar)
    except ValueError as error:
        raise RequestError(field, f"the grammar is not valid: {error}") from None


class _GrammarVocabulary:
    """Adapts a tokenizer to the interface that `llguidance.TokenizerWrapper` expects."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, eos_token_ids: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._markers = marker_ids(tokenizer)
        self.special_token_ids = sorted(token for token in self._markers.union(eos_token_ids) if token < size)
        self.tokens = [tokenizer.token_bytes(token) for token in range(size)]
        # With no EOS token, use an id past the end of the vocabulary, which is never sampled.
        self.eos_token_id = eos_token_ids[0] if eos_token_ids else size
        self.tokens += [] if eos_token_ids else [b"<end>"]
        self.special_token_ids += [] if eos_token_ids else [size]

    def __call__(self, text: str) -> list[int]:
        """Encode text that a grammar forces. It is plain text, even where it spells a marker."""
        if not isinstance(text, str):
            # The wrapper tries bytes first, and switches to text on an error.
            raise TypeError("text, not bytes")
        ids = []
        # For every mask, llguidance passes all the text that is still forced, and takes only its first token.
        for token in self._tokenizer.encode_tail(text[:_FORCED_LOOKAHEAD]):
            spelt = self._tokenizer.token_name(token) if token in self._markers else ""
            ids += self(spelt[:1]) + self(spelt[1:]) if len(spelt) > 1 else [token]
        return ids


def grammar_tokenizer(config: EngineConfig, vocab_size: int, eos_token_ids: Sequence[int]) -> Any:
    """The `llguidance.LLTokenizer` that these grammars are compiled against."""
    tokenizer = load_tokenizer(
        hub.locate_tokenizer(*config.tokenizer_source), trust_remote_code=config.trust_remote_code
    )
    vocabulary = _GrammarVocabulary(tokenizer, vocab_size, eos_token_ids)
    return llguidance.LLTokenizer(
        llguidance.TokenizerWrapper(vocabulary), eos_token=list(eos_token_ids) or None
    )
