"""Which ranks this process starts, from the variables that torchrun and srun set."""

from dataclasses import dataclass

from atomlike import envs
from atomlike.config import EngineConfig
from atomlike.errors import ConfigError


@dataclass(frozen=True)
class LauncherEnv:
    """One of the `processes` that a launcher started with the same command. Process 0 serves HTTP."""

    process: int = 0
    processes: int = 1
    index_on_host: int = 0
    processes_on_host: int = 1

    def ranks(self, config: EngineConfig) -> range:
        """The ranks that this process starts."""
        each = config.ranks // self.processes
        return range(self.process * each, (self.process + 1) * each)

    def first_gpu(self, config: EngineConfig, replica: int) -> int:
        """The index of the GPU that this process's first rank takes."""
        return (replica * self.processes_on_host + self.index_on_host) * len(self.ranks(config))


def _number(*names: str, default: int) -> int:
    """The value of the first of these environment variables that is set."""
    for name in names:
        if text := envs.foreign(name):
            try:
                return int(text.partition("(")[0].partition(",")[0])  # Slurm writes counts as "4(x2),1"
            except ValueError:
                raise ConfigError(f"{name}={text!r} is not a number") from None
    return default


def read_launcher_env(config: EngineConfig) -> LauncherEnv:
    processes = _number("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", default=1)
    if config.ranks == 1 or processes == 1:
        return LauncherEnv()
    process = _number("RANK", "SLURM_PROCID", default=-1)
    divisors = [count for count in range(1, config.ranks + 1) if config.ranks % count == 0]
    if processes not in divisors:
        raise ConfigError(
            f"{processes} processes cannot share {config.ranks} ranks; these counts can: {divisors}"
        )
    if not 0 <= process < processes:
        raise ConfigError(f"with {processes} processes, RANK must be set to one of 0 to {processes - 1}")
    if not (envs.foreign("MASTER_ADDR") and envs.foreign("MASTER_PORT")):
        raise ConfigError(
            f"with {processes} processes, MASTER_ADDR and MASTER_PORT must name process 0's host"
        )
    if config.data_parallel_size > 1:
        raise ConfigError("-dp works on one host; across hosts, put the replicas behind `atomlike route`")
    index = _number("LOCAL_RANK", "SLURM_LOCALID", default=0)
    on_host = _number("LOCAL_WORLD_SIZE", "SLURM_STEP_TASKS_PER_NODE", default=1)
    return LauncherEnv(process, processes, index, max(on_host, index + 1))
