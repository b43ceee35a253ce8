"""The executor for a model of one rank, whose model runner lives in the engine's process."""

from atomlike.config import EngineConfig
from atomlike.distributed.parallel_state import ParallelState
from atomlike.protocol.executor import PlanInterrupts, WorkerInfo
from atomlike.protocol.plan import ModelRunnerOutput, Plan
from atomlike.protocol.worker_control import WorkerCommand, WorkerState
from atomlike.worker.control import RankControl
from atomlike.worker.startup import make_model_runner, start_kv_endpoint, start_offload_endpoint


class UniProcExecutor:
    def __init__(self, config: EngineConfig, replica: int = 0, gpu: int | None = None) -> None:
        self.runner = make_model_runner(config, ParallelState(config, replica, gpu=gpu))
        self.kv_endpoints = [start_kv_endpoint(self.runner)]
        self.offload_endpoints = [start_offload_endpoint(self.runner)]
        self._control = RankControl(self.runner)

    @property
    def info(self) -> WorkerInfo:
        return self.runner.info

    def submit(self, plan: Plan) -> None:
        self.runner.submit(plan)

    def collect(self) -> ModelRunnerOutput:
        return self.runner.collect()

    def set_interrupts(self, interrupts: PlanInterrupts) -> None:
        self.runner.interrupts = interrupts

    def check(self) -> None:
        """A model runner in the engine's own process cannot die by itself."""

    def start_profile(self) -> None:
        self.runner.start_profile()

    def stop_profile(self) -> list[str]:
        return self.runner.stop_profile()

    def control(self, command: WorkerCommand) -> WorkerState:
        return self._control.run(command)

    def close(self) -> None:
        self.runner.close()
