"""AITER's two kernels for the step between sublayers of a model with hyper-connections (mHC)."""

import torch

from atomlike.ops import calls
from atomlike.ops.aiter.shared import aligned, find, narrowed

_STREAMS = 4
_HIDDEN_SIZES = (1280, 2560, 4096, 7168)  # its kernels abort the process on any other
# From here on AITER no longer adds and projects in one kernel, and so reads the streams once more than we do.
_UNFUSED_ROWS = 1024
_SUMS_STRIDE = 32


def takes_mix_streams(call: calls.MixStreams) -> bool:
    """The steps before the first sublayer and after the last are left to our kernels."""
    if call.x is None or call.next_mixing is None or call.x.dtype != torch.bfloat16:
        return False
    rows, hidden_size = call.x.shape
    sized = hidden_size in _HIDDEN_SIZES and call.total.shape[1] == _STREAMS * hidden_size
    return sized and rows < _UNFUSED_ROWS and call.streams.is_contiguous() and aligned(call.x, call.streams)


def mix_streams(call: calls.MixStreams) -> None:
    assert call.x is not None and call.mixing is not None
    (rows, hidden_size), mixing = call.x.shape, call.mixing
    streams, total = (each.view(rows, _STREAMS, hidden_size) for each in (call.streams, call.total))
    post, matrix = (part.contiguous() for part in mixing.tensor_split([_STREAMS], dim=1))
    splits, *tile = find("get_mhc_fused_post_pre_config")(rows, hidden_size)
    sums = mixing.new_empty(splits, rows, _SUMS_STRIDE)[..., : len(call.projection)]
    squares = mixing.new_empty(splits, rows)
    find("mhc_fused_post_pre_gemm_sqrsum")(
        sums, squares, total, call.x, streams, post, matrix.view(rows, _STREAMS, _STREAMS), call.projection,
        *tile,
    )  # fmt: skip
    next_post, next_matrix = torch.empty_like(post), torch.empty_like(matrix)
    find("mhc_pre_big_fuse_rmsnorm")(
        next_post, next_matrix, call.out, sums, squares, call.scale, call.base, total,
        narrowed(call.weight, call.out.dtype), rms_eps=call.eps, hc_pre_eps=call.mix_eps,
        hc_sinkhorn_eps=call.mix_eps, norm_eps=call.eps, hc_post_mult_value=2.0,
        sinkhorn_repeat=call.iterations,
    )  # fmt: skip
    torch.cat((next_post, next_matrix), dim=1, out=call.next_mixing)
