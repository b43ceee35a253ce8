"""`atomlike dynamo`: serve a model as a worker behind Dynamo's frontend. It takes the lines of `serve`."""

import argparse
import logging

import uvloop

from atomlike import envs
from atomlike.cli.launch_line import split_line as split_line
from atomlike.cli.serve import configure as configure
from atomlike.cli.serve import prepare_to_serve, read_settings
from atomlike.config import EngineConfig
from atomlike.errors import ConfigError
from atomlike.server.settings import ServerConfig

# Dynamo's frontend has the HTTP API and applies the chat template, so these do nothing in a worker.
_FRONTEND_SETTINGS = (
    "allowed_origins",
    "response_store_mib",
    "enable_request_context_metrics",
    "enable_admin_routes",
    "default_chat_template_kwargs",
)

logger = logging.getLogger(__name__)


def run(args: argparse.Namespace) -> int:
    config, settings = read_settings(args)
    envs.check()
    if args.api_key:
        raise ConfigError("--api-key would protect nothing: Dynamo's frontend takes requests without a key")
    _warn_of_unused(config, settings)
    if "port" in args:
        envs.offer("DYN_SYSTEM_PORT", str(settings.port))
        envs.offer("DYN_SYSTEM_HOST", config.host)
        # Otherwise each probe of /health logs an error while the model loads.
        envs.offer("DYN_LOG", "info,tower_http::trace::on_failure=off")
    try:
        from atomlike.dynamo.worker import run_worker
    except ImportError as error:
        if not (error.name or "").startswith("dynamo"):
            raise
        raise ConfigError(
            f"Dynamo's runtime cannot be loaded ({error}); install it with: pip install 'atomlike[dynamo]'"
        ) from None
    if prepare_to_serve(config):
        uvloop.run(run_worker(config, settings))
    return 0


def _warn_of_unused(config: EngineConfig, settings: ServerConfig) -> None:
    for given, default in ((config, EngineConfig(model="")), (settings, ServerConfig())):
        for name in _FRONTEND_SETTINGS:
            if getattr(given, name, None) != getattr(default, name, None):
                logger.warning("--%s has no effect behind Dynamo's frontend", name.replace("_", "-"))
    if envs.API_KEY.get():
        logger.warning("%s has no effect: Dynamo's frontend takes requests without a key", envs.API_KEY.name)
