"""What the fresh poll and early T0 buy on a busy decode server, and what they cost its streams.

python -m benchmarks.fresh_poll [--connector mooncake shm] [--loop synchronous overlapped pipelined]

Each variant has a decode server of its own. They take turns, round by round, with the same requests. The
switches are off in two variants, and the difference between those shows the noise. Tickets are made before
each turn, so that prefill's compute does not share the cores with what is timed.
"""

import argparse
import asyncio
import contextlib
import math
import random
import statistics

from benchmarks.disaggregation import EARLY, MODEL, Server, mean_ms, role, serve, ticketed

WAIT = "ATOMLIKE_KV_POLL_FRESH_WAIT_MS"
VARIANTS = {
    "off": {},
    "off again": {},
    **{f"N={limit}": {WAIT: str(limit)} for limit in (1, 5, 40)},
    "N=5, early T0": {WAIT: "5"} | EARLY,
}
# The module to run, and its flags. The first has one plan in flight, and the others have two.
LOOPS = {
    "synchronous": ("atomlike",),
    "overlapped": ("benchmarks.overlapped",),
    "pipelined": ("atomlike", "-pp", "2"),
}
FIGURES = {
    "transfer": "kv_load",
    "to schedulable": "kv_landed_to_schedulable",
    "to scheduled": "kv_landed_to_scheduled",
    "TTFT": "time_to_first_token",
    "between tokens": "inter_token_latency",
}
_LONGEST_PAUSE_S = 0.08  # Pauses of up to several steps make arrivals fall anywhere in a step.


async def turn(prefill: Server, decode: Server, prompts: list[list[int]], streams: int) -> list[float]:
    """The mean of each of FIGURES over these prompts, which are sent one at a time."""
    warm_up, *bodies = [await ticketed(prefill, prompt) for prompt in (prompts[0], *prompts)]
    load = {"prompt": [1], "n": streams, "max_tokens": 4000, "ignore_eos": True, "stream": True}
    async with decode.http.post("/v1/completions", json=load) as background:
        await background.content.readany()
        await decode.complete(warm_up)
        before = await decode.metrics()
        for body in bodies:
            await asyncio.sleep(random.random() * _LONGEST_PAUSE_S)
            await decode.complete(body)
        after = await decode.metrics()
    assert after["kv_load_failures_total"] == 0
    return [mean_ms(before, after, histogram) for histogram in FIGURES.values()]


async def compare(args: argparse.Namespace, connector: str, loop: str) -> None:
    random.seed(0)
    shared = [random.randrange(1000, 9000) for _ in range(args.tokens)]
    module, *flags = LOOPS[loop]
    small = ("--threads", "1", "--num-kv-blocks", "2048")
    flags += [*role("kv_consumer", connector), "--no-enable-prefix-caching", *small]
    rounds: dict[str, list[list[float]]] = {name: [] for name in VARIANTS}
    async with contextlib.AsyncExitStack() as stack:
        prefill = await stack.enter_async_context(serve(args.model, *role("kv_producer", connector), *small))
        decodes = {
            name: await stack.enter_async_context(serve(args.model, *flags, env=env, module=module))
            for name, env in VARIANTS.items()
        }
        await asyncio.gather(*(server.ready() for server in (prefill, *decodes.values())))
        for decode in decodes.values():  # This pairs the servers, and touches the pools' pages.
            await turn(prefill, decode, [shared, shared[:16]], args.streams)
        for _ in range(args.rounds):
            prompts = [shared[: random.randint(16, len(shared))] for _ in range(args.requests)]
            for name in random.sample(list(VARIANTS), len(VARIANTS)):
                rounds[name].append(await turn(prefill, decodes[name], prompts, args.streams))
    print(f"\n{connector}, {loop}: means in ms, ± their standard error over rounds; 'to' is from the landing")
    print(" " * 14 + "".join(f"{heading:>16}" for heading in FIGURES))
    for name, figures in rounds.items():
        cells = (
            f"{statistics.mean(each):.2f} ± {statistics.stdev(each) / math.sqrt(len(each)):.2f}"
            for each in zip(*figures, strict=True)
        )
        print(f"{name:14}" + "".join(f"{cell:>16}" for cell in cells), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--connector", nargs="+", choices=["mooncake", "shm"], default=["mooncake", "shm"])
    parser.add_argument("--loop", nargs="+", choices=list(LOOPS), default=list(LOOPS))
    parser.add_argument("--tokens", type=int, default=256, help="the longest prompt's length")
    parser.add_argument("--streams", type=int, default=6, help="the decode load")
    parser.add_argument("--requests", type=int, default=16, help="in each round")
    parser.add_argument("--rounds", type=int, default=6, help="at least 2")
    arguments = parser.parse_args()
    for each_connector in arguments.connector:
        for each_loop in arguments.loop:
            asyncio.run(compare(arguments, each_connector, each_loop))
