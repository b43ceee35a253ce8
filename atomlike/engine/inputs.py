"""Brings into the engine what arrives from outside: commands, compiled grammars and KV transfer events."""

from collections import deque
from concurrent.futures import Future
from typing import Any

from atomlike.engine.core import EngineCore
from atomlike.engine.link import FrontendLink
from atomlike.engine.sequence import SequenceGroup
from atomlike.engine.structured_output.compiler import GrammarCompiler
from atomlike.errors import RequestError
from atomlike.protocol.engine_messages import (
    AbortRequest,
    AddRequest,
    ControlCommand,
    EngineReply,
)


class EngineInputs:
    """Everything here is safe with plans in flight, and nothing here waits."""

    def __init__(self, core: EngineCore, link: FrontendLink, grammars: GrammarCompiler) -> None:
        self.controls: deque[ControlCommand] = deque()  # the step loop runs these once no plan is in flight
        self.compiling: dict[int, Future[Any]] = {}  # the grammars that requests wait for, by request id
        # The requests whose grammars still have resumed tokens to replay.
        self.replaying: list[SequenceGroup] = []
        self._core = core
        self._link = link
        self._grammars = grammars
        self._compiled: deque[tuple[SequenceGroup, Future[Any]]] = deque()  # other threads append to this

    def take(self, transfer_events: bool = True) -> int:
        """Act on all that has arrived, start the KV loads that fit, and send any output that results.

        Returns the number of loads that have landed.
        """
        core, num_landed = self._core, 0
        for command in self._link.receive():
            if isinstance(command, AddRequest):
                self._add_request(command)
            elif isinstance(command, AbortRequest):
                self._abort(command)
            else:
                self.controls.append(command)
        while self._compiled:
            seq_group, compiled = self._compiled.popleft()
            del self.compiling[seq_group.id]
            self._start_request(seq_group, compiled)
        for connector in core.connectors if transfer_events else ():
            num_landed += connector.take_events()
        core.transfers.start_loads()
        if not core.outputs.is_empty:
            core.flush_outputs()
        return num_landed

    def continue_replays(self) -> None:
        """Replay one more slice for each. The step loop calls this once a step, before `take`."""
        seq_groups, self.replaying = self.replaying, []
        for seq_group in seq_groups:
            self._start_request(seq_group, None)

    def refuse(self, id: int, error: RequestError) -> None:
        self._link.send(EngineReply(id, (error.field, error.reason, error.status)))

    def _add_request(self, command: AddRequest) -> None:
        try:
            seq_group = self._core.add_request(command)
        except RequestError as error:
            self.refuse(command.id, error)
            return
        if command.request.grammar is None:
            self._start_request(seq_group, None)
            return

        def on_compiled(compiled: Future[Any]) -> None:
            self._compiled.append((seq_group, compiled))
            self._link.wake()

        self.compiling[command.id] = self._grammars.compile(command.request.grammar)
        self.compiling[command.id].add_done_callback(on_compiled)

    def _start_request(self, seq_group: SequenceGroup, compiled: Future[Any] | None) -> None:
        if not seq_group.num_unfinished:
            return  # it was aborted while its grammar compiled or replayed
        try:
            has_started = self._core.start_request(seq_group, compiled.result() if compiled else None)
        except RequestError as error:
            self._core.abort(seq_group.id)
            self.refuse(seq_group.id, error)
            return
        if not has_started:
            self.replaying.append(seq_group)
        elif seq_group.request.needs_reply:
            self._link.send(EngineReply(seq_group.id))

    def _abort(self, command: AbortRequest) -> None:
        self._core.abort(command.id, command.index)
        if command.id in self.compiling and command.id not in self._core.seq_groups:
            self.compiling[command.id].cancel()
