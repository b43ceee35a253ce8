"""Run functions under Triton's interpreter. Triton reads its switch on import, so they go to a child."""

from functools import partial

from tests.support.children import in_child

interpreted = partial(in_child, "interpreter", {"TRITON_INTERPRET": "1"})
