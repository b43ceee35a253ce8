"""What a server or a worker that embeds an engine must tell its own clients about it."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from atomlike.engine.kv_events.recorder import main_group
from atomlike.frontend.engine_client import EngineClient
from atomlike.protocol import metrics
from atomlike.protocol.executor import context_length
from atomlike.protocol.kv_events import KVEventSource

if TYPE_CHECKING:
    from atomlike.frontend.tokenizer_bundle import TokenizerBundle


class EngineDescription(Struct, frozen=True, kw_only=True):
    """The limits are those of one replica. Without a tokenizer, the last three fields are None."""

    context_length: int  # One choice can have this many tokens, its prompt included.
    max_num_seqs: int
    max_num_batched_tokens: int
    cache_group: int  # The KV events of this cache group have tokens.
    block_tokens: int  # Each of its blocks spans this many tokens, which can be more than `block_size`.
    num_kv_blocks: int
    kv_event_sources: tuple[KVEventSource, ...]  # There is one for each replica, if KV events are enabled.
    sampling_defaults: Mapping[str, Any]  # These keywords of `SamplingParams` come from `generation_config`.
    chat_template: str | None
    tool_call_parser: str | None
    reasoning_parser: str | None


def describe_engine(engine: EngineClient, bundle: "TokenizerBundle") -> EngineDescription:
    info = engine.info
    cache_group = main_group(info.groups) or 0
    return EngineDescription(
        context_length=context_length(info),
        max_num_seqs=info.max_num_seqs,
        max_num_batched_tokens=info.max_num_batched_tokens,
        cache_group=cache_group,
        block_tokens=info.groups[cache_group].block_tokens,
        num_kv_blocks=min(engine.gauge(metrics.BLOCKS)),
        kv_event_sources=tuple(engine.kv_event_sources),
        sampling_defaults=dict(bundle.defaults.sampling),
        chat_template=bundle.template.source if bundle.template else None,
        tool_call_parser=bundle.tool_format if bundle.tokenizer else None,
        reasoning_parser=bundle.reasoning_format if bundle.tokenizer else None,
    )
