"""Decode steps on mono against the standard path, on whichever device there is.

python benchmarks/mono.py
python benchmarks/mono.py meta-llama/Meta-Llama-3-8B --load-dummy --rows 1 8 64 --context 1024

One model runner runs both paths in turn, so they share weights, pools and any drift of the machine. On a GPU
the standard path uses its graphs, and both keep two plans in flight. There each path is also given as a share
of the memory bandwidth: the bytes that a step must move, over its time, against those of a plain copy.
With ATOMLIKE_EMULATE set, both paths run and nothing is reported about speed.
"""

import argparse
import statistics
import time
from collections.abc import Iterator

import numpy as np
import torch

from atomlike import envs
from atomlike.config import make_config
from atomlike.doctor.bandwidth import bytes_moved, copy_bandwidth
from atomlike.executor.uniproc import UniProcExecutor
from atomlike.log import start_logging
from atomlike.mono.program import bucket
from atomlike.protocol.cache_spec import ZERO_STATE, disjoint_blocks
from atomlike.protocol.executor import MonoInfo
from atomlike.protocol.plan import BlockTableUpdate, Plan, SamplingMetadata
from atomlike.worker.model_runner import ModelRunner

BLOCK = 16


def plans(runner: ModelRunner, rows: int, context: int, steps: int) -> Iterator[Plan]:
    """Each sequence's prompt, then `steps` decode steps. Tokens are random, so that experts vary."""
    info, random = runner.info, np.random.default_rng(0)
    # One sequence's blocks in each group. In a recurrent group, it rotates through three states.
    blocks = [
        3 if group.kind.name == "recurrent" else group.blocks_for(context + steps) for group in info.groups
    ]
    ids = disjoint_blocks(info.groups, [rows * count for count in blocks])
    tables = {index: ids[index] for index, group in enumerate(info.groups) if group.kind.name != "recurrent"}
    states = next((each for index, each in enumerate(ids) if index not in tables), range(3 * rows))

    def plan(seqs: list[int], start: int, count: int, step_number: int) -> Plan:
        first = [seq for seq in seqs if not start]
        return Plan(
            req_pool_indices=seqs,
            start_positions=[start] * len(seqs),
            query_lens=[count] * len(seqs),
            num_samples=[1] * len(seqs),
            token_ids=random.integers(info.vocab_size, size=count * len(seqs), dtype=np.int32).tobytes(),
            sampling_metadata=[SamplingMetadata(req_pool_idx=seq, prompt_len=context) for seq in first],
            block_table_updates=[
                BlockTableUpdate(group, seq, 0, list(table[seq * blocks[group] :][: blocks[group]]))
                for group, table in tables.items()
                for seq in first
            ],
            state_reads=[states[3 * seq + (step_number - 1) % 3] if start else ZERO_STATE for seq in seqs],
            state_writes=[
                ((i + 1) * count - 1, states[3 * seq + step_number % 3]) for i, seq in enumerate(seqs)
            ],
        )

    yield from (plan([seq], 0, context, 0) for seq in range(rows))
    yield from (plan(list(range(rows)), context + step, 1, step + 1) for step in range(steps))


def seconds_a_step(runner: ModelRunner, steps: list[Plan], mono: bool) -> float:
    began, depth = time.perf_counter(), runner.info.depth
    for index in range(len(steps) + depth - 1):
        if index < len(steps):
            runner.submit(steps[index])
        if index >= depth - 1 and runner.collect().mono != mono:
            raise SystemExit("a step took the other path")
    return (time.perf_counter() - began) / len(steps)


def compare(runner: ModelRunner, steps: list[Plan], rounds: int) -> tuple[float, float]:
    """The median seconds of a standard step and of a mono step. The first round only warms up."""
    # This runs mono even at the sizes for which start-up chose the graph.
    enabled = MonoInfo(enabled=True, max_rows=runner.mono.info.max_rows)
    times = {False: list[float](), True: list[float]()}
    for _ in range(rounds + 1):
        for mono, some in times.items():
            runner.mono.info = enabled if mono else MonoInfo(enabled=False)
            some.append(seconds_a_step(runner, steps, mono))
    return statistics.median(times[False][1:]), statistics.median(times[True][1:])


def bytes_a_step(runner: ModelRunner, plan: Plan) -> int:
    """The fewest bytes that this decode step can move. Calls are run, so only the chosen experts count."""
    padded, total = bucket(len(plan.req_pool_indices)), 0
    runner.prepare_inputs(plan, padded)
    for call in runner.decode_calls(padded):
        runner.ops.run(call)
        total += bytes_moved(call)
    return total


def line(rows: int, standard: float, mono: float, moved: int, bandwidth: float | None) -> str:
    """A row of the table. The times are in seconds, `moved` in bytes and `bandwidth` in bytes a second."""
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
        start_logging()  # start-up compiles for a minute or more, and the log says if it captured no graphs
    runner = UniProcExecutor(config).runner
    if not runner.info.mono.enabled:
        raise SystemExit(f"mono is off: {runner.info.mono.reason}")
    print(f"{args.model} on {runner.info.device}, context {args.context}", flush=True)
    emulated, bandwidth = runner.info.device.startswith("emulated"), None
    if runner.info.device == "cuda":
        bandwidth = copy_bandwidth(runner.ops.device)
        print(f"a plain copy reads and writes {bandwidth / 1e9:.0f} GB/s; the shares are of that")
        print("rows  standard ms  mono ms  speed-up  GB a step  standard share  mono share")
    else:
        print("rows  (emulated, so not timed)" if emulated else "rows  standard ms  mono ms  speed-up")
    for rows in args.rows:
        steps = list(plans(runner, rows, args.context, args.steps))
        for prompt in steps[:rows]:
            runner.submit(prompt)
            runner.collect()
        standard, mono = compare(runner, steps[rows:], args.rounds)
        moved = bytes_a_step(runner, steps[-1]) if emulated or bandwidth else 0
        untimed = f"{rows:4}  both paths ran; a step must move {moved:,} bytes"
        print(untimed if emulated else line(rows, standard, mono, moved, bandwidth), flush=True)


if __name__ == "__main__":
    main()
