"""The engine process's entry point: start the workers, wire the parts together, and run the step loop."""

import contextlib
import gc
import logging
import os
import signal
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from atomlike import envs, ipc
from atomlike.config import EngineConfig
from atomlike.engine.core import EngineCore
from atomlike.engine.kv_events.publisher import EventPublisher
from atomlike.engine.link import FrontendLink, ParentLink
from atomlike.engine.loop import EngineLoop
from atomlike.engine.spec_decode.draft_model import DraftModelProposer, draft_config
from atomlike.engine.spec_decode.ngram import NgramProposer
from atomlike.engine.spec_decode.proposer import Proposer
from atomlike.engine.structured_output.compiler import GrammarCompiler
from atomlike.errors import ConfigError, EngineError
from atomlike.executor.rendezvous import read_launcher_env
from atomlike.executor.startup import start_executor
from atomlike.protocol import metrics
from atomlike.protocol.engine_messages import EngineArgs, EngineCommand, EngineDied, EngineReady
from atomlike.protocol.executor import Executor, WorkerInfo, context_length
from atomlike.protocol.kv_connector import KVConnector
from atomlike.protocol.kv_events import BlockHashing
from atomlike.protocol.metrics import SharedStats

StartExecutor = Callable[[EngineConfig, int, int | None], Executor]  # as `start_executor`

_HEARTBEAT_S = 1.0
_GRACE_S = 3.0  # for the current step to end, once the parent has gone

logger = logging.getLogger("atomlike.engine")


def _send_heartbeats(stats: SharedStats) -> NoReturn:
    while True:
        stats.values[metrics.HEARTBEAT] = time.monotonic()
        time.sleep(_HEARTBEAT_S)


def _kill_process_group() -> None:
    """The engine leads a process group of its own, which holds its ranks."""
    os.killpg(os.getpid(), signal.SIGKILL)


def _stop(loop: EngineLoop) -> None:
    loop.stop()
    time.sleep(_GRACE_S)
    _kill_process_group()


def _grammar_tokenizer(config: EngineConfig, info: WorkerInfo) -> Any:
    from atomlike.text.grammar import grammar_tokenizer

    return grammar_tokenizer(config, info.vocab_size, info.eos_token_ids)


def _build(
    args: EngineArgs,
    start: StartExecutor,
    stats: SharedStats,
    link: FrontendLink,
    parts: contextlib.ExitStack,
) -> tuple[EngineLoop, EngineReady]:
    """Each part that has been started is registered with `parts`, which closes it."""
    config = args.config
    if config.kv_transfer_config:
        from atomlike.kv_transfer.pd.connector import check_transport, open_connector

        check_transport(config)
    if config.kv_offload_config:
        from atomlike.kv_transfer.offload.connector import check_tiers, open_block_store

        check_tiers(config)
    publisher = None
    if config.kv_events_config and config.kv_events_config.is_enabled:
        publisher = EventPublisher(config.kv_events_config, args.replica)
        parts.callback(publisher.close)
    proposer: Proposer | None = NgramProposer() if config.method == "ngram" else None
    drafter = None
    if (
        config.method == "draft"
    ):  # it starts first, because the target model takes all the memory that is left
        gpu = read_launcher_env(config).first_gpu(config, args.replica)
        drafter = start(draft_config(config), args.replica, gpu)
        proposer = DraftModelProposer(drafter, config.enable_prefix_caching)
    if proposer:
        parts.callback(proposer.close)
    executor = start(config, args.replica, None)
    parts.callback(executor.close)
    info = executor.info
    if drafter and drafter.info.vocab_size != info.vocab_size:
        sizes = f"{drafter.info.vocab_size} tokens, and the model's has {info.vocab_size}"
        raise ConfigError(f"--draft-model must share the model's vocabulary, but its own has {sizes}")
    if context_length(info) < 2:
        raise ConfigError("the KV cache is too small for any request; raise --num-kv-blocks")
    connector: KVConnector | None = None
    if config.kv_transfer_config:
        connector = open_connector(config, info, executor.kv_endpoints, args.replica)
        parts.callback(connector.close)
    block_store = None
    if config.kv_offload_config:
        block_store = open_block_store(config, info, executor.offload_endpoints, stats, args.replica)
        parts.callback(block_store.close)
    grammars = GrammarCompiler(lambda: _grammar_tokenizer(config, info))
    parts.callback(grammars.close)
    # A server that only saves to its tiers gains nothing from what they hold.
    with_tiers = bool(config.kv_offload_config and config.kv_offload_config.load)
    observer = publisher.start(info.groups, with_tiers) if publisher else None
    core = EngineCore(
        config, info, stats, link.send, connector, proposer, envs.PD_EARLY_T0.get(), observer, block_store
    )
    fresh_wait_s, multi_step_s = envs.KV_POLL_FRESH_WAIT_MS.get() / 1000, envs.MULTI_STEP_MS.get() / 1000
    loop = EngineLoop(core, executor, link, grammars, fresh_wait_s, multi_step_s)
    source = publisher.source(BlockHashing(core.hash_block_size, core.hash_lookahead)) if publisher else None
    return loop, EngineReady(info, connector.info if connector else None, source)


def main(start: StartExecutor = start_executor) -> NoReturn:
    args, parent = ipc.connect(EngineArgs, EngineCommand)
    parent.on_parent_exit = _kill_process_group
    stats, link = SharedStats(Path(args.stats_path)), ParentLink(parent)
    threading.Thread(target=_send_heartbeats, args=(stats,), name="heartbeat", daemon=True).start()
    status = 0
    with contextlib.ExitStack() as parts:
        try:
            loop, ready = _build(args, start, stats, link, parts)
            parent.on_parent_exit = partial(_stop, loop)
            gc.freeze()  # otherwise a full collection walks all of torch in the middle of a step
            loop.step()  # sets the first deadline, which /health reads
            link.send(ready)
            loop.run()
        except Exception as error:
            status = 1
            if not (explained := isinstance(error, ConfigError | EngineError)):
                logger.exception("the engine has failed")
            cause = str(error) if explained else f"the engine has failed: {type(error).__name__}: {error}"
            link.send(EngineDied(cause.encode(errors="replace").decode(), isinstance(error, ConfigError)))
    parent.exit(status)


if __name__ == "__main__":
    main()
