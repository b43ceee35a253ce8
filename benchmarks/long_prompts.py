"""What very long prompts cost the event loop, as text, as a list of ids and as packed ids.

python -m benchmarks.long_prompts [--tokens 670000] [--seconds 6]

Each prompt is admitted and then abandoned, while one stream runs. Lag is the server's own histogram.
"""

import argparse
import asyncio
import base64
import random
import time
from typing import Any

import numpy as np
import uvloop

from benchmarks.wire import exchange, loop_cpu_seconds, message, samples, tiny_server
from tests.support.processes import Service

LAG = 'event_loop_lag_seconds_bucket{le="'


def bodies(server: Service, tokens: int) -> dict[str, dict[str, Any]]:
    rng = random.Random(0)
    line = " ".join("".join(rng.choices("etaoinsrhl", k=rng.randrange(2, 9))) for _ in range(400)) + "\n"
    ids = server.json("/tokenize", {"prompt": line})["tokens"]
    repeats = -(-tokens // len(ids))
    packed = base64.b64encode(np.array(ids * repeats, "<i4").tobytes()).decode()
    return {
        "text": {"prompt": line * repeats},
        "id list": {"prompt": ids * repeats},
        "packed ids": {"kv_transfer_params": {"prompt_token_ids_b64": packed}},
    }


async def admit(server: Service, request: bytes, repeats: int) -> None:
    for _ in range(repeats):
        await exchange(server, request, leave_early=True)
        await asyncio.sleep(0.05)


async def admit_beside_a_stream(server: Service, request: bytes, seconds: float) -> None:
    body = {"prompt": "a", "stream": True, "ignore_eos": True, "max_tokens": 1_000_000}
    stream = asyncio.create_task(exchange(server, message("/v1/completions", body)))
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        await admit(server, request, 1)
    stream.cancel()


def lag_bounds(before: dict[str, float], after: dict[str, float]) -> tuple[float, float, int]:
    """The upper edges, in ms, of the buckets that hold the 99th percentile and the maximum; and the count."""
    counts = {
        float(name[len(LAG) : -2]): after[name] - before[name] for name in after if name.startswith(LAG)
    }
    total = max(counts.values())
    p99, most = (min(edge for edge, count in counts.items() if count >= share * total) for share in (0.99, 1))
    return p99 * 1e3, most * 1e3, int(total)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=670_000)
    parser.add_argument("--repeats", type=int, default=5, help="prompts to time, with nothing else running")
    parser.add_argument("--seconds", type=float, default=6, help="how long to measure lag for, per form")
    args = parser.parse_args()
    with tiny_server("--num-kv-blocks", 140_000) as server:
        print(f"{args.tokens:,} tokens as   admitted in   event-loop CPU   lag p99    lag max   (samples)")
        for form, body in bodies(server, args.tokens).items():
            request = message("/v1/completions", body | {"stream": True})
            uvloop.run(admit(server, request, 1))  # The first request starts the helper process.
            cpu, started = loop_cpu_seconds(server), time.perf_counter()
            uvloop.run(admit(server, request, args.repeats))
            wall = (time.perf_counter() - started) / args.repeats - 0.05
            cpu, before = (loop_cpu_seconds(server) - cpu) / args.repeats, samples(server)
            uvloop.run(admit_beside_a_stream(server, request, args.seconds))
            p99, most, count = lag_bounds(before, samples(server))
            print(
                f"{form:18} {wall * 1e3:9.0f} ms {cpu * 1e3:13.1f} ms",
                f"  <={p99:3g} ms   <={most:3g} ms   ({count})",
            )


if __name__ == "__main__":
    main()
