"""The `serve` flags that are not the engine's."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from atomlike.errors import ConfigError
from atomlike.server.http.origins import ORIGINS_FLAG_HELP, read_origins
from atomlike.server.response_store import DEFAULT_STORE_MIB, STORE_FLAG_HELP
from atomlike.text.formats import (
    REASONING_SIGNATURES,
    TOOL_FORMATS,
    choose_reasoning_format,
    choose_tool_format,
)


class ServerConfig(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    port: Annotated[
        int, Meta(ge=0, le=65535, description="the port to listen on", extra={"aliases": ("--server-port",)})
    ] = 8000
    served_model_name: Annotated[
        str | None, Meta(description="the model's name in the API, or several; default: MODEL")
    ] = None
    served_model_alias: Annotated[
        list[str], Meta(description="one more name, as a second value of --served-model-name gives")
    ] = []
    allowed_origins: Annotated[list[str], Meta(description=ORIGINS_FLAG_HELP)] = []
    log_level: Annotated[
        Literal["debug", "info", "warn", "warning", "error", "critical"],
        Meta(description="the least severe lines that are logged"),
    ] = "info"
    tool_call_parser: Annotated[str, Meta(description=f"auto, none, {', '.join(TOOL_FORMATS)}")] = "auto"
    reasoning_parser: Annotated[str, Meta(description=f"auto, none, {', '.join(REASONING_SIGNATURES)}")] = (
        "auto"
    )
    drain_timeout: Annotated[
        float, Meta(ge=0, le=86400, description="seconds that running work gets to finish after SIGTERM")
    ] = 30
    response_store_mib: Annotated[int, Meta(ge=0, le=1 << 20, description=STORE_FLAG_HELP)] = (
        DEFAULT_STORE_MIB
    )
    enable_request_context_metrics: Annotated[
        bool, Meta(description="report the context length of each of the latest requests in /metrics")
    ] = False
    enable_admin_routes: Annotated[
        bool, Meta(description="serve the routes that change the server's state, such as /reset_prefix_cache")
    ] = False

    def __post_init__(self) -> None:
        choose_tool_format(self.tool_call_parser)
        choose_reasoning_format(self.reasoning_parser)
        read_origins(self.allowed_origins)

    def model_names(self, model: str) -> list[str]:
        """The names that /v1/models lists. Replies have the first."""
        return list(dict.fromkeys([self.served_model_name or model, *self.served_model_alias]))


def make_server_config(**settings: Any) -> ServerConfig:
    try:
        return msgspec.convert(settings, ServerConfig)
    except msgspec.ValidationError as error:
        raise ConfigError(str(error).replace("`$.", "`")) from None
