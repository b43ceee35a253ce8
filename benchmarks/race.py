"""Races `atomlike serve` against llama.cpp on this machine's CPU, and prints a Markdown table.

make race
make race ARGS="--models 135M --modes int4 --works decode deep --rounds 3"
make race ARGS="--modes 16-bit -- --activation-dtype bfloat16"

The two sides take turns on the same prompts, and a ratio is the median of the rounds' ratios. The server is
timed over streamed HTTP. llama.cpp is timed in this process, with flash attention on and off, and its faster
run counts. Speculation must be off, because greedy output from random token ids repeats itself.
"""

import argparse
import importlib.metadata
import json
import random
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import median
from typing import Any

from atomlike import machine
from atomlike.errors import ConfigError
from benchmarks import race_gguf
from benchmarks.race_engines import LlamaCpp, Server, Times
from tests.support.processes import GRANITE, SMOL, Service

MODELS = {"135M": SMOL, "360M": "HuggingFaceTB/SmolLM2-360M-Instruct", "granite": GRANITE}
# Each mode but the first is a value of --quantization. It races the GGUF type of about its size.
PEER_TYPES = {"16-bit": "f16", "int8": "q8_0", "fp8": "q8_0", "w8a8": "q8_0", "int4": "q4_0", "mxfp4": "q4_0"}
MODES_OF_EVERY_MODEL = ("16-bit", "int4")  # Unless models are named, the other modes run on 135M alone.


@dataclass(frozen=True)
class Work:
    streams: int
    prompt: int
    new: int

    def rate(self, times: Times) -> float:
        """Tokens/s: of the prompt, of one stream after its first token, or of a batch with its prefill."""
        if self.new == 1:
            return self.prompt / (times.end - times.start)
        if self.streams == 1:
            return (self.new - 1) / (times.end - times.first)
        return self.streams * self.new / (times.end - times.start)


WORKS = {
    "decode": Work(streams=1, prompt=32, new=128),
    "prefill": Work(streams=1, prompt=512, new=1),
    "batch": Work(streams=16, prompt=32, new=64),
    "deep": Work(streams=1, prompt=4096, new=64),
}


@dataclass(frozen=True)
class Entry:
    """What one server races."""

    model: str
    mode: str
    peer_type: str

    @property
    def quantization(self) -> str | None:
        return None if self.mode == "16-bit" else self.mode

    @property
    def cells(self) -> list[str]:
        name = Path(self.model).name.removesuffix("-Instruct").removesuffix("-instruct")
        return [name, f"{self.mode} against {self.peer_type}"]


@dataclass(frozen=True)
class Round:
    """Each side's tokens/s."""

    atomlike: float
    llama_cpp_plain: float
    llama_cpp_flash: float

    @property
    def llama_cpp(self) -> float:
        return max(self.llama_cpp_plain, self.llama_cpp_flash)


@dataclass(frozen=True)
class Result:
    entry: Entry
    ready_s: float | None  # This is None for a server that was running already.
    work: str
    rounds: list[Round]

    @property
    def cells(self) -> list[str]:
        ratios = [each.atomlike / each.llama_cpp for each in self.rounds]
        return [
            *self.entry.cells,
            self.work,
            f"{median(each.atomlike for each in self.rounds):.0f}",
            f"{median(each.llama_cpp for each in self.rounds):.0f}",
            f"**{median(ratios):.2f}x**",
            f"{min(ratios):.2f}",
            f"{max(ratios):.2f}",
        ]


def run_rounds(server: Server, peer: LlamaCpp, name: str, rounds: int, vocab_size: int) -> list[Round]:
    work, results = WORKS[name], []
    # Each work has its own seed, so its prompts do not depend on which other works run.
    generator, token_ids = random.Random(name), range(100, min(30000, vocab_size))
    for _ in range(rounds):
        prompts = [generator.choices(token_ids, k=work.prompt) for _ in range(work.streams)]
        plain, flash = (work.rate(peer.generate(prompts, work.new, flash)) for flash in (False, True))
        results.append(Round(work.rate(server.generate(prompts, work.new)), plain, flash))
    return results


@contextmanager
def serving(
    entry: Entry, url: str | None, serve_args: Sequence[str]
) -> Iterator[tuple[Server, float | None]]:
    """The server at `url`, or else a new one with its seconds until ready."""
    if url:
        yield Server(url.rstrip("/")), None
        return
    flags = ["--quantization", entry.quantization] if entry.quantization else []
    began = time.perf_counter()
    with Service("serve", entry.model, *flags, *serve_args) as service:
        yield Server(service.url), time.perf_counter() - began


def check_settings(entry: Entry, config: dict[str, object]) -> None:
    """Refuses a server whose figures would not be what the table says that they are."""
    for name, wanted in {"model": entry.model, "quantization": entry.quantization, "method": None}.items():
        if config[name] != wanted:
            raise SystemExit(f"the server's {name} is {config[name]!r}, but this race needs {wanted!r}")


def check_running_server(info: dict[str, Any]) -> None:
    """The caption shows the arguments of a server that the race starts, but not those of one at --url."""
    if by_layer := info["config"].get("online_quant_config"):
        raise SystemExit(f"the server's online_quant_config is {by_layer!r}, but this race needs none")
    threads = info["threads"] * info["tp_size"] * info["pp_size"] * info["dp_size"]
    if threads < (cores := machine.usable_cores()):
        raise SystemExit(f"the server's thread count is {threads}, but llama.cpp's is {cores}")


def race(entry: Entry, args: argparse.Namespace) -> Iterator[Result]:
    # This also downloads the model, which should not count toward the server's time until ready.
    weights = race_gguf.cached_gguf(entry.model, entry.peer_type)
    with serving(entry, args.url, args.serve_args) as (server, ready_s), closing(LlamaCpp(weights)) as peer:
        info = server.info()
        check_settings(entry, info["config"])
        if args.url:
            check_running_server(info)
        server.generate([list(range(100, 132))], 8)  # This warms the server up.
        for work in args.works:
            yield Result(
                entry, ready_s, work, run_rounds(server, peer, work, args.rounds, info["vocab_size"])
            )


def table_row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def tables(results: Sequence[Result]) -> str:
    """The first of these is the table of docs/performance.md that plot_ratios.py draws."""
    lines = [
        "| model | mode | work | atomlike, tokens/s | llama.cpp, tokens/s | ratio | lowest | highest |",
        "|---|---|---|---:|---:|---:|---:|---:|",
        *(table_row(result.cells) for result in results),
    ]
    if ready := {result.entry: result.ready_s for result in results if result.ready_s is not None}:
        lines += ["", "| model | mode | seconds until the server is ready |", "|---|---|---:|"]
        lines += [
            table_row([entry.cells[0], entry.mode, f"{seconds:.1f}"]) for entry, seconds in ready.items()
        ]
    return "\n".join(lines)


def entries(args: argparse.Namespace) -> list[Entry]:
    return [
        Entry(MODELS.get(model, model), mode, args.peer_type or PEER_TYPES[mode])
        for mode in args.modes
        for model in args.models or (MODELS if mode in MODES_OF_EVERY_MODEL else ["135M"])
    ]


def parse_arguments(words: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--models", nargs="+", help=f"{', '.join(MODELS)}, or a Llama or Granite-MoE hub id or folder")
    add("--modes", nargs="+", choices=PEER_TYPES, default=["16-bit", "w8a8", "int4"])
    add("--peer-type", choices=race_gguf.TYPES, help="llama.cpp's weights; default: of about the mode's size")
    add("--works", nargs="+", choices=WORKS, default=["decode", "prefill", "batch"])
    add("--rounds", type=int, default=7)
    add("--url", help="race the server that is running there, with one model and one mode")
    add("--json", type=Path, help="save every round's rates in this file")
    add("serve_args", nargs="*", help="after --, more arguments for `atomlike serve`")
    args = parser.parse_args(words)
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    if args.url and len(entries(args)) > 1:
        parser.error("with --url, give the server's one model in --models and its one mode in --modes")
    if args.url and args.serve_args:
        parser.error("with --url, no server is started, so arguments for `atomlike serve` have no effect")
    if args.json and not args.json.parent.is_dir():
        parser.error(f"--json: {args.json.parent} is not a folder")
    return args


def main() -> None:
    args = parse_arguments()
    try:
        versions = {name: importlib.metadata.version(name) for name in ("llama-cpp-python", "gguf")}
    except importlib.metadata.PackageNotFoundError as error:
        raise SystemExit(f"{error.name} is not installed; `make race` installs it") from None
    setup = {"machine": machine.describe_cpu(), **versions, "serve_args": args.serve_args}
    caption = f"{setup['machine']}, llama-cpp-python {setup['llama-cpp-python']}, rounds: {args.rounds}"
    caption += f", served with `{' '.join(args.serve_args)}`" if args.serve_args else ""
    print(caption, flush=True)
    results: list[Result] = []
    try:
        for entry in entries(args):
            with closing(race(entry, args)) as arriving:
                for result in arriving:
                    results.append(result)
                    print(table_row(result.cells), flush=True)
                    if args.json:
                        saved = setup | {"results": list(map(asdict, results))}
                        args.json.write_text(json.dumps(saved, indent=1), encoding="utf-8")
    except ConfigError as error:
        raise SystemExit(str(error)) from None
    finally:
        if results:  # A run that fails or is interrupted still shows what it has measured.
            print(f"\n{caption}\n\n{tables(results)}")


if __name__ == "__main__":
    main()
