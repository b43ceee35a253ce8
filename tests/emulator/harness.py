"""Runs a few lines of assembly on the emulator.

`assemble` makes a kernel of them. `execute` also fills registers from arrays, and reads them afterwards.
"""

import re
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from atomlike.emulator import Conditions, Counts, Kernel

LANES = np.arange(64, dtype=np.uint32)
ALL_LANES = 2**64 - 1

_LISTING = """
test:
{code}
s_endpgm
.amdhsa_kernel test
.amdhsa_private_segment_fixed_size {scratch_bytes}
.amdhsa_kernarg_size {kernarg_size}
.amdhsa_user_sgpr_count 2
.amdhsa_user_sgpr_kernarg_segment_ptr 1
.amdhsa_system_sgpr_workgroup_id_x 1
.amdhsa_system_sgpr_workgroup_id_y 1
.amdhsa_system_sgpr_workgroup_id_z 1
.end_amdhsa_kernel
{arguments}
"""
_ARGUMENT = "- .offset: {}\n  .size: 8\n  .value_kind: global_buffer\n"


def listing(code: str, *, arguments: int = 0, scratch_bytes: int = 0) -> str:
    """The listing of a kernel with `arguments` arguments of 8 bytes each.

    When `code` starts, s[0:1] holds the arguments' address, s2 to s4 the workgroup's position in the grid,
    and v0 the thread's number in its workgroup.
    """
    slots = "".join(_ARGUMENT.format(8 * index) for index in range(arguments))
    return _LISTING.format(
        code=code, scratch_bytes=scratch_bytes, kernarg_size=8 * max(arguments, 1), arguments=slots
    )


def assemble(
    code: str,
    *,
    arguments: int = 0,
    arch: str = "gfx950",
    waves: int = 1,
    lds_bytes: int = 0,
    scratch_bytes: int = 0,
) -> Kernel:
    text = listing(code, arguments=arguments, scratch_bytes=scratch_bytes)
    return Kernel(text, arch, waves=waves, lds_bytes=lds_bytes)


def extent(array: np.ndarray) -> tuple[int, int]:
    return array.ctypes.data, array.ctypes.data + array.nbytes


def launch(
    kernel: Kernel, *arguments: np.ndarray | int, workgroups: int = 1, conditions: Conditions | None = None
) -> Counts:
    """An array is passed as its address, and the kernel may read and write it."""
    values = [each.ctypes.data if isinstance(each, np.ndarray) else each for each in arguments]
    tensors = [extent(each) for each in arguments if isinstance(each, np.ndarray)]
    return kernel.run((workgroups, 1, 1), values, tensors, conditions or Conditions())


def execute(
    code: str, registers: Mapping[str, ArrayLike], *, memory: Sequence[np.ndarray] = (), **options
) -> dict[str, np.ndarray]:
    """Runs `code` with `registers` set, and returns what those same registers hold afterwards.

    The names are an assembler's (v1, a[0:3], s[4:5], vcc, exec, m0), or scc. A scalar register's value has
    the shape (cases,), a vector register's (cases, 64), and a range of more than two adds an axis of words.
    Values are broadcast to those shapes. They are bits: uint64 for a pair, and uint32 otherwise.

    Each case runs in a workgroup of its own, with one wave. `code` may touch the arrays in `memory`, and must
    leave v[100:101] and s[96:101] alone. `options` go to `assemble`.
    """
    values = _broadcast(registers)
    # Each case has a record of rows, and each row holds one register's word for every lane.
    words = [word for name in values for word in _words(name)]
    records = np.concatenate([_as_rows(name, value) for name, value in values.items()], axis=1)
    kernel = assemble("\n".join([_prologue(words), code, _epilogue(words)]), arguments=1, **options)
    tensors = [extent(array) for array in (records, *memory)]
    kernel.run((len(records), 1, 1), [records.ctypes.data], tensors, Conditions())

    after = {}
    for name, value in values.items():
        rows = records[:, [words.index(word) for word in _words(name)], : 64 if _is_vector(name) else 1]
        after[name] = rows.swapaxes(1, 2).copy().view(value.dtype).reshape(value.shape)
    return after


def _is_vector(name: str) -> bool:
    return bool(re.match(r"[va][\[\d]", name))


def _words(name: str) -> list[str]:
    """The 32-bit registers that `name` stands for."""
    if span := re.fullmatch(r"(\w)\[(\d+):(\d+)\]", name):
        return [f"{span[1]}{index}" for index in range(int(span[2]), int(span[3]) + 1)]
    return [f"{name}_lo", f"{name}_hi"] if name in ("vcc", "exec") else [name]


def _broadcast(registers: Mapping[str, ArrayLike]) -> dict[str, np.ndarray]:
    arrays, shapes = {}, {}
    for name, value in {"exec": ALL_LANES, **registers}.items():
        count = len(_words(name))
        arrays[name] = np.asarray(value, np.uint64 if count == 2 else np.uint32)
        shapes[name] = (64,) * _is_vector(name) + (count,) * (count > 2)
    cases = max((len(array) for name, array in arrays.items() if array.ndim > len(shapes[name])), default=1)
    return {name: np.broadcast_to(array, (cases, *shapes[name])) for name, array in arrays.items()}


def _as_rows(name: str, value: np.ndarray) -> np.ndarray:
    """(cases, words, 64)"""
    by_lane = value.copy().view(np.uint32).reshape(len(value), -1, len(_words(name)))
    return np.broadcast_to(by_lane, (len(value), 64, by_lane.shape[2])).swapaxes(1, 2).copy()


def _prologue(words: list[str]) -> str:
    lines = [
        "s_load_dwordx2 s[96:97], s[0:1], 0",
        f"s_mul_i32 s98, s2, {256 * len(words)}",
        "s_add_u32 s96, s96, s98",
        "s_addc_u32 s97, s97, 0",
        "v_lshlrev_b32 v100, 2, v0",
    ]
    # EXEC is set last, so that the vector loads before it reach every lane.
    for row, word in sorted(enumerate(words), key=lambda each: each[1].startswith("exec")):
        if _is_vector(word):
            lines.append(f"global_load_dword {word}, v100, s[96:97] offset:{256 * row}")
        elif word == "scc":
            lines += [f"s_load_dword s98, s[96:97], {256 * row}", "s_cmp_lg_u32 s98, 0"]
        else:
            lines.append(f"s_load_dword {word}, s[96:97], {256 * row}")
    return "\n".join(lines)


def _epilogue(words: list[str]) -> str:
    lines = ["s_cselect_b32 s98, 1, 0", "s_mov_b64 s[100:101], exec", "s_mov_b64 exec, -1"]
    saved = {"scc": "s98", "exec_lo": "s100", "exec_hi": "s101"}
    for row, word in enumerate(words):
        if not _is_vector(word):
            lines.append(f"v_mov_b32 v101, {saved.get(word, word)}")
        data = word if _is_vector(word) else "v101"
        lines.append(f"global_store_dword v100, {data}, s[96:97] offset:{256 * row}")
    return "\n".join(lines)
