"""Load one server with `atomlike bench`'s generator and aiperf over the same seconds, and compare them.

A machine's speed drifts by more than the difference looked for, so separate runs would show nothing.
By default both send back to back, which compares throughput; how a request's time then splits into TTFT and
TPOT depends on where the other's prompts fall. With --in-turns each request has the server to itself.
"""

import argparse
import asyncio
import contextlib
import json
import math
import subprocess
import tempfile
from pathlib import Path

from msgspec.structs import replace

from atomlike import hub
from atomlike.bench.client import Client
from atomlike.bench.load import Load
from atomlike.bench.scrape import scrape
from atomlike.bench.settings import Workload
from atomlike.bench.summary import Devices, summarize
from atomlike.bench.vocabulary import choose_vocabulary
from atomlike.deploy.launch import launch, spare_ports
from atomlike.deploy.recipe import Role, load_recipe

RECIPE = Path(__file__).parents[1] / "recipes/cpu/single.yaml"
WORKLOAD = Workload(
    random_input_len=24, random_output_len=24, max_concurrency=1, num_warmups=2, ignore_eos=True
)
IN_TURNS = replace(WORKLOAD, random_input_len=64, random_output_len=12, request_rate=1, burstiness=1e6)
# These are our name and aiperf's name for each figure.
FIGURES = {
    "output_throughput": "output_token_throughput",
    "mean_ttft_ms": "time_to_first_token",
    "mean_tpot_ms": "inter_token_latency",
    "mean_e2el_ms": "request_latency",
}


def run_aiperf(aiperf: str, url: str, model: str, workload: Workload) -> dict[str, float]:
    flags = f"""--isl {workload.random_input_len} --osl {workload.random_output_len} --concurrency 1
        --request-count {workload.num_prompts} --extra-inputs ignore_eos:true --extra-inputs temperature:0
        --url {url} --model {model} --endpoint-type completions --streaming --use-server-token-count
        --no-gpu-telemetry --no-server-metrics --ui-type none --workers-max 1 --record-processors 1"""
    if workload.request_rate != math.inf:
        flags += f" --request-rate {workload.request_rate} --request-rate-mode constant"
    with tempfile.TemporaryDirectory() as folder:
        words = [aiperf, "profile", *flags.split(), "--tokenizer", str(hub.locate(model))]
        ended = subprocess.run([*words, "--artifact-dir", folder], capture_output=True, text=True)
        if ended.returncode:
            raise RuntimeError(ended.stdout + ended.stderr)
        report = json.loads(Path(folder, "profile_export_aiperf.json").read_text())
    return {name: report[other]["avg"] for name, other in FIGURES.items()}


async def compare(aiperf: str, workload: Workload) -> None:
    async with contextlib.AsyncExitStack() as stack:
        roles = {"unified": Role(flags={"threads": 1})}  # This leaves a core for the load generators.
        recipe = replace(load_recipe(RECIPE), roles=roles, port=next(spare_ports(stack)))
        model, url = recipe.model.name, (await stack.enter_async_context(launch(recipe, lambda _: None))).url
        client = await stack.enter_async_context(Client(url, workload))
        load = Load(client, model, choose_vocabulary(model, None, ids=False, chat=False), progress=False)
        await load.warm_up()
        idle = (await scrape([url]))["prompt_tokens_total"]
        outside = asyncio.create_task(asyncio.to_thread(run_aiperf, aiperf, url, model, workload))
        while not outside.done() and (await scrape([url]))["prompt_tokens_total"] == idle:
            await asyncio.sleep(0.1)  # aiperf takes many seconds to start
        # Start in the middle of the gap between aiperf's requests.
        await asyncio.sleep(0.35 / workload.request_rate)
        ours = summarize(await load.measure(), Devices())
        theirs = await outside
    print(f"{'':18} {'bench':>8} {'aiperf':>8}")
    for name, other in theirs.items():
        own = ours[name] or 0
        print(f"{name:18} {own:8.1f} {other:8.1f}  {own / other - 1:+.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--aiperf", default="aiperf", help="its executable, best kept in a venv of its own")
    parser.add_argument("--prompts", type=int, default=30, help="from each")
    parser.add_argument("--in-turns", action="store_true", help="alternate requests, one a second from each")
    args = parser.parse_args()
    asyncio.run(
        compare(args.aiperf, replace(IN_TURNS if args.in_turns else WORKLOAD, num_prompts=args.prompts))
    )
