import math
from dataclasses import replace
from itertools import product

import pytest
import torch

from atomlike.errors import ConfigError
from atomlike.ops import calls
from atomlike.ops.backend import choose
from atomlike.ops.cpu import CpuBackend, supported_isas
from atomlike.ops.cpu.layout import Packer
from atomlike.ops.ops import Ops
from atomlike.ops.reference import REFERENCE
from tests.support import op_cases


def cpu_ops(threads, isa="auto"):
    native = CpuBackend(threads, isa)
    return Ops(torch.device("cpu"), torch.float32, choose(native, REFERENCE), Packer(native))


@pytest.fixture(scope="module", params=supported_isas())
def ops(request):
    return cpu_ops(3, request.param)


@pytest.mark.parametrize("case", op_cases.CASES)
def test_kernel_matches_the_reference(ops, case):
    op_cases.check(case, ops.run, pack=ops.pack)


def test_every_op_but_expanded_mla_has_a_kernel():
    """A CPU keeps MLA absorbed, so that its results do not depend on how a prompt is chunked."""
    assert set(calls.CALLS) - set(CpuBackend(1).kernels) == {calls.AttendExpanded}


def test_an_instruction_set_that_this_cpu_lacks_is_refused():
    with pytest.raises(ConfigError, match="runs only"):
        CpuBackend(1, "sparc")


@pytest.mark.parametrize("format", op_cases.FORMATS)
def test_a_product_has_the_same_bits_at_every_tile_shape(ops, format):
    make = op_cases.Maker(pack=ops.pack)
    x, weight = make.x(40, 160), make.weight(format, 150, 160)
    whole = ops.linear(x, weight)
    for rows in range(1, 20):
        assert ops.linear(x[:rows], weight).equal(whole[:rows]), rows


@pytest.mark.parametrize("window", [0, 70])
@pytest.mark.parametrize("group", [1, 2, 3, 4, 7, 8])
def test_attention_read_in_place_has_the_bits_of_a_long_chunk(ops, group, window):
    """With few queries the kernel reads a bfloat16 cache in place, and with many it unpacks it first."""
    make, rows = op_cases.Maker(), 40
    metadata, live = make.attention_metadata([(240, rows)], 16, window)
    stale = ~live[:, :, None, None]
    keys, values = (
        make.pool(make.normal(*live.shape, 2, width).masked_fill(stale, math.nan), "bfloat16")
        for width in (96, 64)
    )
    q = make.x(rows, 2 * group, 96)
    whole = ops.attend(q, metadata, keys, values, 0.1, window)
    for first, count in product(range(rows - 2), (1, 3)):
        some = slice(first, first + count)
        part = replace(
            metadata, req_pool_indices=metadata.req_pool_indices[some], seq_lens=metadata.seq_lens[some]
        )
        assert ops.attend(q[some], part, keys, values, 0.1, window).equal(whole[some]), some


def test_threads_that_share_a_long_row_in_rounds_give_the_bits_of_one_thread():
    """The partial results take 42 MB, which is two rounds. The short row ends in the first."""
    make, window = op_cases.Maker(), 18000
    metadata, live = make.attention_metadata([(300, 1), (20000, 1)], 16)
    keys, values = (make.normal(*live.shape, 1, width).bfloat16() for width in (8, 128))
    operands = make.x(2, 512, 8), metadata, keys, values, 0.3, window, make.normal(512)
    assert cpu_ops(3).attend(*operands).equal(cpu_ops(1).attend(*operands))
