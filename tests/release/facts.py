"""Facts about the public surface, their text form, and how today's are compared with a release's.

A fact is one line. `ITEM = JSON` must stay equal. `ITEM includes JSON-LIST` may gain members but lose none,
and is a Python set in memory.
"""

import json
import re

_LINE = re.compile(r"(.+?) (=|includes) (.+)")


def write(path, facts):
    lines = [_line(item, value) for item, value in facts.items()]
    assert [_LINE.fullmatch(line)[1] for line in lines] == list(facts), "an item's name holds a separator"
    path.write_text("".join(line + "\n" for line in lines))


def read(path):
    facts = {}
    for line in path.read_text().splitlines():
        if line and not line.startswith("#"):
            item, relation, value = _LINE.fullmatch(line).groups()
            facts[item] = set(json.loads(value)) if relation == "includes" else json.loads(value)
    return facts


def breaks(released, today):
    """One sentence for each released fact that no longer holds."""
    found = []
    for item, then in released.items():
        if item not in today:
            found.append(f"{item}: is gone; the release had {_text(then)}")
        elif isinstance(then, set) and isinstance(today[item], set):
            if lost := then - today[item]:
                found.append(f"{item}: has lost {_text(lost)}, and now has {_text(today[item])}")
        elif _text(then) != _text(today[item]):  # As text, so that 1 and true differ.
            found.append(f"{item}: was {_text(then)}, and is now {_text(today[item])}")
    return found


def shape(name, *documents, exact=()):
    """The type of every field in some JSON documents of one kind, such as the chunks of a stream.

    Fields whose own name is in `exact` give their values instead. A field counts as null only if it is never
    anything else, because which chunks a stream has depends on how fast it is read.
    """
    seen = {}

    def visit(path, key, value):
        if isinstance(value, dict) and value:
            for field, part in value.items():
                visit(f"{path}.{field}", field, part)
        elif isinstance(value, list) and value:
            for part in value:
                visit(f"{path}[]", key, part)
        else:
            shown = key in exact and not isinstance(value, dict | list | None)
            seen.setdefault(path, set()).add(value if shown else _TYPES[type(value)])

    for document in documents:
        visit("", "", document)
    # A list that was empty in one chunk says nothing once another chunk has shown its members.
    parents = {path[:end] for path in seen for end, mark in enumerate(path) if mark in ".["}
    return {
        f"{name} {path.removeprefix('.') or '(whole)'}": kinds - {"<null>"} or kinds
        for path, kinds in seen.items()
        if path not in parents
    }


_TYPES = {
    type(None): "<null>",
    bool: "<boolean>",
    int: "<integer>",
    float: "<number>",
    str: "<string>",
    list: "<list>",
    dict: "<object>",
}


def _text(value):
    if isinstance(value, set):
        value = sorted(value, key=lambda member: (isinstance(member, str), member))
    return json.dumps(value)


def _line(item, value):
    return f"{item} {'includes' if isinstance(value, set) else '='} {_text(value)}"
