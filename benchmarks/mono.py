"""Decode steps on mono against the standard path, on whichever device there is.

python benchmarks/mono.py
python benchmarks/mono.py meta-llama/Meta-Llama-3-8B --load-dummy --rows 1 8 64 --context 1024

One worker runs both paths in turn, so they share weights, pools and any drift of the machine. On a GPU the
standard path uses its graphs, and both keep two plans in flight. There each path is also given as a share of
the memory bandwidth: the bytes that a step must move, over its time, against those of a plain copy.
With ATOMLIKE_EMULATE set, both paths run and nothing is reported about speed.
"""

import argparse
import statistics
import time
from collections.abc import Iterator

import numpy as np
import torch

from atomlike import envs
from atomlike.cli import start_logging
from atomlike.config import make_config
from atomlike.doctor.trial import bytes_moved, copy_bandwidth
from atomlike.executor.uniproc import UniProcExecutor
from atomlike.mono.program import bucket
from atomlike.protocol.cache_spec import ZERO_STATE
from atomlike.protocol.executor import MonoInfo
from atomlike.protocol.plan import BlockTableUpdate, Plan, SamplingMetadata
from atomlike.worker.model_runner import ModelRunner

BLOCK = 16


def plans(worker: ModelRunner, rows: int, context: int, steps: int) -> Iterator[Plan]:
    """Each sequence's prompt, then `steps` decode steps. Tokens are random, so that experts vary."""
    info, random, blocks = worker.info, np.random.default_rng(0), -(-(context + steps) // BLOCK)
    tabled = [index for index, group in enumerate(info.groups) if group.kind.name != "recurrent"]

    def plan(lanes: list[int], start: int, count: int, turn: int) -> Plan:
        first = [lane for lane in lanes if not start]
        return Plan(
            req_pool_indices=lanes,
            start_positions=[start] * len(lanes),
            query_lens=[count] * len(lanes),
            num_samples=[1] * len(lanes),
            token_ids=random.integers(info.vocab_size, size=count * len(lanes), dtype=np.int32).tobytes(),
            sampling_metadata=[SamplingMetadata(req_pool_idx=lane, prompt_len=context) for lane in first],
            block_table_updates=[
                BlockTableUpdate(group, lane, 0, list(range(lane * blocks, (lane + 1) * blocks)))
                for group in tabled
                for lane in first
            ],
            state_reads=[3 * lane + (turn - 1) % 3 if start else ZERO_STATE for lane in lanes],
            state_writes=[((i + 1) * count - 1, 3 * lane + turn % 3) for i, lane in enumerate(lanes)],
        )

    yield from (plan([lane], 0, context, 0) for lane in range(rows))
    yield from (plan(list(range(rows)), context + step, 1, step + 1) for step in range(steps))


def seconds_a_step(worker: ModelRunner, steps: list[Plan], mono: bool) -> float:
    began, depth = time.perf_counter(), worker.info.depth
    for index in range(len(steps) + depth - 1):
        if index < len(steps):
            worker.submit(steps[index])
        if index >= depth - 1 and worker.collect().mono != mono:
            raise SystemExit("a step took the other path")
    return (time.perf_counter() - began) / len(steps)


def compare(worker: ModelRunner, steps: list[Plan], rounds: int) -> tuple[float, float]:
    """The median seconds of a standard step and of a mono step. The first round only warms up."""
    enabled, times = worker.resident.info, {False: list[float](), True: list[float]()}
    for _ in range(rounds + 1):
        for mono, some in times.items():
            worker.resident.info = enabled if mono else MonoInfo(enabled=False)
            some.append(seconds_a_step(worker, steps, mono))
    return statistics.median(times[False][1:]), statistics.median(times[True][1:])


def bytes_a_step(worker: ModelRunner, plan: Plan) -> int:
    """The least that this decode step moves. Each call is run, so that only the chosen experts count."""
    padded, total = bucket(len(plan.req_pool_indices)), 0
    worker.fill(plan, padded)
    for call in worker.decode_calls(padded):
        worker.ops.run(call)
        total += bytes_moved(call)
    return total


def line(rows: int, standard: float, mono: float, moved: int, bandwidth: float | None) -> str:
    """A row of the table, from seconds a step, bytes a step and bytes a second."""
    times = f"{rows:4}  {standard * 1e3:11.2f}  {mono * 1e3:7.2f}  {standard / mono:7.2f}x"
    if bandwidth is None:
        return times
    return (
        f"{times}  {moved / 1e9:9.2f}  {moved / standard / bandwidth:14.0%}  {moved / mono / bandwidth:10.0%}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 4, 16])
    parser.add_argument("--context", type=int, default=64)
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--load-dummy", action="store_true")
    args = parser.parse_args()
    length = args.context + args.steps
    config = make_config(
        model=args.model,
        load_dummy=args.load_dummy,
        block_size=BLOCK,
        max_num_seqs=max(args.rows),
        max_model_len=length,
        max_num_batched_tokens=max(args.context, *args.rows),
        num_kv_blocks=max(args.rows) * -(-length // BLOCK),
    )
    if envs.emulated_arch() or torch.cuda.is_available():
        start_logging()  # start-up compiles for a minute or more, and says there if it captured no graphs
    worker = UniProcExecutor(config).runner
    assert isinstance(worker, ModelRunner)
    if not worker.info.mono.enabled:
        raise SystemExit(f"mono is off: {worker.info.mono.reason}")
    print(f"{args.model} on {worker.info.device}, context {args.context}", flush=True)
    emulated, bandwidth = worker.info.device.startswith("emulated"), None
    if worker.info.device == "cuda":
        bandwidth = copy_bandwidth(worker.ops.device)
        print(f"a plain copy reads and writes {bandwidth / 1e9:.0f} GB/s; the shares are of that")
        print("rows  standard ms  mono ms  speed-up  GB a step  standard share  mono share")
    else:
        print("rows  (emulated, so not timed)" if emulated else "rows  standard ms  mono ms  speed-up")
    for rows in args.rows:
        steps = list(plans(worker, rows, args.context, args.steps))
        for prompt in steps[:rows]:
            worker.submit(prompt)
            worker.collect()
        standard, mono = compare(worker, steps[rows:], args.rounds)
        moved = bytes_a_step(worker, steps[-1]) if emulated or bandwidth else 0
        untimed = f"{rows:4}  both paths ran; a step must move {moved:,} bytes"
        print(untimed if emulated else line(rows, standard, mono, moved, bandwidth), flush=True)


if __name__ == "__main__":
    main()
