"""Translates EBNF, as llama.cpp (GBNF) and XGrammar write it, into llguidance's dialect of Lark.

The two differ only in their tokens, so this goes token by token and leaves the syntax to llguidance.
Its own converter refuses a `|` that begins a line and escapes such as `\\u00e9`, and its `.` does not match
a newline.
"""

import re
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter

_TOKEN = re.compile(
    r"""(?P<skip>\s+|\#[^\n]*)
    | (?P<head>[\w-]+)\s*::=
    | (?P<name>[\w-]+)
    | "(?P<string>(?:[^"\\]|\\.)*)"
    | \[(?P<set>(?:[^]\\]|\\.)*)\]
    | (?P<operator>[()|*+?.]|\{[\d\s,]+\})
    | (?P<other>.)""",
    re.VERBOSE | re.DOTALL,
)
_CHARACTER = re.compile(r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\?.", re.DOTALL)
_ESCAPES = dict(zip("abefnrtv0", "\a\b\x1b\f\n\r\t\v\0", strict=True))
_FIRST_RULE = re.compile(r"(?:\s|#[^\n]*\n)*[\w-]+\s*::=")


def as_lark(grammar: str) -> str:
    """Translate a grammar if it is EBNF, and otherwise take it for Lark. Raises ValueError."""
    if not _FIRST_RULE.match(grammar):
        return grammar
    rules = _read_rules(grammar)
    uses = {name: {token[0] for token in body if token["name"]} for name, body in rules.items()}
    if missing := {"root"}.union(*uses.values()) - rules.keys():
        raise ValueError(f"it has no rule named {min(missing)!r}")
    # A rule that leads to no recursion becomes a terminal, which llguidance matches far faster than a rule.
    regular = _without_recursion(uses)
    names = {name: f"R{i}" if name in regular else f"r{i}" for i, name in enumerate(rules)}
    lines = [f"{names[name]}: {_expression(body, names)}\n" for name, body in rules.items()]
    return "".join(lines) + f"start: {names['root']}\n"


def _read_rules(grammar: str) -> dict[str, list[re.Match[str]]]:
    rules: dict[str, list[re.Match[str]]] = {}
    body: list[re.Match[str]] = []
    for token in _TOKEN.finditer(grammar):
        if token["other"] or token["head"] in rules:
            line = grammar.count("\n", 0, token.start()) + 1
            problem = "a second rule named" if token["head"] else "an unexpected"
            raise ValueError(f"line {line} has {problem} {token['head'] or token[0]!r}")
        if token["head"]:
            body = rules[token["head"]] = []
        elif not token["skip"]:
            body.append(token)
    return rules


def _without_recursion(uses: dict[str, set[str]]) -> set[str]:
    order, found = TopologicalSorter(uses), set[str]()
    with suppress(CycleError):  # The sorter still gives the rules that no cycle holds up.
        order.prepare()
    while ready := order.get_ready():
        found.update(ready)
        order.done(*ready)
    return found


def _expression(body: list[re.Match[str]], names: dict[str, str]) -> str:
    words: list[str] = []
    for token in body:
        if token["name"]:
            words.append(names[token[0]])
        elif token["string"] is not None:
            words.append(f"/{_characters(token['string'])}/" if token["string"] else '""')
        elif (members := token["set"]) is not None:
            negation = "^" * members.startswith("^")
            words.append(f"/[{negation}{_characters(members.removeprefix('^'), in_set=True)}]/")
        else:
            words.append("/(?s:.)/" if token[0] == "." else "".join(token[0].split()))
    return " ".join(words)


def _characters(text: str, *, in_set: bool = False) -> str:
    """Spell the inside of a string or of a set so that a regex reads each character as itself."""
    spelt: list[str] = []
    for written in _CHARACTER.findall(text):
        if in_set and written in ("-", r"\d", r"\D", r"\s", r"\S", r"\w", r"\W"):
            spelt.append(r"\-" if written == "-" and spelt[-1:] == ["-"] else written)
        elif len(written) > 2:
            spelt.append(written)
        else:
            character = _ESCAPES.get(written[1], written[1]) if len(written) == 2 else written
            plain = character.isalnum() or not character.isascii()
            spelt.append(character if plain else f"\\x{ord(character):02x}")
    return "".join(spelt)
