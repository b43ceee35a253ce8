"""Runs the commands that are not requests: profiling, resetting the prefix cache, sleep and new weights."""

from msgspec import structs

from atomlike.engine.core import EngineCore
from atomlike.errors import ConfigError
from atomlike.protocol.engine_messages import ControlCommand, ControlWorkers, EngineReply, ResetPrefixCache
from atomlike.protocol.executor import Executor
from atomlike.protocol.worker_control import Sleep, WakeUp, WorkerCommand, WorkerState


def run_control(command: ControlCommand, core: EngineCore, executor: Executor) -> EngineReply:
    """No plan may be in flight."""
    if isinstance(command, ResetPrefixCache):
        core.reset_prefix_cache()
        return EngineReply(command.id)
    if isinstance(command, ControlWorkers):
        return EngineReply(command.id, state=_control_workers(command.command, core, executor))
    try:
        if command.start:
            executor.start_profile()
            return EngineReply(command.id)
        return EngineReply(command.id, paths=executor.stop_profile())
    except ConfigError as error:
        return EngineReply(command.id, (None, str(error), 400))


def _control_workers(command: WorkerCommand, core: EngineCore, executor: Executor) -> WorkerState:
    state = executor.control(command)
    if isinstance(command, Sleep) or not (state.error or isinstance(command, WakeUp)):
        core.reset_prefix_cache()
    for connector in core.connectors:
        connector.set_weights(state)
    drafter = core.proposer.executor if core.proposer else None
    if drafter and isinstance(command, Sleep | WakeUp):
        # No update brings a draft model's weights back, so it keeps them.
        draft = drafter.control(Sleep(keep_weights=True) if isinstance(command, Sleep) else command)
        is_asleep = state.is_asleep or draft.is_asleep
        state = structs.replace(state, error=state.error or draft.error, is_asleep=is_asleep)
    return state
