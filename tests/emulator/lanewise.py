"""Checks a vector instruction against a Python function of one lane's values."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from tests.emulator.formats import FORMATS, random_bits, samples
from tests.emulator.harness import ALL_LANES, LANES, execute

SATURATE = "s_setreg_imm32_b32 hwreg(HW_REG_MODE, 23, 1), 1\n"  # sets MODE.FP16_OVFL


@dataclass(frozen=True)
class Expectation:
    """`code` names its sources {a}, {b} and {c}, and its result {d}; an opcode alone takes them in the usual
    order. Code without {d} leaves its result in its first operand, which is then a source too.

    `signature` names the formats, as in "u32 f16 -> f32". A "bit" is a lane's bit of a scalar pair. A 16-bit
    source has noise in its register's high half, and a 16-bit result must clear that half.
    """

    code: str
    signature: str
    function: Callable
    arch: str = "gfx950"

    def __str__(self) -> str:
        return self.code.replace(SATURATE, "saturating ") + ("" if self.arch == "gfx950" else f" {self.arch}")


def table(signature: str, functions: dict[str, Callable], arch: str = "gfx950") -> list[Expectation]:
    return [Expectation(code, signature, function, arch) for code, function in functions.items()]


def one_half(
    opcode: str, name: str, sources: int, function: Callable, modifiers: str = ""
) -> list[Expectation]:
    """op_sel names a half of each source and then one of the destination, whose other half is kept."""
    expectations = []
    for chosen in (0, *(1 << operand for operand in range(sources + 1))):
        halves = [chosen >> operand & 1 for operand in range(sources + 1)]

        def expected(*pairs, halves=halves):
            result = list(pairs[2])
            result[halves[-1]] = function(*(pairs[index][halves[index]] for index in range(sources)))
            return result

        op_sel = f" op_sel:[{','.join(map(str, halves))}]" if chosen else ""
        code = f"{opcode} {{c}}, {{a}}, {{b}}{', {c}' * (sources == 3)}{op_sel}{modifiers}"
        expectations.append(Expectation(code, f"{name}x2 {name}x2 {name}x2 -> {name}x2", expected))
    return expectations


def opcodes_in(expectations: Iterable[Expectation]) -> set[str]:
    lines = [line for each in expectations for line in each.code.splitlines()]
    return {re.sub(r"_(e32|e64|sdwa)$", "", line.split()[0]) for line in lines}


def lane_flags(masks: np.ndarray) -> np.ndarray:
    """From (cases,) masks to (cases, 64) truth values."""
    return (np.asarray(masks, np.uint64)[..., None] >> LANES.astype(np.uint64) & np.uint64(1)).astype(bool)


def _register(format_name: str, position: int) -> str:
    first = 10 + 2 * position
    if format_name == "bit":
        return f"s[{first}:{first + 1}]"
    return f"v[{first}:{first + 1}]" if FORMATS[format_name].width == 64 else f"v{first}"


def _contents(format_name: str, bits: np.ndarray, seed: int) -> np.ndarray:
    if format_name == "bit":
        return (bits << LANES.astype(np.uint64)).sum(axis=1, dtype=np.uint64)
    return bits | random_bits(seed, *bits.shape) << 16 if FORMATS[format_name].width == 16 else bits


def check(expectation: Expectation) -> None:
    """Runs every sample with all lanes enabled, and again with some of them."""
    *source_names, _, result_name = expectation.signature.split()
    formats, result_format = [FORMATS[name] for name in source_names], FORMATS[result_name]
    columns = samples(formats)
    arguments = list(
        zip(*(each.decode(bits) for each, bits in zip(formats, columns, strict=True)), strict=True)
    )
    expected = np.tile(result_format.encode([expectation.function(*each) for each in arguments]), 2)

    cases = len(arguments) // 64
    masks = np.concatenate([np.full(cases, ALL_LANES, np.uint64), random_bits(9, cases, dtype=np.uint64)])
    masks[-1] = 0
    names, before = {"d": _register(result_name, 3)}, {"exec": masks}
    before[names["d"]] = _contents(result_name, random_bits(8, 2 * cases, 64).astype(np.uint64), 7)
    for position, (name, bits) in enumerate(zip(source_names, columns, strict=True)):
        names["abc"[position]] = register = _register(name, position)
        before[register] = _contents(name, np.tile(bits, 2).reshape(-1, 64), position)
    code = expectation.code
    if "{" not in code:
        code += " " + ", ".join(f"{{{letter}}}" for letter in "dabc"[: 1 + len(formats)])
    destination = names["d" if "{d}" in code else code[code.index("{") + 1]]
    after = execute(code.format(**names), before, arch=expectation.arch)

    enabled, result = lane_flags(masks).ravel(), after[destination]
    if result_name == "bit":  # a disabled lane's bit is cleared
        result, expected = lane_flags(result).ravel(), np.where(enabled, expected, 0)
    else:
        result = result.ravel().astype(np.uint64)
        above = result >> np.uint64(16) << np.uint64(16) if result_format.width == 16 else np.uint64(0)
        result = np.where(enabled, result_format.canonical(result) | above, result)
        expected = np.where(enabled, expected, before[destination].ravel().astype(after[destination].dtype))
    wrong = [
        f"{arguments[index % len(arguments)]} gave {int(result[index]):#x}, not {int(expected[index]):#x}"
        for index in np.flatnonzero(result != expected)[:5]
    ]
    assert not wrong, "\n".join(wrong)
    for name in before.keys() - {destination}:
        assert (after[name] == before[name].astype(after[name].dtype)).all(), f"{name} changed"
