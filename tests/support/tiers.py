"""Which combinations of a slow GPU test CI runs. Compiling kernels takes too long to run them all."""

import pytest

from tests.support import op_cases
from tests.support.checkpoints import FAMILIES

EXHAUSTIVE = (pytest.mark.slow, pytest.mark.exhaustive)
# Each kind of layer that these families have is in one of the others too.
_REPEATING = (
    "mistral", "qwen2", "qwen3", "granitemoe", "mixtral", "qwen3_moe", "qwen3_5", "qwen3_5_moe",
    "kimi_linear", "deepseek_v32", "granite", "granitemoehybrid", "ministral3", "phi3",
)  # fmt: skip
DISTINCT_FAMILIES = [family for family in FAMILIES if family not in _REPEATING]


def tiered(values, in_ci, compiled=()):
    """Parameters for a test. CI runs only those `in_ci`, and repeats those `compiled` with Triton 3.6."""
    assert {*compiled} <= {*in_ci} <= {*values}
    marks = dict.fromkeys(in_ci, ()) | dict.fromkeys(compiled, pytest.mark.compiled)
    return [pytest.param(each, marks=marks.get(each, EXHAUSTIVE)) for each in values]


# The other cases of these ops reach no kernel that these do not.
_SPARSE_OPS = ("select_entries", "join_selections", "attend_selected")
_SPARSE_IN_CI = (*op_cases.REPRESENTATIVE, "select_entries-runs_decode", "attend_selected-dcp")


def tiered_cases(names):
    """Parameters for a test of these op cases on a GPU back end."""
    return tiered(
        names, [name for name in names if not name.startswith(_SPARSE_OPS) or name in _SPARSE_IN_CI]
    )
