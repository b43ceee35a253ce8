"""The JSON format of a cell's result. A baseline is the same file, kept from an earlier run."""

from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct

from atomlike.errors import ConfigError
from atomlike.hub import read_json

FORMAT_VERSION = 1
Status = Literal["passed", "failed", "not run"]


class Run(Struct, kw_only=True):
    """One variant at one concurrency."""

    variant: str
    concurrency: int
    figures: dict[str, int | float | None]
    ttfts_ms: list[float] = []
    failures: dict[str, int] = {}
    # In a cell of several rounds, each round's value of the figures that the ratio gates name.
    rounds: dict[str, list[float | None]] = {}

    @property
    def label(self) -> str:
        return f"{self.variant}, concurrency {self.concurrency}"


class GateResult(Struct):
    gate: str
    subject: str
    status: Status
    detail: str


class CellResult(Struct, kw_only=True):
    format_version: int = FORMAT_VERSION
    name: str
    status: Status = "not run"
    reason: str = ""  # why it did not run, or did not run to its end
    description: str = ""
    date: str = ""
    machine: str = ""
    model: str = ""
    device: str = ""
    workload: dict[str, Any] = {}  # the settings that differ from `atomlike bench`'s defaults
    variants: dict[str, str] = {}  # how each differs from the first, which is the control
    forced_acceptance_length: dict[str, float] = {}  # by variant, for those that force acceptance
    runs: list[Run] = []
    gsm8k: dict[str, float] = {}  # by variant
    gates: list[GateResult] = []

    def run(self, variant: str, concurrency: int) -> Run | None:
        return next((r for r in self.runs if (r.variant, r.concurrency) == (variant, concurrency)), None)

    @property
    def control(self) -> str:
        return next(iter(self.variants), "")


def write_result(result: CellResult, folder: Path) -> Path:
    path = folder / f"{result.name}.json"
    folder.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_suffix(".partial")  # A baseline must survive an interrupted write.
    unfinished.write_bytes(msgspec.json.format(msgspec.json.encode(result), indent=1) + b"\n")
    return unfinished.replace(path)


def is_result(path: Path) -> bool:
    return {"format_version", "runs"} <= read_json(path).keys()


def read_result(path: Path) -> CellResult:
    content = read_json(path)
    if (version := content.get("format_version")) != FORMAT_VERSION:
        raise ConfigError(f"{path} has format_version {version}; this atomlike reads {FORMAT_VERSION}")
    try:
        return msgspec.convert(content, CellResult)
    except msgspec.ValidationError as error:
        raise ConfigError(f"{path} is not a cell's result: {error}") from None
