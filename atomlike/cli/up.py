"""`atomlike up`: runs a recipe until it is interrupted."""

import argparse
import asyncio
import functools
from pathlib import Path

import aiohttp
from msgspec.structs import replace

from atomlike.bench.scrape import scrape
from atomlike.deploy.launch import Deployment, launch, missing_hardware, run_until_signal
from atomlike.deploy.layout import LOOPBACK
from atomlike.deploy.recipe import MAX_RESTARTS, Recipe, load_recipe
from atomlike.errors import ConfigError, EngineError

_print = functools.partial(print, flush=True)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recipe", type=Path, help="a recipe's YAML file")
    parser.add_argument(
        "--rehearse", action="store_true", help="use the CPU and a tiny random model, offline"
    )
    parser.add_argument("--host", default=LOOPBACK, help=f"the address that clients use; default: {LOOPBACK}")
    parser.add_argument("--port", type=int, help="the port that clients use; default: the recipe's")
    parser.add_argument(
        "--max-restarts",
        type=int,
        metavar="N",
        help="restarts in a row that each process gets; with 0, any death stops everything; "
        "default: the recipe's restarts.limit",
    )


def run(args: argparse.Namespace) -> int:
    recipe = load_recipe(args.recipe)
    if args.port is not None:
        if not 0 < args.port < 65536:
            raise ConfigError(f"--port must be from 1 to 65535, not {args.port}")
        recipe = replace(recipe, port=args.port)
    if args.max_restarts is not None:
        if not 0 <= args.max_restarts <= MAX_RESTARTS:
            raise ConfigError(f"--max-restarts must be from 0 to {MAX_RESTARTS}, not {args.max_restarts}")
        recipe = replace(recipe, restarts=replace(recipe.restarts, limit=args.max_restarts))
    if not args.rehearse and (problem := missing_hardware(recipe)):
        raise ConfigError(f"{args.recipe} {problem}. Try --rehearse, or `atomlike render` for a cluster")
    run_until_signal(_serve(recipe, args.host, rehearse=args.rehearse))
    return 0


async def _serve(recipe: Recipe, host: str, *, rehearse: bool) -> None:
    async with launch(recipe, _print, host, rehearse=rehearse) as deployment:
        if rehearse:
            _print(
                f"[up] the random model answers {await deployment.watch(_send_test_request(deployment))!r}"
            )
        for hosted in deployment.hosted[:-1]:
            _print(f"[up] {hosted.process.name} is at {hosted.url}")
        _print(f"[up] {recipe.name} is ready at {deployment.url}; Ctrl-C stops it")
        await deployment.watch(asyncio.Event().wait())


async def _send_test_request(deployment: Deployment) -> object:
    """Returns the answer's text. Under P/D, it also checks that the KV transfer worked."""
    recipe = deployment.recipe
    body = {"model": recipe.served_model_name, "prompt": [5, 6, 7, 8], "max_tokens": 8, "ignore_eos": True}
    body |= {} if recipe.uses_dynamo else {"return_token_ids": True}  # Dynamo refuses an unknown field.
    headers = {"Authorization": f"Bearer {deployment.api_key}"} if deployment.api_key else {}
    async with aiohttp.request(
        "POST", deployment.url + "/v1/completions", json=body, headers=headers
    ) as reply:
        if reply.status != 200:
            raise EngineError(f"the rehearsal's request got HTTP {reply.status}: {await reply.text()}")
        [choice] = (await reply.json())["choices"]
    if (await scrape(deployment.decoders)).get("kv_load_failures_total"):
        raise EngineError(
            "decode answered, but only by recomputing the prompt; its log says why KV did not come"
        )
    return choice.get("text") or choice.get("token_ids")
