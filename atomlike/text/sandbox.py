"""Jinja as chat templates expect it, in a sandbox and with a limit on CPU time."""

import json
import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError
from jinja2.visitor import NodeTransformer

_MAX_REPEAT = 1 << 24
_MAX_INTEGER_BITS = 4096

_deadline: ContextVar[float] = ContextVar("template_deadline")  # in this thread's CPU time


class OutOfTime(Exception):
    """A template has used up its CPU time."""


def _check_clock() -> None:
    if time.thread_time() > _deadline.get():
        raise OutOfTime


def _timed(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _check_clock()
        yield item


class _GenerationTag(Extension):
    """`{% generation %}` marks assistant text for training. Here it only shows its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _ScratchList(list[Any]):
    """A list that the template made itself, and so may change. Kimi-K2-Thinking's keeps a queue in one."""


class _ScratchLists(NodeTransformer):
    def visit_List(self, node: nodes.List) -> nodes.Node:
        self.generic_visit(node)
        return nodes.Filter(node, "scratch_list", [], [], None, None, lineno=node.lineno)


class _Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's own sandbox lets a template run for ever, by loops, calls or big numbers."""

    intercepted_binops = frozenset({"*", "**"})

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        is_scratch = isinstance(obj, _ScratchList) and attr in ("append", "pop")
        return is_scratch or super().is_safe_attribute(obj, attr, value)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        _check_clock()
        return super().call(context, function, *args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            too_large = bits > _MAX_INTEGER_BITS
        else:
            items, count = (right, left) if isinstance(left, int) else (left, right)
            too_large = isinstance(items, str | list | tuple) and len(items) * count > _MAX_REPEAT
        if too_large:
            raise SecurityError(f"the result of {operator} is too large")
        return super().call_binop(context, operator, left, right)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which no model was trained on."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def compile_template(source: str) -> Callable[..., str]:
    """Return a function that renders the template. Call it within a `time_limit`."""
    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols])
    sandbox.filters |= {"tojson": _tojson, "timed": _timed, "scratch_list": _ScratchList}
    sandbox.globals["raise_exception"] = _raise_exception
    sandbox.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    tree = _ScratchLists().visit(sandbox.parse(source))
    for loop in list(tree.find_all(nodes.For)):
        loop.iter = nodes.Filter(loop.iter, "timed", [], [], None, None, lineno=loop.lineno)
    for node in tree.find_all(nodes.Filter):
        node.environment = sandbox
    # The optimizer would run the "timed" filter while compiling, when no deadline is set.
    sandbox.optimized = False
    return sandbox.from_string(tree).render


@contextmanager
def time_limit(cpu_seconds: float) -> Iterator[None]:
    """Make templates raise OutOfTime once the block has taken `cpu_seconds`. An inner limit stands alone."""
    started, outer = time.thread_time(), _deadline.get(math.inf)
    _deadline.set(started + cpu_seconds)
    try:
        yield
    finally:
        _deadline.set(outer + time.thread_time() - started)
