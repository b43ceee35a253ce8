"""One rank's shard of the model, loaded on its device."""

import logging
import time
from itertools import chain

import torch

from atomlike import envs, machine
from atomlike.config import EngineConfig
from atomlike.distributed.parallel_state import ParallelState
from atomlike.errors import ConfigError
from atomlike.models.loader.checkpoint import open_checkpoint, open_drafter
from atomlike.models.loader.load import load_decoder
from atomlike.models.loader.load_drafter import load_drafter
from atomlike.models.loader.update import WeightFiles
from atomlike.models.shard import Shard
from atomlike.mono.admission import mono_may_run
from atomlike.ops.calls import Linear
from atomlike.ops.cpu import CpuBackend
from atomlike.ops.cpu.tuning import tune_prefetch
from atomlike.ops.device import acting_as, architecture
from atomlike.ops.select import make_ops
from atomlike.ops.weights import Weight
from atomlike.worker.sizing import cache_dtype
from atomlike.worker.weights_digest import WeightsDigest, describe_arithmetic

logger = logging.getLogger(__name__)


class LoadedModel:
    def __init__(self, config: EngineConfig, parallel: ParallelState) -> None:
        started = time.monotonic()
        self.config = config
        self.checkpoint = open_checkpoint(config)
        stored_drafter = open_drafter(config, self.checkpoint)
        self.files = WeightFiles.of(self.checkpoint)  # a weight update replaces this
        self.spec, self.dtype = self.checkpoint.spec, self.checkpoint.dtype
        self.max_model_len = _max_model_len(config, self.spec.max_position_embeddings)
        self.kv_cache_dtype = cache_dtype(config.kv_cache_dtype, self.dtype, architecture(parallel.device))
        self.threads = config.threads or max(1, machine.usable_cores() // parallel.ranks_on_host)
        self.ops = make_ops(
            parallel.device,
            getattr(torch, self.dtype),
            self.threads,
            envs.BACKEND.get(),
            activation_dtype=config.activation_dtype,
            on_host=(parallel.rank_on_host, parallel.ranks_on_host),
            mono=mono_may_run(self.spec.mono, config, acting_as(parallel.device), self.dtype),
        )
        # torch's idle threads spin, and would take cores from the native kernels' thread pool.
        native = next((each for each in self.ops.choices[Linear] if isinstance(each, CpuBackend)), None)
        torch.set_num_threads(1 if native else self.threads)
        for group in filter(None, (parallel.tp_group, parallel.dcp_group)):
            self.ops.connect(group)
        self.shard = Shard(
            tp_group=parallel.tp_group,
            pp_rank=parallel.stage,
            pp_size=config.pipeline_parallel_size,
            dcp_group=parallel.dcp_group,
            expert_parallel=config.enable_expert_parallel,
        )
        self.decoder = load_decoder(self.checkpoint, config, self.ops, self.shard)
        self.cache_parts = self.decoder.cache_parts(config.block_size, self.kv_cache_dtype)
        self.drafter, weight_bytes = None, self.decoder.weight_bytes
        if stored_drafter:
            self.drafter = load_drafter(stored_drafter, self.decoder, config, self.ops, self.shard)
            self.decoder, weight_bytes = self.drafter.target, weight_bytes + self.drafter.weight_bytes
            self.cache_parts += self.drafter.cache_parts(config.block_size, self.kv_cache_dtype)
        # The model of --method draft has no draft model of its own. It keeps a state for each of its drafts.
        replays = envs.ENABLE_REPLAYSSM.get() and (config.method != "draft" or config.draft_model)
        self.record_widths = self.decoder.record_widths() if replays else {}
        if native:
            placed = chain.from_iterable(self.decoder.weights.values())
            tune_prefetch(native, (each for each in placed if isinstance(each, Weight)))
        arithmetic = describe_arithmetic(self.ops, config.activation_dtype)
        offloads = config.kv_offload_config is not None
        self.digest = WeightsDigest(self.decoder, self.drafter, arithmetic, parallel, offloads)
        megabytes, seconds = weight_bytes / 1e6, time.monotonic() - started
        logger.info("rank %d loaded %.0f MB of weights in %.1f s", parallel.rank, megabytes, seconds)


def _max_model_len(config: EngineConfig, trained: int) -> int:
    if config.max_model_len and config.max_model_len > trained:
        raise ConfigError(
            f"--max-model-len {config.max_model_len} is more than the model's {trained}; "
            "to go beyond that, raise max_position_embeddings with --hf-overrides"
        )
    return config.max_model_len or trained
