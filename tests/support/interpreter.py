"""Run functions under Triton's interpreter. Triton reads its switch on import, so they go to a child."""

import functools
from dataclasses import replace

from tests.support.children import in_child


def interpreted(function, *args, **keywords):
    return in_child("interpreter", {"TRITON_INTERPRET": "1"}, _call, function, *args, **keywords)


def _call(function, *args, **keywords):
    _drop_wasted_work()
    return function(*args, **keywords)


@functools.cache
def _drop_wasted_work():
    """The interpreter spends much of its time on two things that change no result."""
    import triton.language as tl
    from triton.runtime import interpreter

    # It checks every integer operation for overflow, and looks at the outcome only in debug mode.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)

    # It patches the language at the start of a launch, and again at each call of a device function.
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        modules = frozenset(
            value for value in function.__globals__.values() if value is tl or value is tl.core
        )
        if modules in patched:
            return None
        patched.add(modules)
        return patch(function)

    def launch_afresh(*args, **keywords):
        patched.clear()
        return launch(*args, **keywords)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
