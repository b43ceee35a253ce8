"""Translates a schema's `pattern` from JavaScript's or Python's syntax into what llguidance can compile."""

import re
from collections.abc import Iterator

_ESCAPE = r"\\(?:[pPux]\{[^{}]*\}|u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|.)"
_TOKEN = re.compile(
    rf"""(?P<set>\[(?:\^\]|\^?\]?(?:[^]\\]|\\.)*(?:\]|\\?\Z)))
    | (?P<flags>\(\?[a-zA-Z]+\))
    | (?P<lookaround>\(\?<?[=!])
    | (?P<group>\((?:\?(?:P?<\w+>|[a-z-]*:|>))?)
    | (?P<repeat>[*+?]|\{{(?:\d+(?:,\d*)?|,\d+)\}})
    | {_ESCAPE} | .""",
    re.VERBOSE | re.DOTALL,
)
_MEMBER = re.compile(f"{_ESCAPE}|.", re.DOTALL)
_CLASS = re.compile(r"\\[dDsSwWpP]")
# Backreferences, conditions, control letters, halves of surrogate pairs, and anchors that match at each line.
_INEXPRESSIBLE = re.compile(r"\\[1-9kc]|\\u[dD][89a-fA-F]|\(\?[a-z]*m")
_RESPELT = {
    r"\A": "^",
    r"\Z": "$",
    r"\z": "$",
    r"\b": "",
    r"\B": "",
    r"\0": r"\x00",
    "{": r"\{",
    "[^]": "(?s:.)",
}


def translate_pattern(pattern: str) -> str | None:
    """Return a pattern that matches all that this one does, or None if it is best left out.

    It may match more, because lookarounds and word boundaries are taken out. Raises ValueError.
    """
    words: list[str] = []
    for token in _outside_lookarounds(pattern):
        text = token[0]
        if _INEXPRESSIBLE.match(text) or pattern.startswith(("(?P=", "(?("), token.start()):
            return None
        if token["repeat"] and (not words or words[-1] in ("(?:", "|")):
            raise ValueError(f"the pattern {pattern[:80]!r} repeats nothing")
        if text in _RESPELT:
            words.append(_RESPELT[text])
        elif token["set"]:
            if (members := _set(text)) is None:
                return None
            words.append(members)
        elif token["group"] and not re.fullmatch(r"\(\?[a-z-]+:", text):
            words.append("(?:")
        else:
            words.append(text.replace("{,", "{0,") if token["repeat"] else _character(text))
    words = [word for word in words if word]
    return "".join(words) if _anchors_are_at_the_ends(words) else None


def _outside_lookarounds(pattern: str) -> Iterator[re.Match[str]]:
    depth, hidden_from = 0, None
    for token in _TOKEN.finditer(pattern):
        if token["lookaround"] and hidden_from is None:
            hidden_from = depth
        depth += bool(token["lookaround"] or token["group"]) - (token[0] == ")")
        if depth < 0:
            break
        if hidden_from is None:
            yield token
        elif depth == hidden_from:
            hidden_from = None
    if depth:
        raise ValueError(f"the pattern {pattern[:80]!r} has unbalanced parentheses")


def _character(text: str) -> str:
    """Rust gives a meaning to some escapes that are needless elsewhere, and refuses others."""
    is_needless = len(text) == 2 and text[0] == "\\" and (text[1] in "<>" or not text.isascii())
    return text[1] if is_needless else text


def _set(text: str) -> str | None:
    """In Rust, `[`, `&&`, `~~` and `--` are operators inside a set, and a range cannot start at a class."""
    if not text.endswith("]"):
        raise ValueError(f"the set {text[:80]!r} in a pattern is not closed")
    if "[:" in text[1:]:
        return None
    members = _MEMBER.findall(text[1:-1])
    for i, member in enumerate(members):
        if _INEXPRESSIBLE.match(member):
            return None
        neighbours = members[max(i - 1, 0) : i] + members[i + 1 : i + 2]
        is_plain_dash = member == "-" and (neighbours[:1] == ["-"] or any(map(_CLASS.match, neighbours)))
        if member in "[]&~" or is_plain_dash:
            members[i] = f"\\{member}"
        else:
            members[i] = {r"\b": r"\x08", r"\0": r"\x00"}.get(member, _character(member))
    return f"[{''.join(members)}]"


def _anchors_are_at_the_ends(words: list[str]) -> bool:
    """llguidance takes `^` only where nothing can come before it, and `$` only where nothing can follow."""
    shape = "".join(map(_shape_of, words))
    mirrored = shape[::-1].translate(str.maketrans("()^$", ")($^"))
    return _starts_come_first(shape) and _starts_come_first(mirrored)


def _shape_of(word: str) -> str:
    if word.startswith("(?"):
        return "(" if word.endswith(":") else "x" * (word == _RESPELT["[^]"])
    if word[0] in "*+{":
        return "*"
    return word if word in ("^", "$", "|", ")") else "" if word == "?" else "x"


def _starts_come_first(shape: str) -> bool:
    at_start, num_anchors = True, 0
    groups = [(at_start, num_anchors)]  # what these two were where each open group began
    for i, symbol in enumerate(shape):
        if symbol == "^":
            num_anchors += 1
            if not at_start:
                return False
        elif symbol == "(":
            groups.append((at_start, num_anchors))
        elif symbol == "|":
            at_start = groups[-1][0]
        elif symbol == ")" and groups.pop()[1] < num_anchors and shape.startswith("*", i + 1):
            return False
        elif symbol != "$":
            at_start = False
    return True
