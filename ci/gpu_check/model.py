"""The model that is served and timed: a preset at its full width, with as many layers as fit."""

from dataclasses import dataclass
from typing import Any

from atomlike.doctor.presets import PRESETS

_MOST_BYTES = 12 << 30  # made-up weights pass through the host, so more would take too long to load


@dataclass(frozen=True)
class Load:
    """The server gets the benchmark's limits, so that the benchmark finds its kernels compiled."""

    rows: tuple[int, ...]
    context: int
    steps: int
    rounds: int

    def benchmark_flags(self) -> list[object]:
        return [
            "--rows",
            *self.rows,
            "--context",
            self.context,
            "--steps",
            self.steps,
            "--rounds",
            self.rounds,
        ]

    def server_flags(self) -> list[object]:
        length, rows = self.context + self.steps, max(self.rows)
        return [
            *("--max-num-seqs", rows, "--max-model-len", length),
            *(
                "--max-num-batched-tokens",
                max(self.context, rows),
                "--num-kv-blocks",
                rows * -(-length // 16),
            ),
        ]


ON_A_CARD = Load(rows=(1, 8, 64), context=512, steps=32, rounds=5)
EMULATED = Load(rows=(1,), context=16, steps=2, rounds=1)


def weight_bytes(config: dict[str, Any]) -> int:
    """Of a preset's matrices, in a two-byte type."""
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    attention = 2 * (heads + config["num_key_value_heads"]) * config.get("head_dim", hidden // heads)
    inner = config.get("num_experts", 1) * config.get("moe_intermediate_size", config["intermediate_size"])
    return 2 * hidden * (2 * config["vocab_size"] + config["num_hidden_layers"] * (attention + 3 * inner))


def scaled(preset: str, free_bytes: int) -> dict[str, Any]:
    """Half of the card's free memory is left for caches, graphs and the guard's float32 copies."""
    config, most = dict(PRESETS[preset]), min(_MOST_BYTES, free_bytes // 2)
    while config["num_hidden_layers"] > 1 and weight_bytes(config) > most:
        config["num_hidden_layers"] -= 1
    return config


def tiny(preset: str) -> dict[str, Any]:
    from atomlike.deploy.shrink import shrink  # needs packages that may be missing

    return shrink(PRESETS[preset])
