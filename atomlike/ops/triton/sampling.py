"""Sampling with no sort: a workgroup for each row finds the top-k and top-p cuts by bisection."""

import triton
import triton.language as tl

from atomlike.ops import calls
from atomlike.ops.triton.cards import CardConfig, Tile
from atomlike.ops.triton.launch import Launchable, kernel, launch, padded
from atomlike.ops.triton.tiles import INF, row_at, tile_coords

_UNDERFLOW = tl.constexpr(-104.0)  # exp of anything lower is zero in float32


@triton.jit
def _read(logits, start, VOCAB_SIZE: tl.constexpr, N: tl.constexpr):
    token = start + tl.arange(0, N)
    return token, tl.load(logits + token, token < VOCAB_SIZE, other=-INF)


@triton.jit
def _largest(logits, VOCAB_SIZE: tl.constexpr, N: tl.constexpr):
    """The largest logit, with NaN counted as +inf, and the first token that has it."""
    best, best_token = tl.full((N,), -INF, tl.float32), tl.full((N,), 0, tl.int32)
    for start in range(0, VOCAB_SIZE, N):
        token, x = _read(logits, start, VOCAB_SIZE, N)
        x = tl.where(x == x, x, INF)
        best, best_token = tl.maximum(best, x), tl.where(x > best, token, best_token)
    largest = tl.max(best)
    return largest, tl.min(tl.where(best == largest, best_token, VOCAB_SIZE))


@triton.jit
def _above(
    logits, largest, temperature, pivot, BY_MASS: tl.constexpr, VOCAB_SIZE: tl.constexpr, N: tl.constexpr
):
    """The count or mass of the logits from `pivot` up, the least of those, and the greatest of the others."""
    amount = tl.full((N,), 0, tl.float32)
    above, below = tl.full((N,), INF, tl.float32), tl.full((N,), -INF, tl.float32)
    for start in range(0, VOCAB_SIZE, N):
        _, x = _read(logits, start, VOCAB_SIZE, N)
        amount += tl.where(x >= pivot, tl.exp((x - largest) / temperature) if BY_MASS else 1.0, 0.0)
        above = tl.where(x >= pivot, tl.minimum(above, x), above)
        below = tl.where(x >= pivot, below, tl.maximum(below, x))
    return tl.sum(amount), tl.min(above), tl.max(below)


@triton.jit
def _find_threshold(
    logits, largest, temperature, low, goal, BY_MASS: tl.constexpr, VOCAB_SIZE: tl.constexpr, N: tl.constexpr
):
    """The highest threshold, no lower than `low`, that keeps a count or a mass of `goal`.

    The bounds always move to logits that exist, so the search ends when only one is left between them.
    """
    high = largest
    while low < high:
        middle = low / 2 + high / 2
        pivot = tl.where((middle > low) & (middle < high), middle, high)
        amount, above, below = _above(logits, largest, temperature, pivot, BY_MASS, VOCAB_SIZE, N)
        low, high = tl.where(amount >= goal, above, low), tl.where(amount >= goal, high, below)
    return low


@triton.jit
def _probs(logits, start, largest, temperature, threshold, min_p, VOCAB_SIZE: tl.constexpr, N: tl.constexpr):
    token, x = _read(logits, start, VOCAB_SIZE, N)
    probs = tl.exp((x - largest) / temperature)
    return token, tl.where((x >= threshold) & (probs >= min_p), probs, 0.0).to(tl.float64)


@triton.jit
def _draw(logits, largest, temperature, threshold, min_p, uniform, VOCAB_SIZE: tl.constexpr, N: tl.constexpr):
    """Find where the running sum passes `uniform` times the total: first the block, then the token in it."""
    BLOCKS: tl.constexpr = triton.next_power_of_2((VOCAB_SIZE + N - 1) // N)
    block, sums = tl.arange(0, BLOCKS), tl.full((BLOCKS,), 0, tl.float64)
    for start in range(0, VOCAB_SIZE, N):
        _, probs = _probs(logits, start, largest, temperature, threshold, min_p, VOCAB_SIZE, N)
        sums = tl.where(block == start // N, tl.sum(probs), sums)
    target = uniform.to(tl.float64) * tl.sum(sums)
    found = _inverse_cdf(block, sums, target)
    token, probs = _probs(logits, found * N, largest, temperature, threshold, min_p, VOCAB_SIZE, N)
    return _inverse_cdf(token, probs, target - tl.sum(tl.where(block < found, sums, 0.0)))


@triton.jit
def _inverse_cdf(index, probs, target):
    """Where the running sum passes `target`. If rounding keeps it short, the last index that is possible."""
    last = tl.max(tl.where(probs > 0, index, 0))
    return tl.min(tl.where((probs > 0) & (tl.cumsum(probs, 0) > target), index, last))


@kernel
def sample(at, logits, logits_row, settings, settings_row, out, VOCAB_SIZE: tl.constexpr, N: tl.constexpr):
    row, _, _ = tile_coords(at)
    logits, settings = row_at(logits, row, logits_row), settings + row * settings_row
    temperature, top_k, top_p = tl.load(settings), tl.load(settings + 1), tl.load(settings + 2)
    largest, token = _largest(logits, VOCAB_SIZE, N)
    if tl.abs(largest) == INF:
        token = -1
    elif temperature > 0:
        threshold = tl.maximum(largest + _UNDERFLOW * temperature, -3e38)
        if (top_k > 0) & (top_k < VOCAB_SIZE):
            threshold = _find_threshold(logits, largest, temperature, threshold, top_k, False, VOCAB_SIZE, N)
        if top_p < 1:
            mass, threshold, _below = _above(logits, largest, temperature, threshold, True, VOCAB_SIZE, N)
            threshold = _find_threshold(
                logits, largest, temperature, threshold, top_p * mass, True, VOCAB_SIZE, N
            )
        min_p, uniform = tl.load(settings + 3), tl.load(settings + 4)
        token = _draw(logits, largest, temperature, threshold, min_p, uniform, VOCAB_SIZE, N)
    tl.store(out + row, token)


@kernel
def log_sum_exp(at, logits, logits_row, out, VOCAB_SIZE: tl.constexpr, N: tl.constexpr):
    row, _, _ = tile_coords(at)
    logits = row_at(logits, row, logits_row)
    largest, _ = _largest(logits, VOCAB_SIZE, N)
    shift = tl.where(tl.abs(largest) == INF, 0.0, largest)
    mass = tl.full((N,), 0, tl.float32)
    for start in range(0, VOCAB_SIZE, N):
        mass += tl.exp(_read(logits, start, VOCAB_SIZE, N)[1] - shift)
    tl.store(out + row, shift + tl.log(tl.sum(mass)))


def _tile(card: CardConfig, vocab_size: int) -> Tile:
    return Tile(1, min(card.logits, padded(vocab_size)), warps=16, stages=1)


def sample_launches(call: calls.Sample, card: CardConfig) -> list[Launchable]:
    num_tokens, vocab_size = call.logits.shape
    tile = _tile(card, vocab_size)
    args = {"logits": call.logits, "settings": call.settings, "out": call.out}
    return [launch(sample, (num_tokens,), tile, **args, VOCAB_SIZE=vocab_size, N=tile.n)]


def log_sum_exp_launches(call: calls.LogSumExp, card: CardConfig) -> list[Launchable]:
    num_tokens, vocab_size = call.logits.shape
    tile = _tile(card, vocab_size)
    return [
        launch(
            log_sum_exp,
            (num_tokens,),
            tile,
            logits=call.logits,
            out=call.out,
            VOCAB_SIZE=vocab_size,
            N=tile.n,
        )
    ]
