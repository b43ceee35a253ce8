"""The parts from which strict.py builds each format's grammar: markup, free text and a tool's arguments."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from atomlike.errors import RequestError
from atomlike.text.parameters import ParameterType, kinds_of, listed_values
from atomlike.text.parser import OutputSyntax
from atomlike.text.rules import MAX_GRAMMAR_BYTES, arguments_rule, json_rule, literal, marker_ids
from atomlike.text.schema import Flattener
from atomlike.text.tokenizer import Tokenizer

# Some vocabularies have a token for these too.
_TAGS = ("<function=", "</function>", "<parameter=", "</parameter>", "</invoke>", "</tool_call>")


@dataclass(frozen=True)
class StrictParameter:
    """A parameter of a strict tool."""

    key: str
    kind: ParameterType
    is_required: bool
    schema: Any
    root: Any  # the tool's whole schema, which `schema` may refer to
    options: list[Mapping[str, Any]]  # the alternatives of `schema`


@dataclass(frozen=True)
class TagRules:
    """What stands around a value in a format with tags. A key of None stands for any key."""

    head: Callable[[str | None, ParameterType], str]  # returns the rule for what stands before the value
    end: str  # the text that ends a value
    after: Callable[[str | None], str] = lambda key: "SPACE?"  # returns the rule for what follows `end`
    own_lines: bool = False
    python: bool = False


def any_of(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"


class StrictBuilder:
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
        return any_of([spelt_out, f"{before} {self.spell(rest)}"]) if rest else spelt_out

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

    def shapes(self, name: str) -> list[list[StrictParameter] | None]:
        """The arguments of each alternative of a tool's schema, in its order. None allows any arguments."""
        tool, root = self.syntax.tools[name], self.schemas[name]
        if not tool.strict:
            return [None]
        shapes: list[list[StrictParameter] | None] = []
        for shape in self._flattener.options(root, root) if root else ():
            properties, required = shape.get("properties"), shape.get("required")
            if not isinstance(properties, Mapping):
                shapes.append([] if shape.get("additionalProperties") is False else None)
                continue
            needed = set(map(str, required)) if isinstance(required, list) else set()
            shapes.append(
                [
                    StrictParameter(
                        key, tool.parameters.get(key, ParameterType()), key in needed, schema, root, options
                    )
                    for key, schema in properties.items()
                    if (options := self._flattener.options(schema, root))
                ]
            )
        return shapes or [[]]

    def tagged_arguments(self, name: str, tags: TagRules) -> str:
        anything = (
            f"({tags.head(None, ParameterType())} {self._text_value('ANY', tags.end)} {tags.after(None)})*"
        )
        shapes = (
            anything if shape is None else " ".join(self._tagged(one, tags) for one in shape) or '""'
            for shape in self.shapes(name)
        )
        return self.define(" | ".join(shapes))

    def _tagged(self, argument: StrictParameter, tags: TagRules) -> str:
        if argument.kind.is_json:
            value = f'{self.json_value(argument, python=tags.python)} "\\n"? {self.spell(tags.end)}'
        else:
            value = self._string_value(argument.options, tags)
        whole = f"({tags.head(argument.key, argument.kind)} {value} {tags.after(argument.key)})"
        return whole if argument.is_required else f"{whole}?"

    def json_value(self, argument: StrictParameter, *, python: bool) -> str:
        """`python` also allows True, False and None, where the schema allows what they stand for."""
        usable = argument.schema if isinstance(argument.schema, Mapping) else {}
        value = self.define(json_rule(usable, "tools", root=argument.root, lenient=True))
        return any_of([value, *(_python_constants(argument.options) if python else ())])

    def _string_value(self, options: list[Mapping[str, Any]], tags: TagRules) -> str:
        bodies = []
        for option in options:
            kinds, values = kinds_of(option), listed_values(option)
            if "null" in kinds:
                bodies += ['"null"', '"None"'] if tags.python else ['"null"']
            if values is not None:
                bodies += [literal(value) for value in values if isinstance(value, str)]
            elif "string" in kinds:
                if not option.get("minLength"):
                    return self._text_value("ANY", tags.end)
                bodies.append("TEXT")  # A string with any other limit on its length is written as JSON.
        return self._text_value(any_of(bodies or ['""']), tags.end, "\n" * tags.own_lines)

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
