"""The `atomlike` command. Each command's module has `configure(parser)` and `run(args) -> int`.

A module that also has `split_line(parser, words)` sees the words first. What it takes is `args.foreign`.
"""

import argparse
import importlib
import io
import logging
import sys
from collections.abc import Sequence
from typing import Any

from atomlike.errors import ConfigError, EngineError, hint
from atomlike.log import start_logging

_COMMANDS = {
    "serve": "serve a model over HTTP",
    "chat": "chat with a running server",
    "route": "spread requests over replicas, or over prefill and decode servers",
    "dynamo": "serve a model as a worker behind Dynamo's frontend",
    "up": "start a recipe on this machine",
    "render": "print a recipe as a Slurm script, Kubernetes manifests or shell lines",
    "plan": "print a recipe's memory fit and ceilings",
    "bench": "load any OpenAI-compatible server, and report latency and throughput",
    "cells": "run benchmark cells, or report on them",
    "doctor": "check this machine, and a checkpoint",
    "env": "list the environment switches with their values",
    "models": "list the supported architectures",
    "kernels": "compile the GPU kernels ahead of time",
}


class _HintingParser(argparse.ArgumentParser):
    """Lets the command that was named refuse an unknown flag, because only it knows what might be meant."""

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        parsed, unknown = super().parse_known_args(args, namespace)
        for flag in (word.partition("=")[0] for word in unknown if word.startswith("--")):
            known = [name for action in self._actions for name in action.option_strings]
            self.exit(2, f"{self.prog}: error: unrecognized arguments: {flag}{hint(flag, known)}\n")
        return parsed, unknown


class _VersionAction(argparse.Action):
    """Reads the package's metadata only when asked, because that would slow every command's start."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from atomlike.version import package_version

        print(f"atomlike {package_version()}")
        parser.exit()


def _kebab(word: str) -> str:
    """Let every long flag take snake spelling too. Values are left alone."""
    flag, equals, value = word.partition("=")
    return flag.replace("_", "-") + equals + value if word.startswith("--") else word


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A character that the locale lacks must not end a command.
        sys.stdout.reconfigure(errors="backslashreplace")
    words = [_kebab(word) for word in (sys.argv[1:] if argv is None else argv)]
    try:
        args = _parse(words)
        start_logging(logging.getLevelNamesMapping()[getattr(args, "log_level", "info").upper()])
        return args.run(args)
    except (ConfigError, EngineError) as error:
        print(f"atomlike {words[0]}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _parse(words: list[str]) -> argparse.Namespace:
    parser = _HintingParser(prog="atomlike", description="An AMD-first LLM serving engine.")
    parser.add_argument("--version", action=_VersionAction, nargs=0, help="print the version and exit")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if words[:1] == [name]:  # some commands take seconds to import
            module = importlib.import_module(f"{__name__}.{name}")
            module.configure(command)
            command.set_defaults(run=module.run)
            if hasattr(module, "split_line"):
                ours, foreign = module.split_line(command, words[1:])
                words = [name, *ours]
                command.set_defaults(foreign=foreign)
    return parser.parse_args(words)
