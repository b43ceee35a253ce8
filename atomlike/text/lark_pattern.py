"""Turns a Lark grammar into a regular expression, by putting each rule in the place of its name.

A custom tool's input is a string inside a call, often with JSON's escapes. llguidance can hold such a string
to a pattern, but not to a grammar. Recursion is unrolled, so the pattern may match less than the grammar
does, but never more.
"""

import contextlib
import re
from collections.abc import Iterator

MAX_PATTERN_CHARACTERS = 32 << 10
_RECURSION_DEPTHS = (8, 4, 2, 1)  # The first that gives a small enough pattern is used.
_MAX_RULE_DEPTH = 40  # Rust's parser of regular expressions limits how deeply they nest.
_NOTHING = r"[^\s\S]"

_TOKEN = re.compile(
    r"""(?P<skip>\s|//[^\n]*|\#[^\n]*|->[ \t]*\w+)
    | [?!]{0,2}(?P<head>\w+)(?:\.-?\d+)?[ \t]*:
    | %import[ \t]+common(?P<imports>[\w., \t()>-]+)
    | (?P<ignore>%ignore)
    | "(?P<string>(?:[^"\\\n]|\\.)*)"(?:[ \t]*\.\.[ \t]*"(?P<last>(?:[^"\\\n]|\\.)+)"|(?P<no_case>i\b))?
    | /(?P<regex>(?:[^/\\]|\\.)+)/(?P<flags>[imsu]*)
    | (?P<name>\w+)
    | (?P<count>~[ \t]*\d+(?:[ \t]*\.\.[ \t]*\d+)?|\{\d*,?[ ]?\d*\})
    | (?P<operator>[][()|*+?])
    | (?P<other>.)""",
    re.VERBOSE,
)
_CHARACTER = re.compile(r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\[nrtf\\\"]|.")
_OPERATORS = {"(": "(?:", "[": "(?:", "]": ")?"}
_DECIMAL, _EXPONENT = r"(?:[0-9]+\.[0-9]*|\.[0-9]+)", "[eE][+-]?[0-9]+"
_FLOAT = f"(?:[0-9]+{_EXPONENT}|{_DECIMAL}(?:{_EXPONENT})?)"
# These are the terminals of Lark's `common` library.
_COMMON = {
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9a-fA-F]",
    "INT": "[0-9]+",
    "SIGNED_INT": "[+-]?[0-9]+",
    "DECIMAL": _DECIMAL,
    "FLOAT": _FLOAT,
    "SIGNED_FLOAT": f"[+-]?{_FLOAT}",
    "NUMBER": f"{_FLOAT}|[0-9]+",
    "SIGNED_NUMBER": f"[+-]?(?:{_FLOAT}|[0-9]+)",
    "ESCAPED_STRING": r'"(?:[^"\\\n]|\\.)*"',
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[a-zA-Z]",
    "WORD": "[a-zA-Z]+",
    "CNAME": "[_a-zA-Z][_a-zA-Z0-9]*",
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
}


class _PatternTooLarge(Exception):
    pass


def lark_pattern(grammar: str) -> str:
    """Return the pattern, without anchors. Raises ValueError for a grammar that it cannot stand for."""
    rules = _LarkRules(grammar)
    for depth in _RECURSION_DEPTHS:
        with contextlib.suppress(_PatternTooLarge):
            return rules.pattern(depth)
    raise ValueError(
        f"it is nested too deeply, or makes a pattern of over {MAX_PATTERN_CHARACTERS} characters"
    )


class _LarkRules:
    def __init__(self, grammar: str) -> None:
        self._bodies: dict[str, list[re.Match[str]]] = {}
        self._imported: dict[str, str] = {}
        self._ignored: list[list[re.Match[str]]] = []
        body = None
        for token in _TOKEN.finditer(grammar):
            if token["head"]:
                body = self._bodies[token["head"]] = []
            elif token["ignore"]:
                self._ignored.append(body := [])
            elif token["imports"]:
                for name, alias in re.findall(r"(\w+)(?:\s*->\s*(\w+))?", token["imports"]):
                    if name not in _COMMON:
                        raise ValueError(f"common.{name[:80]} cannot be imported")
                    self._imported[alias or name] = _COMMON[name]
            elif not token["skip"]:
                if token["other"] or body is None:
                    line = grammar.count("\n", 0, token.start()) + 1
                    raise ValueError(f"line {line} has an unexpected {token[0][:80]!r}")
                body.append(token)

    def pattern(self, depth: int) -> str:
        """`depth` is the number of times that a rule may be open at once."""
        gaps = "|".join(_joined(self._expand(body, [], depth, "")) for body in self._ignored)
        gap = f"(?:{gaps})*" if gaps else ""
        return gap + _joined(self._expand_name("start", [], depth, gap))

    def _expand_name(self, name: str, open_rules: list[str], depth: int, gap: str) -> Iterator[str]:
        """`gap` matches the ignored text that may follow a terminal."""
        if name not in self._bodies and name not in self._imported:
            raise ValueError(f"it has no rule named {name[:80]!r}")
        if len(open_rules) > _MAX_RULE_DEPTH:
            raise _PatternTooLarge
        is_terminal = name.isupper()
        yield "(?:(?:" if is_terminal and gap else "(?:"
        if name in self._imported:
            yield self._imported[name]
        elif open_rules.count(name) == depth:
            yield _NOTHING
        else:
            yield from self._expand(
                self._bodies[name], [*open_rules, name], depth, "" if is_terminal else gap
            )
        yield f"){gap})" if is_terminal and gap else ")"

    def _expand(
        self, body: list[re.Match[str]], open_rules: list[str], depth: int, gap: str
    ) -> Iterator[str]:
        for token in body:
            if token["name"]:
                yield from self._expand_name(token["name"], open_rules, depth, gap)
            elif token["operator"]:
                yield _OPERATORS.get(token[0], token[0])
            elif token["count"]:
                yield "{" + "".join(token[0].strip("~{}").split()).replace("..", ",") + "}"
            else:
                yield f"(?:{_terminal(token)}{gap})" if gap else _terminal(token)


def _joined(pieces: Iterator[str]) -> str:
    kept, size = [], 0
    for piece in pieces:
        kept.append(piece)
        if (size := size + len(piece)) > MAX_PATTERN_CHARACTERS:
            raise _PatternTooLarge
    return "".join(kept)


def _terminal(token: re.Match[str]) -> str:
    if token["regex"]:
        return f"(?{''.join(flag for flag in 'is' if flag in token['flags'])}:{token['regex']})"
    if token["last"]:
        return f"[{_literal(token['string'])}-{_literal(token['last'])}]"
    return f"(?{token['no_case'] or ''}:{_literal(token['string'])})"


def _literal(text: str) -> str:
    """Lark's escapes mean the same in a pattern. Any other character is escaped unless it is surely plain."""
    return "".join(
        each
        if len(each) > 1 or each.isalnum() or each == " " or not each.isascii()
        else f"\\x{ord(each):02x}"
        for each in _CHARACTER.findall(text)
    )
