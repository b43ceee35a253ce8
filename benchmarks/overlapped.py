"""`atomlike` with a CPU that is scheduled as a GPU is: each plan is built while the last one runs.

python -m benchmarks.overlapped serve MODEL

No CPU server runs like this, so it is the only way to time async scheduling without a GPU. A thread stands
in for the device, and runs the real model.
"""

import sys
from array import array
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import accumulate

from msgspec import structs

from atomlike.config import EngineConfig
from atomlike.protocol.executor import Executor, WorkerInfo
from atomlike.protocol.plan import PLACEHOLDER_TOKEN, ModelRunnerOutput, Plan


def start_executor(config: EngineConfig, replica: int, gpu: int | None) -> Executor:
    from atomlike.executor.uniproc import UniProcExecutor

    class OverlappedExecutor(UniProcExecutor):
        def __init__(self) -> None:
            super().__init__(config, replica, gpu)
            self.device = ThreadPoolExecutor(1)
            self.outputs: deque[Future[ModelRunnerOutput]] = deque()
            self.last_tokens: dict[int, int] = {}  # by req_pool_idx

        @property
        def info(self) -> WorkerInfo:
            return structs.replace(self.runner.info, depth=2, async_scheduling=True)

        def submit(self, plan: Plan) -> None:
            self.outputs.append(self.device.submit(self.run, plan))

        def collect(self) -> ModelRunnerOutput:
            return self.outputs.popleft().result()

        def run(self, plan: Plan) -> ModelRunnerOutput:
            token_ids = array("i", plan.token_ids)
            for index, end in zip(plan.req_pool_indices, accumulate(plan.query_lens), strict=True):
                if token_ids[end - 1] == PLACEHOLDER_TOKEN:
                    token_ids[end - 1] = self.last_tokens[index]
            self.runner.submit(structs.replace(plan, token_ids=token_ids.tobytes()))
            output = self.runner.collect()
            for index, end in zip(plan.req_pool_indices, accumulate(plan.num_samples), strict=True):
                if end:
                    self.last_tokens[index] = output.sampled_token_ids[end - 1]
            return output

    return OverlappedExecutor()


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        from atomlike.cli import main
        from atomlike.frontend import engine_process

        engine_process.ENGINE_MODULE = "benchmarks.overlapped"
        sys.exit(main())
    from atomlike.engine import main as engine

    engine.main(start_executor)
