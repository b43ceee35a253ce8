"""Which combinations of a test CI runs. Compiling kernels and starting servers take too long for all."""

import pytest

from tests.support import op_cases
from tests.support.checkpoints import FAMILIES

EXHAUSTIVE = (pytest.mark.slow, pytest.mark.exhaustive)
# Each kind of layer that these families have is in one of the others too.
_REPEATING = (
    "mistral", "qwen2", "qwen3", "granitemoe", "mixtral", "qwen3_moe", "qwen3_5", "qwen3_5_moe",
    "kimi_linear", "glm4_moe", "deepseek_v3", "deepseek_v32",
)  # fmt: skip
# These add only options of GQA and small ops. CI compiles those as op cases, and interprets the whole models.
_GQA_OPTIONS = ("gemma3_text", "llama4_text", "mimo_v2_flash", "minimax_m2")
# These are Llama with other tensor names, constants or frequencies.
_LLAMA_VARIANTS = ("granite", "granitemoehybrid", "ministral3", "phi3")
DISTINCT_FAMILIES = [each for each in FAMILIES if each not in (*_REPEATING, *_GQA_OPTIONS, *_LLAMA_VARIANTS)]


def tiered(values, in_ci, compiled=()):
    """Parameters for a test. CI runs only those `in_ci`, and repeats those `compiled` with Triton 3.6."""
    assert {*compiled} <= {*in_ci} <= {*values}
    marks = dict.fromkeys(in_ci, ()) | dict.fromkeys(compiled, pytest.mark.compiled)
    return [pytest.param(each, marks=marks.get(each, EXHAUSTIVE)) for each in values]


# Parameters for the tests of every family: those within one process, and those that start servers.
ZOO = tiered(FAMILIES, {*FAMILIES} - {*_LLAMA_VARIANTS})
# Servers also cover sliding windows in every layer (Mistral), chunked attention (Llama-4) and plain MLA.
SERVED_ZOO = tiered(FAMILIES, {*DISTINCT_FAMILIES, "mistral", "llama4_text", "deepseek_v3"})

# The other cases of these ops reach no kernel that these do not.
_SPARSE_OPS = ("select_entries", "join_selections", "attend_selected")
_SPARSE_IN_CI = (*op_cases.REPRESENTATIVE, "select_entries-runs_decode", "attend_selected-dcp")
_REPEATING_CASES = {
    "mean_squares-wide", "norm_all_heads-wide", "activate-product", "activate-extreme_gelu",
    "attend-decode_chunked", "attend-gemma", "attend-mimo", "compress-decode", "compress-prefill",
    "compress-disjoint", "rotate-forwards",
    "rotate-backwards", "mix_streams-given", "experts-clamped_silu",
}  # fmt: skip


def tiered_cases(names, compiled=()):
    """Parameters for a test of these op cases on a GPU back end."""
    in_ci = (name for name in names if not name.startswith(_SPARSE_OPS) or name in _SPARSE_IN_CI)
    return tiered(names, {*in_ci} - _REPEATING_CASES, compiled)
