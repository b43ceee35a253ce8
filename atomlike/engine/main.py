"""The engine process: start the workers, wire the parts together, and run the step loop."""

import contextlib
import gc
import logging
import os
import select
import shutil
import signal
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import msgspec

from atomlike import envs
from atomlike.config import EngineConfig
from atomlike.engine.core import EngineCore
from atomlike.engine.loop import EngineLoop
from atomlike.engine.spec_decode.draft_model import DraftProposer
from atomlike.engine.spec_decode.ngram import NgramProposer
from atomlike.engine.spec_decode.speculator import Proposer
from atomlike.engine.structured_output.grammar import Grammars
from atomlike.errors import ConfigError, EngineError
from atomlike.executor.rendezvous import read_launcher_env
from atomlike.executor.startup import start_executor
from atomlike.protocol import metrics
from atomlike.protocol.engine_link import EngineEnd, Launch, board_path
from atomlike.protocol.engine_messages import EngineDied, EngineReady
from atomlike.protocol.executor import Executor, WorkerInfo, context_length
from atomlike.protocol.kv_connector import KVConnector
from atomlike.protocol.metrics import SharedStats

StartExecutor = Callable[[EngineConfig, int, int | None], Executor]

_PULSE_S = 1.0
_GRACE_S = 3.0  # for the step in hand, once the parent has gone
_DRAFT_CACHE_TOKENS = 65536

logger = logging.getLogger("atomlike.engine")


class _Lifeline(threading.Thread):
    """Shows the parent that this process runs, and ends it when the parent goes or closes its input."""

    def __init__(self, directory: Path, board: SharedStats, channel: EngineEnd) -> None:
        super().__init__(name="lifeline", daemon=True)
        self.loop: EngineLoop | None = None
        self._directory = directory
        self._board = board
        self._channel = channel
        self._parent = os.getppid()

    def run(self) -> None:
        while os.getppid() == self._parent:  # a fork of the parent could keep the input open
            self._board.values[metrics.HEARTBEAT] = time.monotonic()
            if select.select([sys.stdin], [], [], _PULSE_S)[0]:
                break
        shutil.rmtree(self._directory, ignore_errors=True)
        if self.loop:
            self.loop.stopping = True
            self._channel.wake()
            time.sleep(_GRACE_S)
        os.killpg(os.getpid(), signal.SIGKILL)  # it leads a group of its own, with its ranks in it


def _draft_config(config: EngineConfig) -> EngineConfig:
    return EngineConfig(
        model=config.draft_model or "",
        device=config.device,
        dtype=config.dtype,
        quantization=config.quantization,
        threads=config.threads,
        data_parallel_size=config.data_parallel_size,
        max_num_seqs=config.max_num_seqs,
        max_num_batched_tokens=config.max_num_batched_tokens,
        block_size=config.block_size,
        num_kv_blocks=config.num_kv_blocks or -(-_DRAFT_CACHE_TOKENS // config.block_size),
        method=config.method,  # so that its worker, too, has rows and state blocks for drafts
        num_speculative_tokens=config.num_speculative_tokens,
        load_dummy=config.load_dummy,
        enforce_eager=config.enforce_eager,
    )


def _grammar_tokenizer(config: EngineConfig, info: WorkerInfo) -> Any:
    from atomlike.text.grammar import grammar_tokenizer

    return grammar_tokenizer(config, info.vocab_size, info.eos_token_ids)


def _build(
    launch: Launch, start: StartExecutor, board: SharedStats, channel: EngineEnd, parts: contextlib.ExitStack
) -> tuple[EngineLoop, EngineReady]:
    config = launch.config
    if config.kv_transfer_config:
        from atomlike.kv_transfer.pd.connector import check_transport, open_connector

        check_transport(config)
    proposer: Proposer | None = NgramProposer() if config.method == "ngram" else None
    drafter = None
    if config.method == "draft":  # first, because the target takes the memory that is left
        gpu = read_launcher_env(config).first_gpu(config, launch.replica)
        drafter = start(_draft_config(config), launch.replica, gpu)
        proposer = DraftProposer(drafter, config.enable_prefix_caching)
    if proposer:
        parts.callback(proposer.close)
    executor = start(config, launch.replica, None)
    parts.callback(executor.close)
    info = executor.info
    if drafter and drafter.info.vocab_size != info.vocab_size:
        sizes = f"{drafter.info.vocab_size} tokens, and the model's has {info.vocab_size}"
        raise ConfigError(f"--draft-model must share the model's vocabulary, but its own has {sizes}")
    if context_length(info) < 2:
        raise ConfigError("the KV cache is too small for any request; raise --num-kv-blocks")
    connector: KVConnector | None = None
    if config.kv_transfer_config:
        connector = open_connector(config, info, executor.kv_endpoints, launch.replica)
        parts.callback(connector.close)
    grammars = Grammars(lambda: _grammar_tokenizer(config, info))
    parts.callback(grammars.close)
    core = EngineCore(config, info, board, channel.send, connector, proposer, envs.PD_EARLY_T0.get())
    loop = EngineLoop(core, executor, channel, grammars, envs.KV_POLL_FRESH_WAIT_MS.get() / 1000)
    return loop, EngineReady(info, connector.info if connector else None)


def main(start: StartExecutor = start_executor) -> NoReturn:
    # A service manager signals every process, but when to stop is the API process's decision.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # it writes to the terminal from a background group
    launch = msgspec.json.decode(sys.stdin.buffer.readline(), type=Launch)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("atomlike").setLevel(launch.log_level)
    directory = Path(launch.directory)
    board, channel = SharedStats(board_path(directory)), EngineEnd(directory)
    lifeline = _Lifeline(directory, board, channel)
    lifeline.start()
    code = 0
    with contextlib.ExitStack() as parts:
        try:
            lifeline.loop, ready = _build(launch, start, board, channel, parts)
            gc.freeze()  # or a full collection walks all of torch in the middle of a step
            lifeline.loop.turn()
            channel.send(ready)
            lifeline.loop.run()
        except Exception as error:
            code = 1
            if not (explained := isinstance(error, ConfigError | EngineError)):
                logger.exception("the engine has failed")
            cause = str(error) if explained else f"the engine has failed: {type(error).__name__}: {error}"
            channel.send(EngineDied(cause.encode(errors="replace").decode(), isinstance(error, ConfigError)))
    channel.close(linger_s=_GRACE_S if code else 0)
    sys.stdout.flush()
    os._exit(code)  # tearing down torch takes a second and does nothing of use


if __name__ == "__main__":
    main()
