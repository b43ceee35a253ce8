import argparse
from typing import get_args

import uvloop

from atomlike import envs
from atomlike.cli.api_key import add_key_flag, given_keys, keys_from_args
from atomlike.cli.flags import add_flags
from atomlike.errors import ConfigError
from atomlike.server.http import sockets
from atomlike.server.http.limits import MAX_BODY_BYTES, MAX_BUFFERED_BYTES
from atomlike.server.http.origins import ORIGINS_FLAG_HELP
from atomlike.server.response_store import DEFAULT_STORE_MIB, STORE_FLAG_HELP
from atomlike.server.router.app import Router
from atomlike.server.router.policy import Policy
from atomlike.server.router.worker_pool import WorkerPool
from atomlike.server.settings import ServerConfig


def configure(parser: argparse.ArgumentParser) -> None:
    for role, meaning in (
        ("prefill", "kv_producer servers"),
        ("decode", "kv_consumer servers"),
        ("worker", "plain replicas, instead of --prefill and --decode"),
    ):
        parser.add_argument(f"--{role}", nargs="+", action="extend", default=[], metavar="URL", help=meaning)
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on")
    parser.add_argument("--port", type=int, default=8000, help="the port to listen on")
    parser.add_argument(
        "--policy",
        type=lambda name: name.replace("-", "_"),
        choices=get_args(Policy),
        default="least_loaded",
        help="how to choose a worker; default: least_loaded",
    )
    parser.add_argument(
        "--drain-timeout",
        type=float,
        default=30,
        help="seconds that running requests get to finish after SIGTERM",
    )
    parser.add_argument(
        "--max-buffered-mib",
        type=int,
        default=MAX_BUFFERED_BYTES >> 20,
        help="MiB that the bodies of all open requests may take up; default: %(default)s",
    )
    parser.add_argument(
        "--response-store-mib",
        type=int,
        default=DEFAULT_STORE_MIB,
        help=f"{STORE_FLAG_HELP}; default: %(default)s",
    )
    parser.add_argument(
        "--allowed-origins", nargs="+", action="extend", default=[], metavar="ORIGIN", help=ORIGINS_FLAG_HELP
    )
    add_flags(parser, ServerConfig, skip=set(ServerConfig.__struct_fields__) - {"log_level"})
    add_key_flag(parser)


def run(args: argparse.Namespace) -> int:
    if not (bool(args.prefill) == bool(args.decode) != bool(args.worker)):
        raise ConfigError("give both --prefill and --decode, or else --worker")
    if not 0 <= args.drain_timeout <= 86400:
        raise ConfigError("--drain-timeout must be from 0 to 86400 seconds")
    if args.max_buffered_mib << 20 < MAX_BODY_BYTES:
        raise ConfigError(f"--max-buffered-mib must be at least {MAX_BODY_BYTES >> 20}, the largest body")
    if args.response_store_mib < 0:
        raise ConfigError("--response-store-mib cannot be negative")
    envs.check()
    pool = WorkerPool(args.prefill, args.decode or args.worker)
    router = Router(
        pool,
        args.policy,
        keys_from_args(args),
        args.max_buffered_mib << 20,
        allowed_origins=args.allowed_origins,
        response_store_bytes=args.response_store_mib << 20,
        worker_key=next(iter(given_keys(args)), None),
    )
    uvloop.run(router.run(sockets.reserve(args.host, args.port), args.drain_timeout))
    return 0
