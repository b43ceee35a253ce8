"""Device functions that several kernels share. Upper-case parameters are known at compile time."""

import triton
import triton.language as tl

INF = tl.constexpr(float("inf"))
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def tile_coords(at):
    """This tile's coordinates: the program ids in a launch of its own, or `at` when mono calls the kernel."""
    if at is None:
        return tl.program_id(0), tl.program_id(1), tl.program_id(2)
    else:  # noqa: RET505 (Triton would compile what follows a return)
        return at[0], at[1], at[2]


@triton.jit
def tile_indices(i, j, num_rows, WIDTH: tl.constexpr, M: tl.constexpr, N: tl.constexpr):
    """The rows [M, 1], columns [1, N] and bounds mask [M, N] of tile (i, j) of a [num_rows, WIDTH] array."""
    row = (i * M + tl.arange(0, M))[:, None]
    column = (j * N + tl.arange(0, N))[None, :]
    return row, column, (row < num_rows) & (column < WIDTH)


@triton.jit
def row_at(x, row, stride):
    return x + row.to(tl.int64) * stride


@triton.jit
def vector_at(x, vector, row_stride, head_stride, NUM_HEADS: tl.constexpr):
    """A pointer into [T, NUM_HEADS, width], at the vector numbered `row * NUM_HEADS + head`."""
    return x + (vector // NUM_HEADS).to(tl.int64) * row_stride + (vector % NUM_HEADS) * head_stride


@triton.jit
def mask_if(condition, mask):
    """`condition & mask` for a scalar condition, which the interpreter turns into integers."""
    return tl.where(condition, mask, False)


@triton.jit
def load_f32(pointers, mask):
    return tl.load(pointers, mask, other=0.0).to(tl.float32)


@triton.jit
def store(pointers, values, mask):
    """Store float32 values, rounded to the nearest of the pointers' type. FP8 saturates."""
    dtype: tl.constexpr = pointers.dtype.element_ty
    if dtype.is_fp8():
        largest: tl.constexpr = 448.0 if dtype.is_fp8e4nv() else 240.0
        values = tl.clamp(values, -largest, largest, propagate_nan=tl.PropagateNan.ALL)
    if _INTERPRETED and (dtype.is_fp8() or dtype.is_bf16()):
        # The interpreter narrows these types wrongly, unless the value is exact in them already.
        binade = (values.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
        shift = tl.maximum(binade, 2.0 ** (1 - dtype.exponent_bias)) * (
            1.5 * 2.0 ** (23 - dtype.fp_mantissa_width)
        )
        values = (values + shift) - shift
    tl.store(pointers, values.to(dtype), mask)


@triton.jit
def dot(a, b, total=None):
    """a @ b + total in float32, with b in a's type. float32 operands keep all their bits."""
    return tl.dot(a, b.to(a.dtype), total, input_precision="ieee")


@triton.jit
def inverse_rms(x, eps, WIDTH: tl.constexpr):
    return tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + eps)


@triton.jit
def _tanh(x):
    # Near zero the exact form cancels, and the series does not.
    exp_term, square = tl.exp(-2 * tl.abs(x)), x * x
    exact = tl.where(x < 0, exp_term - 1, 1 - exp_term) / (1 + exp_term)
    return tl.where(square < 0.01, x * (1 - square * (1 / 3 - square * (2 / 15))), exact)


@triton.jit
def softplus(x):
    # log(1 + e) loses a small e to rounding, and its series does not.
    e = tl.exp(-tl.abs(x))
    return tl.where(x < 0, 0.0, x) + tl.where(e < 0.01, e * (1 - e * (0.5 - e / 3)), tl.log(1 + e))


@triton.jit
def activated(gate, up, KIND: tl.constexpr, A: tl.constexpr, B: tl.constexpr):
    """`calls.Activation`, on float32."""
    if KIND == "clamped":
        gate = tl.minimum(gate, B, propagate_nan=tl.PropagateNan.ALL)
        out = gate * tl.sigmoid(A * gate) * (tl.clamp(up, -B, B, propagate_nan=tl.PropagateNan.ALL) + 1)
    elif KIND == "clamped_silu":
        gate = tl.minimum(gate, B, propagate_nan=tl.PropagateNan.ALL)
        out = gate * tl.sigmoid(gate) * tl.clamp(up, -B, B, propagate_nan=tl.PropagateNan.ALL)
    elif KIND == "situ":
        out = A * _tanh(gate / A) * tl.sigmoid(gate) * B * _tanh(up / B)
    elif KIND == "gelu":  # (1 + tanh(x)) / 2 is sigmoid(2 x), so the constants are twice the definition's
        out = gate * tl.sigmoid(gate * (1.5957691216 + 0.0713548163 * gate * gate)) * up
    elif KIND == "product":
        out = gate * up
    elif KIND == "silu":
        out = gate * tl.sigmoid(gate) * up
    else:
        out = tl.sigmoid(gate) * up
    return out
