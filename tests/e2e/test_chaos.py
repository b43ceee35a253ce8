"""Short runs of the chaos benchmark."""

import pytest

from benchmarks.chaos import run_layout
from tests.support.mooncake import need_mooncake

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("layout", "faults"),
    [
        ("tp1", ["prefill:kill", "decode:terminate", "prefill:pause", "decode:cap-memory"]),
        ("tp2", ["decode:kill-rank"]),
    ],
)
def test_no_reply_is_wrong_or_hangs_and_no_block_stays_held(layout, faults):
    if layout == "tp2":
        need_mooncake()
    tally = run_layout(layout, seed=1, replies=60, faults=faults)
    assert (tally.wrong, tally.hung, tally.held) == ([], [], {})
    assert tally.hang_ups and tally.errors.total() < tally.compared / 10
