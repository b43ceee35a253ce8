"""The `AsyncLLM` that the HTTP server uses. What it adds is not public API."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import msgspec

from atomlike.config import EngineConfig
from atomlike.frontend.async_llm import AsyncLLM
from atomlike.frontend.output_budget import OutputAccount
from atomlike.protocol.executor import WorkerInfo
from atomlike.protocol.kv_events import KVEventSource

if TYPE_CHECKING:
    from atomlike.frontend.input_processor import ProcessedRequest
    from atomlike.frontend.output_processor import OutputProcessor
    from atomlike.frontend.tokenizer_bundle import TokenizerBundle


class ServingLLM(AsyncLLM):
    """Also takes requests that were processed in another process, and can be profiled."""

    def __init__(
        self,
        config: EngineConfig,
        tool_call_parser: str = "auto",
        reasoning_parser: str = "auto",
        while_loading: Callable[[], object] = lambda: None,
    ) -> None:
        """`while_loading` is called in a thread while the engine loads."""
        settings = msgspec.to_builtins(config)
        super().__init__(tool_call_parser=tool_call_parser, reasoning_parser=reasoning_parser, **settings)
        self._while_loading = while_loading

    @property
    def config(self) -> EngineConfig:
        return self._config

    @property
    def bundle(self) -> "TokenizerBundle":
        return self._parts.bundle

    @property
    def info(self) -> WorkerInfo:
        return self._parts.engine.info

    @property
    def transfer_info(self) -> dict[str, Any] | None:
        """How the KV connector describes itself, if there is one."""
        return self._parts.engine.transfer_info

    @property
    def kv_event_sources(self) -> list[KVEventSource]:
        """Where each replica publishes its KV events. The list is empty unless they are enabled."""
        return self._parts.engine.kv_event_sources

    @property
    def is_dead(self) -> bool:
        return self._parts.engine.is_dead

    def open_account(self, *, keeps_output: bool = False) -> OutputAccount:
        """Start to count the output that one client's request holds. The caller must close the result."""
        return OutputAccount(self._parts.engine.output_budget, keeps_output=keeps_output)

    async def submit(
        self, processed: "ProcessedRequest", account: OutputAccount, *, limited: bool = True
    ) -> "OutputProcessor":
        """Start a request. The caller must close the result. `limited=False` ignores a full queue."""
        return await self._submit(processed, account, limited=limited)

    async def start_profile(self) -> None:
        await self._parts.engine.start_profile()

    async def stop_profile(self) -> list[str]:
        """Write a trace for each rank, and return the paths."""
        return await self._parts.engine.stop_profile()

    def _load_bundle(self) -> "TokenizerBundle":
        self._while_loading()
        return super()._load_bundle()
