"""Joins a Dynamo deployment, and tells its frontend what this worker serves."""

import asyncio
import json
import logging
from pathlib import Path

from dynamo.llm import ModelInput, ModelRuntimeConfig, ModelType, WorkerType, register_model
from dynamo.runtime import DistributedRuntime, Endpoint

from atomlike import envs, hub
from atomlike.config import EngineConfig
from atomlike.dynamo.parsers import reasoning_parser, tool_parser
from atomlike.errors import ConfigError
from atomlike.frontend.description import EngineDescription

logger = logging.getLogger(__name__)

_MAX_STATUS_PORT = 2**15 - 1
_ANSWERS = ModelType.Chat | ModelType.Completions
# By kv_role: the worker's type, what it offers, and the peers that it needs. Any one list of peers will do.
# A decode worker can compute prompts itself, so it goes on serving when no prefill worker is left.
_ROLES = {
    None: (WorkerType.Aggregated, _ANSWERS, []),
    "kv_producer": (WorkerType.Prefill, ModelType.Prefill, [[WorkerType.Decode]]),
    "kv_consumer": (WorkerType.Decode, _ANSWERS, [[WorkerType.Prefill], [WorkerType.Decode]]),
}


def connect_runtime() -> DistributedRuntime:
    """The runtime reads most DYN_* variables itself, but leaves these to its caller."""
    if (port := envs.foreign("DYN_SYSTEM_PORT") or "").isdecimal() and int(port) > _MAX_STATUS_PORT:
        raise ConfigError(f"Dynamo needs a --port or DYN_SYSTEM_PORT up to {_MAX_STATUS_PORT}, not {port}")
    backend = envs.foreign("DYN_DISCOVERY_BACKEND") or "etcd"
    if backend == "etcd":  # The runtime waits two minutes for it.
        logger.info("connecting to etcd; on one host, DYN_DISCOVERY_BACKEND=file needs no server")
    try:
        return DistributedRuntime(
            asyncio.get_running_loop(),
            backend,
            envs.foreign("DYN_REQUEST_PLANE") or "tcp",
            event_plane=envs.foreign("DYN_EVENT_PLANE"),
            response_plane=envs.foreign("DYN_RESPONSE_PLANE"),
        )
    except Exception as error:  # The runtime raises no narrower type.
        raise ConfigError(f"Dynamo's runtime cannot start with these DYN_* variables: {error}") from None


def endpoint_path(config: EngineConfig) -> str:
    """Return namespace.component.endpoint, chosen as Dynamo's own workers choose it."""
    if given := envs.foreign("DYN_ENDPOINT"):
        if len(given.split(".")) != 3:
            raise ConfigError(f"DYN_ENDPOINT={given!r} must have the form namespace.component.endpoint")
        return given
    namespace = envs.foreign("DYN_NAMESPACE") or "dynamo"
    if suffix := envs.foreign("DYN_NAMESPACE_WORKER_SUFFIX"):
        namespace += f"-{suffix}"
    return f"{namespace}.{'prefill' if _kv_role(config) == 'kv_producer' else 'backend'}.generate"


async def register(
    endpoint: Endpoint,
    config: EngineConfig,
    engine: EngineDescription,
    names: list[str],
    scratch: Path,
    *,
    has_kv_events: bool,
) -> None:
    """`scratch` is a folder that lasts as long as the worker."""
    worker_type, model_type, needs = _ROLES[_kv_role(config)]
    folder = await asyncio.to_thread(hub.locate_tokenizer, *config.tokenizer_source)
    runtime_config = _runtime_config(config, engine)
    runtime_config.kv_event_publishing_enabled = has_kv_events
    try:
        await register_model(
            ModelInput.Tokens,
            model_type,
            endpoint,
            str(folder.absolute()),
            names[0],
            model_aliases=names[1:] or None,
            worker_type=worker_type,
            needs=needs,
            kv_cache_block_size=engine.block_tokens,
            runtime_config=runtime_config,
            custom_template_path=_template_path(config, engine, scratch),
            ignore_weights=True,
        )
    except Exception as error:  # The runtime raises no narrower type.
        raise ConfigError(f"Dynamo cannot register the model in {folder}: {error}") from None


def _kv_role(config: EngineConfig) -> str | None:
    return config.kv_transfer_config.kv_role if config.kv_transfer_config else None


def _runtime_config(config: EngineConfig, engine: EngineDescription) -> ModelRuntimeConfig:
    card = ModelRuntimeConfig()
    card.context_length = engine.context_length
    card.total_kv_blocks = engine.num_kv_blocks
    card.max_num_seqs = engine.max_num_seqs
    card.max_num_batched_tokens = engine.max_num_batched_tokens
    card.data_parallel_size = config.data_parallel_size
    # A frontend that starts later, or misses an event, asks this index for what the worker holds.
    card.enable_local_indexer = True
    # With this, the frontend refuses what is too long before a streamed reply has got its status.
    budget = {
        "combined_limit": engine.context_length,
        "reject_prompt_overflow": True,
        "reject_total_overflow": True,
    }
    card.set_engine_specific("token_budget", json.dumps(budget))
    if mode := envs.foreign("DYN_DEFAULT_THINKING_MODE"):
        card.set_engine_specific("default_thinking_mode", json.dumps(mode))
    if _kv_role(config) != "kv_producer":
        card.tool_call_parser = tools = envs.foreign("DYN_TOOL_CALL_PARSER") or tool_parser(engine)
        card.reasoning_parser = reasoning = envs.foreign("DYN_REASONING_PARSER") or reasoning_parser(engine)
        logger.info("Dynamo's parsers: %s for tool calls, %s for reasoning", tools, reasoning)
    return card


def _template_path(config: EngineConfig, engine: EngineDescription, scratch: Path) -> str | None:
    """Dynamo takes a template only as a file, and --chat-template may be the template itself."""
    if config.chat_template is None or engine.chat_template is None:
        return envs.foreign("DYN_CUSTOM_JINJA_TEMPLATE")
    path = scratch / "chat_template.jinja"
    path.write_text(engine.chat_template, encoding="utf-8")
    return str(path)
