"""`atomlike serve`: serve a model over HTTP."""

import argparse
import resource

import uvloop

from atomlike import envs
from atomlike.cli.api_key import add_key_flag, keys_from_args
from atomlike.cli.flags import add_flags, given
from atomlike.cli.launch_line import split_line as split_line
from atomlike.compat.translate import translate
from atomlike.config import EngineConfig, make_config
from atomlike.errors import ConfigError
from atomlike.executor.startup import follow
from atomlike.server.http import sockets
from atomlike.server.lifecycle import serve
from atomlike.server.settings import ServerConfig, make_server_config


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", metavar="MODEL", help="a Hugging Face id or a folder")
    parser.add_argument("--model", default=argparse.SUPPRESS, help="the same, as a flag")
    parser.epilog = (
        "--config FILE reads flags from a YAML file. "
        "The flags of vLLM, SGLang and ATOM are read too: see docs/migrating.md."
    )
    add_key_flag(parser)
    add_flags(parser.add_argument_group("server"), ServerConfig)
    add_flags(parser.add_argument_group("engine"), EngineConfig, skip=["model"])


def read_settings(args: argparse.Namespace) -> tuple[EngineConfig, ServerConfig]:
    settings = translate(given(args, EngineConfig) | given(args, ServerConfig) | args.foreign)
    model = settings.setdefault("model", args.name)
    if not model:
        command = getattr(args, "command", "serve")
        raise ConfigError(f"name a model, as in: atomlike {command} HuggingFaceTB/SmolLM2-360M-Instruct")
    if args.name and args.name != model:
        raise ConfigError(f"two models are named: {args.name!r} and --model {model!r}")
    server = {name: settings.pop(name) for name in ServerConfig.__struct_fields__ if name in settings}
    return make_config(**settings), make_server_config(**server)


def prepare_to_serve(config: EngineConfig) -> bool:
    """Return whether this process serves. Under torchrun or srun, the others run their ranks in here."""
    # RDMA locks the KV pools in memory, and the soft limit that a login shell hands down is a few megabytes.
    _, hard_limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (hard_limit, hard_limit))
    if config.ranks > 1 and follow(config):
        return False
    envs.offer("TOKENIZERS_PARALLELISM", "false")  # Texts are tokenized one at a time, so no threads help.
    return True


def run(args: argparse.Namespace) -> int:
    config, settings = read_settings(args)
    envs.check()
    keys = keys_from_args(args)
    if prepare_to_serve(config):
        with sockets.reserve(config.host, settings.port) as sock:
            uvloop.run(serve(config, settings, keys, sock))
    return 0
