"""Facts about the `atomlike` command: its flags and its environment switches."""

import argparse
import os
import re
from unittest import mock

from tests.release.subject import atomlike

_SAMPLE = "3"  # This reads as a whole number, a real number, a text, a path and JSON.
_SWITCH_VALUES = "0 1 true off 2.5 auto require cpu aiter triton reference avx512 avx2 portable gfx950 gfx942"


class _Parsed(BaseException):
    """Stops a command as soon as its line has been read."""


def _parse(*words):
    """The parser that `atomlike WORDS` builds, and the values that it reads; None if it refuses them."""
    parsers, parse_args = [], argparse.ArgumentParser.parse_args

    def stop_after_parsing(parser, *args, **options):
        parsers.append(parser)
        raise _Parsed(vars(parse_args(parser, *args, **options)))

    with mock.patch.object(argparse.ArgumentParser, "parse_args", stop_after_parsing):
        try:
            atomlike(*words)
        except _Parsed as parsed:
            return parsers[0], parsed.args[0]
    return parsers[0], None


def _subcommands(parser):
    groups = [action for action in parser._actions if isinstance(action, argparse._SubParsersAction)]
    return groups[0].choices if groups else {}


def flags(subject, files):
    facts = _command()
    listed = atomlike("models").stdout
    return facts | {"atomlike models lists": set(re.findall(r"^(\w+For\w+) ", listed, re.MULTILINE))}


def _command(*words):
    parser, _ = _parse(*words)
    for word in words:
        parser = _subcommands(parser)[word]
    name = " ".join(("atomlike", *words))
    if below := _subcommands(parser):
        facts = {f"{name} has commands": set(below)}
        for word in below:
            facts |= _command(*words, word)
        return facts

    actions = [action for action in parser._actions if not isinstance(action, argparse._HelpAction)]
    needed = [action for action in actions if action.required]
    facts = {f"{name} needs": [word for action in needed for word in _given(action)]}
    line = [*words, *facts[f"{name} needs"]]
    for number, action in enumerate(action for action in actions if not action.option_strings):
        facts[f"{name} argument {number + 1} takes"] = _takes(action)
    for action in actions:
        if action.option_strings:
            facts |= {f"{name} {item}": value for item, value in _flag(action, line).items()}
    return facts


def _given(action):
    """The shortest way to give an argument."""
    return [*action.option_strings[:1], *_value(action)]


def _value(action):
    return [] if action.nargs == 0 else [str(next(iter(action.choices or [_SAMPLE])))]


def _takes(action):
    counts = {0: "no value", None: "one value", "?": "at most one", "+": "one or more", "*": "any number"}
    return counts.get(action.nargs, action.nargs)


def _flag(action, line):
    flag, value = action.option_strings[0], _value(action)

    def read(*words):
        values = _parse(*line, *words)[1]
        return None if values is None else str(values.get(action.dest))

    once = read(flag, *value)
    repeats = "; may repeat" if read(flag, *value, flag, *value) != once else ""
    reading = "" if action.choices else f"; {' '.join([flag, *value])} reads as {once}"
    facts = {flag: _takes(action) + repeats + reading}
    spellings = {*action.option_strings, *(_snake(each) for each in action.option_strings)} - {flag}
    if accepted := {each for each in spellings if read(each, *value) is not None}:
        facts[f"{flag} is also spelt"] = accepted
    if action.choices:
        words = {each for choice in action.choices for each in (choice, choice.replace("_", "-"))}
        facts[f"{flag} choices"] = {word for word in words if read(flag, word) is not None}

    # Flags that come from a settings type leave the default to that type, and show it in their help.
    if action.default not in (argparse.SUPPRESS, None):
        facts[f"{flag} default"] = str(action.default)
    elif shown := re.search(r"\(default: (\S+)\)$", action.help or ""):
        facts[f"{flag} default"] = shown[1]
    return facts


def _snake(flag):
    return flag[:2] + flag[2:].replace("-", "_")


def switches(subject, files):
    others = {name: value for name, value in os.environ.items() if not name.startswith("ATOM")}
    facts = {}
    with mock.patch.dict(os.environ, others, clear=True):
        for suffix, default in re.findall(r"^ATOMLIKE_(\w+)=(\S*) ", atomlike("env").stdout, re.MULTILINE):
            name, alias = f"ATOMLIKE_{suffix}", f"ATOM_{suffix}"
            facts[f"{name} default"] = default
            for variable in name, alias:
                facts[f"{variable} accepts"] = _accepted(variable)
            facts[f"{name} wins over {alias}"] = _is_read(name, {name: "1", alias: "0"}, valid=False)
            if "open-sesame" not in atomlike("env", env={name: "open-sesame"}).stdout:
                facts[f"{name} is hidden"] = True
    return facts


def _accepted(variable):
    if _is_read(variable, {variable: "any text"}):
        return {"any text"}
    return {value for value in _SWITCH_VALUES.split() if _is_read(variable, {variable: value})}


def _is_read(variable, env, valid=True):
    finished = atomlike("env", env=env)
    return f"set by {variable})" in finished.stdout and (finished.returncode == 0 or not valid)
