"""Takes out of a `serve` line what argparse is not to read: other engines' flags, and lists of values."""

import argparse
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from atomlike.compat.rules import Same
from atomlike.compat.table import RULES
from atomlike.compat.translate import is_foreign
from atomlike.errors import ConfigError

_FLAG = re.compile(r"--?([A-Za-z][\w.-]*)(?:=(.*))?", re.DOTALL)
_LISTS = ("served_model_name", "api_key", "allowed_origins")  # These flags of ours take several values.


@dataclass
class _Flag:
    word: str  # This is the flag as it was written, without any "=value".
    name: str
    action: argparse.Action | None  # This is None unless the flag is one of ours.
    mark: str  # This is as in `Rule.spellings`.
    is_negated: bool = False
    values: list[str] = field(default_factory=list)
    is_open: bool = True  # After "=value", no other value can follow.

    def takes(self, word: str) -> bool:
        if not self.is_open or not self.mark or (self.values and self.mark != "+"):
            return False
        rule = RULES.get(self.name)
        return not (self.mark == "?" and rule and rule.values and rule.listed(word) is None)

    @property
    def setting(self) -> str:
        """The name that all of this flag's spellings share."""
        name = self.name
        while name in RULES and isinstance(effect := RULES[name].effect, Same):
            name = effect.name
        return name

    @property
    def can_spare_a_value(self) -> bool:
        return self.is_open and len(self.values) > {"+": 1, "?": 0}.get(self.mark, 1)

    @property
    def value(self) -> Any:
        if not self.values:
            return not self.is_negated
        if self.mark == "+":
            return self.values
        try:
            return self.values[0] if self.mark == ":" else json.loads(self.values[0])
        except (ValueError, RecursionError):
            return {"True": True, "False": False}.get(self.values[0], self.values[0])


def split_line(parser: argparse.ArgumentParser, words: Sequence[str]) -> tuple[list[str], dict[str, Any]]:
    """Return the words for `parser`, and the settings for the table of other engines' flags."""
    end = words.index("--") if "--" in words else len(words)
    flags, positional = _group(parser, words[:end])
    from_files: list[_Flag] = []
    for flag in [flag for flag in flags if flag.name == "config" and flag.values]:
        flags.remove(flag)
        from_files += _group(parser, list(_file_words(parser, Path(flag.values[0]))))[0]
    if not positional and not words[end + 1 :]:
        named = [flag.values[0] for flag in from_files + flags if flag.setting == "model" and flag.values]
        positional += _take_back_model(parser, flags, named)
    # The line replaces what a file says. It must not add to it, or a file's old key would stay valid.
    on_line = {flag.setting for flag in flags} | ({"model"} if positional or words[end + 1 :] else set())
    flags[:0] = [flag for flag in from_files if flag.setting not in on_line]

    ours, foreign = [], {}
    for flag in flags:
        if flag.mark in ("=", ":", "+") and not flag.values:
            parser.error(f"argument {flag.word}: expected one argument")
        if _is_for_table(flag):
            foreign[flag.name] = flag.value
        else:
            foreign.pop(flag.name, None)  # As in argparse, the last of a repeated flag wins.
            ours += [f"{flag.word}={value}" for value in flag.values] or [flag.word]
    return [*positional, *ours, *words[end:]], foreign


def _is_for_table(flag: _Flag) -> bool:
    if flag.action is None:
        return flag.is_negated or flag.name in RULES or "." in flag.name
    if not flag.values or not is_foreign(flag.name, flag.values[0]):
        return False
    # Whatever argparse can read is left to it, and meets the table afterwards.
    action, [value, *more] = flag.action, flag.values
    is_no_choice = action.choices is not None and value not in action.choices
    return bool(more) or action.nargs == 0 or is_no_choice or (action.type is int and not _is_count(value))


def _is_count(word: str) -> bool:
    try:
        return int(word) >= 0
    except ValueError:
        return False


def _group(parser: argparse.ArgumentParser, words: Sequence[str]) -> tuple[list[_Flag], list[str]]:
    """Return the flags with their values, and the words that belong to no flag."""
    flags: list[_Flag] = []
    positional = []
    for word in words:
        if match := _FLAG.fullmatch(re.sub(r"^-O=?(?=\d$)", "--optimization-level=", word)):
            flags.append(_identify(parser, match[0].partition("=")[0]))
            if match[2] is not None:
                flags[-1].values, flags[-1].is_open = [match[2]], False
        elif flags and flags[-1].takes(word):
            flags[-1].values.append(word)
        else:
            positional.append(word)
    return flags, positional


def _identify(parser: argparse.ArgumentParser, word: str) -> _Flag:
    actions = parser._option_string_actions
    action, name = actions.get(word), word.lstrip("-").replace("-", "_")
    name = action.dest if action else {"O": "optimization_level"}.get(name, name)
    if name in _LISTS:
        mark = "+"
    elif name == "config":
        mark = ":"
    elif name in RULES:
        mark = RULES[name].marks[name]
    elif action is None and _is_switch(parser, name.removeprefix("no_")):
        return _Flag(word, name.removeprefix("no_"), None, "", is_negated=True)
    elif action is None:
        mark = "=" if "." in name else "?"  # An unknown flag is left to argparse, which refuses it.
    else:
        mark = "" if action.nargs == 0 else ":"
    return _Flag(word, name, action, mark)


def _is_switch(parser: argparse.ArgumentParser, name: str) -> bool:
    if name in RULES:
        return RULES[name].marks[name] in ("", "?")
    return any(action.dest == name and action.nargs == 0 for action in parser._actions)


def _take_back_model(parser: argparse.ArgumentParser, flags: list[_Flag], named: list[str]) -> list[str]:
    """Find MODEL at the end of a list, as in `--served-model-name NAME MODEL`."""
    lists = [flag for flag in flags if flag.can_spare_a_value and (flag.action or flag.name in RULES)]
    if named:  # The model may be named twice, and its name must not become a key.
        return [flag.values.pop() for flag in lists if flag.name == "api_key" and flag.values[-1] in named]
    if len(lists) > 1:
        parser.error(
            f"put MODEL first, because it could be the last value of {lists[0].word} or {lists[1].word}"
        )
    return [flag.values.pop() for flag in lists]


def _file_words(parser: argparse.ArgumentParser, path: Path) -> Iterator[str]:
    """Yield the flags in a YAML file of vLLM's or SGLang's --config."""
    import yaml

    try:
        content = yaml.safe_load(path.expanduser().read_bytes()) or {}
    except (OSError, yaml.YAMLError, RecursionError) as error:
        raise ConfigError(f"cannot read --config {path}: {' '.join(str(error).split())}") from None
    if not isinstance(content, dict) or "config" in content:
        raise ConfigError(f"--config {path} must hold `flag: value` pairs, and no other `config`")
    for key, value in content.items():
        head, dot, keys = str(key).lstrip("-").partition(".")
        word = f"--{head.replace('_', '-')}{dot}{keys}"
        if not _FLAG.fullmatch(word):
            raise ConfigError(f"--config {path}: {key!r} is not a flag")
        mark = _identify(parser, word).mark
        if isinstance(value, bool) and mark in ("", "?"):
            yield word if value else "--no-" + word[2:]
        elif isinstance(value, list) and mark == "+":
            yield from [word, *map(str, value)]
        elif value is not None:
            yield f"{word}={value if isinstance(value, str) else json.dumps(value, default=str)}"
