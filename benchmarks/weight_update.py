"""The time that new weights take, against a restart, and whether they give a fresh server's logprobs.

python -m benchmarks.weight_update [MODEL]
"""

import shutil
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from atomlike import LLM, hub
from tests.support.processes import Service

ROUNDS = 5
REQUEST = {
    "prompt": "The tide at Brest " * 12,
    "max_tokens": 32,
    "seed": 0,
    "logprobs": 5,
    "ignore_eos": True,
}


def trained_a_little(source: Path, target: Path) -> Path:
    shutil.copytree(source, target)
    generator = torch.Generator().manual_seed(0)
    for name in hub.weight_files(target):
        tensors = load_file(source / name)
        for tensor in tensors.values():
            tensor *= 1 + 0.02 * torch.randn(tensor.shape, generator=generator)
        (target / name).unlink()
        save_file(tensors, target / name)
    return target


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def logprobs(server: Service) -> Any:
    return server.json("/v1/completions", REQUEST)["choices"][0]["logprobs"]


def one_round(running: Service, folder: Path) -> tuple[float, float]:
    """Return the seconds until each kind of server is ready on these weights."""
    before = logprobs(running)
    update = seconds(lambda: running.json("/update_weights_from_disk", {"model_path": str(folder)}))
    began = time.perf_counter()
    with Service("serve", folder) as fresh:
        restart = time.perf_counter() - began
        assert logprobs(running) == logprobs(fresh) != before
    return update, restart


def main(model: str = "HuggingFaceTB/SmolLM2-360M-Instruct") -> None:
    first = hub.locate(model, weights=True)
    with TemporaryDirectory() as scratch:
        second = trained_a_little(first, Path(scratch, "second"))
        with Service("serve", first, "--enable-admin-routes") as running:
            rounds = [one_round(running, (second, first)[i % 2]) for i in range(ROUNDS)]
        update, restart = map(statistics.median, zip(*rounds, strict=True))
        ratios = sorted(own / other for own, other in rounds)
        print(f"restart {restart:.2f} s; update from a folder {update:.2f} s, with the same logprobs")
        print(f"ratio {statistics.median(ratios):.2f}, from {ratios[0]:.2f} to {ratios[-1]:.2f}")
        tensors = {k: v for name in hub.weight_files(second) for k, v in load_file(second / name).items()}
        with LLM(first) as llm:
            for name, work in {
                "update from tensors": lambda: llm.update_weights(tensors),
                "sleep at level 1, and wake up": lambda: (llm.sleep(1), llm.wake_up()),
                "sleep at level 2, and wake up": lambda: (llm.sleep(2), llm.wake_up()),
            }.items():
                print(f"{name}: {statistics.median(seconds(work) for _ in range(ROUNDS)):.2f} s")


if __name__ == "__main__":
    main(*sys.argv[1:])
