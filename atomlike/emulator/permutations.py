"""Which lane each lane reads, for a DPP control or a ds_swizzle pattern. A row is 16 lanes."""

from collections.abc import Callable

from atomlike.emulator.abi import LANES

NO_LANE = -1

# By the control's name: the source of a lane, given the control's number.
_DPP: dict[str, Callable[[int, int], int]] = {
    "row_shl": lambda lane, n: lane + n if lane % 16 + n < 16 else NO_LANE,
    "row_shr": lambda lane, n: lane - n if lane % 16 >= n else NO_LANE,
    "row_ror": lambda lane, n: lane & ~15 | (lane - n) % 16,
    "row_mirror": lambda lane, _: lane ^ 15,
    "row_half_mirror": lambda lane, _: lane ^ 7,
    "row_newbcast": lambda lane, n: lane & ~15 | n,
    # 15: the last lane of the row before. 31: the last lane of the first half, for the second half.
    "row_bcast": lambda lane, n: (lane & ~n) - 1,
    "wave_shl": lambda lane, _: lane + 1 if lane + 1 < LANES else NO_LANE,
    "wave_shr": lambda lane, _: lane - 1,
    "wave_rol": lambda lane, _: (lane + 1) % LANES,
    "wave_ror": lambda lane, _: (lane - 1) % LANES,
}
DPP_CONTROLS = frozenset({*_DPP, "quad_perm"})


def _within_quads(sources: list[int]) -> list[int]:
    return [lane & ~3 | sources[lane % 4] for lane in range(LANES)]


def dpp_sources(control: str, numbers: list[int]) -> list[int]:
    if control == "quad_perm":
        return _within_quads(numbers)
    return [_DPP[control](lane, numbers[0] if numbers else 0) for lane in range(LANES)]


def dpp_writable(row_mask: int, bank_mask: int) -> int:
    """A bit for each lane whose row and bank are both enabled. A bank is four lanes of each row."""
    return sum((row_mask >> lane // 16 & bank_mask >> lane // 4 % 4 & 1) << lane for lane in range(LANES))


def swizzle_sources(mode: str, words: list[str]) -> list[int]:
    """For `swizzle(mode, words...)`."""
    if mode == "QUAD_PERM":
        return _within_quads(list(map(int, words)))
    # The other modes keep, set and flip bits of the lane's number.
    kept, raised, flipped = LANES - 1, 0, 0
    if mode == "SWAP":
        flipped = int(words[0])
    elif mode == "REVERSE":
        flipped = int(words[0]) - 1
    elif mode == "BROADCAST":
        kept, raised = LANES - int(words[0]), int(words[1])
    elif mode == "BITMASK_PERM":  # five letters, for bits 4 to 0: 0, 1, p to preserve and i to invert
        for bit, letter in enumerate(reversed(words[0].strip('"'))):
            kept &= ~((letter in "01") << bit)
            raised |= (letter == "1") << bit
            flipped |= (letter == "i") << bit
    else:
        raise ValueError(f"the swizzle mode {mode} is not emulated")
    return [(lane & kept | raised) ^ flipped for lane in range(LANES)]
