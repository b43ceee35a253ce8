"""The --api-key flag, which `serve` and `route` share."""

import argparse
import logging

from atomlike import envs
from atomlike.errors import ConfigError
from atomlike.server.http.auth import Keys

logger = logging.getLogger(__name__)


def add_key_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--api-key",
        action="append",
        metavar="KEY",
        help=f"require this key on all but /health and /metrics; may repeat; default: {envs.API_KEY.name}",
    )


def given_keys(args: argparse.Namespace) -> list[str]:
    from_env = envs.API_KEY.get()
    return [key.strip() for key in args.api_key or ([from_env] if from_env else [])]


def keys_from_args(args: argparse.Namespace) -> Keys:
    keys = given_keys(args)
    if not all(keys):
        raise ConfigError("--api-key is empty; leave the flag out to serve without a key")
    if not keys and envs.foreign("VLLM_API_KEY"):  # Whoever set it may believe that the server is protected.
        logger.warning("VLLM_API_KEY is not read, so no key is needed; set %s", envs.API_KEY.name)
    return Keys(keys)
