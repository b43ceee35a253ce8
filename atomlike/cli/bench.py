import argparse
import json
import math
import sys
import time
from pathlib import Path
from typing import Any

import msgspec
import uvloop

from atomlike import envs
from atomlike.bench import summary
from atomlike.bench.client import Client
from atomlike.bench.goodput import parse_limits
from atomlike.bench.load import Load, Measurement
from atomlike.bench.settings import Workload
from atomlike.bench.vocabulary import choose_vocabulary
from atomlike.cli.flags import add_flags, given
from atomlike.errors import ConfigError

_FORMAT_VERSION = 1
_ENDPOINTS = {"openai": "/v1/completions", "vllm": "/v1/completions", "openai-chat": "/v1/chat/completions"}


def configure(parser: argparse.ArgumentParser) -> None:
    server = parser.add_argument_group("server")
    server.add_argument("--base-url", help="default: http://HOST:PORT")
    server.add_argument("--host", default="127.0.0.1")
    server.add_argument("--port", type=int, default=8000)
    server.add_argument("--backend", choices=_ENDPOINTS, default="openai", help="sets the default --endpoint")
    server.add_argument("--model", help="default: the first that the server lists")
    server.add_argument("--served-model-name", help="the name to ask for, if it is not --model")
    server.add_argument("--tokenizer", help="a folder or hub id, for prompts of exact lengths")
    server.add_argument("--trust-remote-code", action="store_true", help="for existing scripts; none is run")
    server.add_argument("--api-key", help=f"default: {envs.API_KEY.name}")
    server.add_argument("--num-devices", type=int, default=1, help="for the per-device figures")
    server.add_argument("--prefill-devices", type=int, default=0, help="how many of them only prefill")

    add_flags(parser.add_argument_group("workload"), Workload, skip=("goodput",))

    results = parser.add_argument_group("results")
    results.add_argument("--metric-percentiles", type=_percentiles, default=(), help="besides 50,90,99")
    results.add_argument(
        "--goodput",
        nargs="+",
        default=(),
        metavar="NAME:MS",
        help="limits on a request's ttft, tpot and e2el",
    )
    results.add_argument("--percentile-metrics", help="for existing scripts; all four are always reported")
    results.add_argument("--disable-tqdm", action="store_true", help="show no progress bar")
    results.add_argument("--save-result", action="store_true", help="write the figures as JSON")
    results.add_argument("--save-detailed", action="store_true", help="with an entry for each request")
    results.add_argument("--result-dir", type=Path, default=Path())
    results.add_argument("--result-filename", help="default: bench-DATE.json")
    results.add_argument("--metadata", nargs="*", default=(), metavar="KEY=VALUE", help="added to the JSON")


def _percentiles(text: str) -> list[float]:
    ranks = [float(word) for word in text.split(",")]
    if not all(0 <= rank <= 100 for rank in ranks):
        raise argparse.ArgumentTypeError("percentiles lie between 0 and 100")
    return ranks


def run(args: argparse.Namespace) -> int:
    settings = {"endpoint": _ENDPOINTS[args.backend]} | given(args, Workload)
    try:
        workload = msgspec.convert(settings | {"goodput": parse_limits(args.goodput)}, Workload)
    except msgspec.ValidationError as error:
        problem, _, name = str(error).partition(" - at `$.")
        raise ConfigError(f"--{name.rstrip('`').replace('_', '-')}: {problem}") from None
    if not 0 <= args.prefill_devices < args.num_devices:
        raise ConfigError("--num-devices must be at least 1, and more than --prefill-devices")
    if not all("=" in pair for pair in args.metadata):
        raise ConfigError("--metadata takes KEY=VALUE pairs")
    date = time.strftime("%Y%m%d-%H%M%S")
    path = _result_path(args, date)

    model, measurement, forced = uvloop.run(_measure(args, workload))
    devices = summary.Devices(
        args.num_devices, args.prefill_devices or args.num_devices, args.num_devices - args.prefill_devices
    )
    percentiles = sorted({*summary.PERCENTILES, *args.metric_percentiles})
    figures = summary.summarize(measurement, devices, percentiles, workload.goodput)
    summary.print_summary(figures, percentiles)
    if forced is not None:
        print(summary.forced_acceptance_notice(forced))
    for reason, count in summary.failures(measurement).items():
        print(f"{count} failed: {reason}", file=sys.stderr)
    if path is not None:
        result = _heading(args, workload, date, model, measurement) | figures
        result |= {} if forced is None else {"forced_acceptance_length": forced}
        result |= summary.details(measurement) if args.save_detailed else {}
        path.write_text(json.dumps(result, allow_nan=False) + "\n")
        print(f"saved {path}")
    return 0 if figures["completed"] else 1


def _result_path(args: argparse.Namespace, date: str) -> Path | None:
    """This is checked before the run, so that an hour's figures are not lost to a mistyped folder."""
    if not (args.save_result or args.save_detailed or args.result_filename):
        return None
    path = args.result_dir / (args.result_filename or f"bench-{date}.json")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        existed = path.exists()
        path.open("a").close()
        if not existed:
            path.unlink()
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}") from None
    return path


async def _measure(args: argparse.Namespace, workload: Workload) -> tuple[str, Measurement, float | None]:
    """Returns the model's name, the measurement, and the server's forced acceptance length."""
    url = args.base_url or f"http://{args.host}:{args.port}"
    async with Client(url, workload, args.api_key or envs.API_KEY.get()) as client:
        model = args.model or args.served_model_name or await client.served_model()
        vocabulary = choose_vocabulary(model, args.tokenizer, ids=workload.token_ids, chat=workload.chat)
        load = Load(client, args.served_model_name or model, vocabulary, progress=not args.disable_tqdm)
        forced = await client.forced_acceptance_length()
        await load.warm_up()
        measurement = await load.measure()
        # A worker may have joined a router during the run.
        return model, measurement, forced or await client.forced_acceptance_length()


def _heading(
    args: argparse.Namespace, workload: Workload, date: str, model: str, measurement: Measurement
) -> dict[str, Any]:
    return {
        **dict(pair.split("=", 1) for pair in args.metadata),
        "format_version": _FORMAT_VERSION,
        "date": date,
        "backend": args.backend,
        "model_id": model,
        "tokenizer_id": args.tokenizer or model,
        **msgspec.structs.asdict(workload),
        "num_prompts": len(measurement.outcomes),
        "request_rate": "inf" if workload.request_rate == math.inf else workload.request_rate,
        "num_devices": args.num_devices,
        "failures": summary.failures(measurement),
    }
