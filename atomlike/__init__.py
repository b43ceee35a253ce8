"""An AMD-first LLM serving engine."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from atomlike.errors import ConfigError, EngineError, RequestError
    from atomlike.frontend.async_llm import AsyncLLM
    from atomlike.frontend.llm import LLM
    from atomlike.frontend.outputs import Output, ToolCall
    from atomlike.protocol.plan import Logprobs
    from atomlike.protocol.sampling import SamplingParams

__all__ = [
    "LLM",
    "AsyncLLM",
    "ConfigError",
    "EngineError",
    "Logprobs",
    "Output",
    "RequestError",
    "SamplingParams",
    "ToolCall",
]

# Every process of the engine imports this package, and few of them need these.
_HOMES = (
    "errors",
    "protocol.sampling",
    "protocol.plan",
    "frontend.outputs",
    "frontend.async_llm",
    "frontend.llm",
)


def __getattr__(name: str) -> Any:
    if name in __all__:
        modules = (importlib.import_module(f"{__name__}.{home}") for home in _HOMES)
        return next(getattr(module, name) for module in modules if hasattr(module, name))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
