"""Writes the tables of docs/migrating.md, which are all that follows its marker, from `compat/table.py`."""

import json
from collections import defaultdict

from atomlike.compat import absent as features
from atomlike.compat.rules import Absent, Ignored, JsonObject, Keep, Rewrite, Same, Sets
from atomlike.compat.table import TABLE
from atomlike.compat.translate import as_flag
from tests.support.processes import ROOT

PAGE = ROOT / "docs" / "migrating.md"
MARKER = "<!-- `python -m tests.compat.page` writes the rest of this page. -->\n"
_SHORT = ("q", "sc", "cc", "ac", "asc", "pcp", "dcp")


def _flags(rule, suffix=""):
    return [f"`{'-' + name if name in _SHORT else as_flag(name)}{suffix}`" for name in rule.marks]


def _values(words):
    *others, last = (f"`{word}`" for word in words.replace("'", '"').split())
    return f"{', '.join(others)} or {last}" if others else last


def _cases():
    """Yield how each case is written, and its effect."""
    for rule in TABLE:
        flags = ", ".join(_flags(rule))
        listed = {words: effect for words, effect in rule.values.items() if effect != rule.effect}
        for words, effect in listed.items():
            yield f"{flags} with {_values(words)}", effect
        if isinstance(rule.effect, JsonObject):
            yield f"other keys of {flags}", rule.effect.others
        else:
            yield f"{flags} except with {_values(' '.join(listed))}" if listed else flags, rule.effect


def _setting(name, value):
    flag = as_flag(name)
    if isinstance(value, bool):
        return f"`{flag if value else '--no-' + flag[2:]}`"
    return (
        "the default"
        if value is None
        else f"`{flag} {value if isinstance(value, str) else json.dumps(value)}`"
    )


def _table(title, headings, rows):
    lines = [headings, ["---"] * len(headings), *rows]
    return f"\n## {title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)


def render():
    translated, ignored = [], defaultdict(list)
    absent = {each: [] for each in vars(features).values() if isinstance(each, Absent)}
    for written, effect in _cases():
        match effect:
            case Same(name):
                translated.append([written, f"`{as_flag(name)}`"])
            case Sets(settings):
                meant = " and ".join(_setting(*each) for each in settings.items())
                translated.append([written, meant or "the default"])
            case Rewrite(meaning):
                translated.append([written, meaning])
            case Ignored(reason):
                ignored[reason].append(written)
            case Absent():
                absent[effect].append(written)
            case _:
                assert effect == Keep()
    for rule in TABLE:
        for refusal in getattr(rule.effect, "refuses", ()):
            absent[refusal].append(", ".join(_flags(rule)) + ", as [below](#flags-that-work)")
    return (
        PAGE.read_text().partition(MARKER)[0]
        + MARKER
        + _table(
            "What is absent",
            ["feature", "what is refused", "what to do"],
            [[each.feature, "; ".join(flags), each.instead] for each, flags in absent.items()],
        )
        + _table("Flags that work", ["theirs", "is read as"], translated)
        + _table(
            "Flags that have no effect",
            ["why", "flags"],
            [[reason, "; ".join(flags)] for reason, flags in ignored.items()],
        )
    )


if __name__ == "__main__":
    PAGE.write_text(render())
