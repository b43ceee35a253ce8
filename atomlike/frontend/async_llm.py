"""`AsyncLLM`, the asynchronous Python API. `LLM` and the server are both built on it.

The engine's process takes longest to start, so nothing slow may be imported before it is launched. The
modules that need the tokenizer's libraries are imported in `_load_bundle`, while the engine loads.
"""

import asyncio
import logging
import weakref
from collections.abc import AsyncGenerator, Callable, Collection, Iterator, Mapping, Sequence
from contextlib import aclosing, closing, contextmanager
from dataclasses import dataclass
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal, Self, TypedDict, Unpack

from atomlike import envs
from atomlike.config import make_config, pin_revisions
from atomlike.errors import ConfigError, EngineError, RequestError
from atomlike.frontend.call_arguments import Prompt, either, read_prompt
from atomlike.frontend.completion_output import CompletionOutput
from atomlike.frontend.description import EngineDescription, describe_engine
from atomlike.frontend.engine_client import EngineClient
from atomlike.frontend.output_budget import OutputAccount, check_output_size, token_bytes
from atomlike.frontend.outputs import EmbeddingOutput, Output
from atomlike.frontend.startup import start_engine
from atomlike.frontend.tasks import all_or_none
from atomlike.frontend.worker_control import Mode, NewWeights
from atomlike.protocol import metrics
from atomlike.protocol.sampling import SamplingParams
from atomlike.protocol.token_ids import count_ids
from atomlike.text.formats import choose_reasoning_format, choose_tool_format

if TYPE_CHECKING:
    from atomlike.frontend.embedding_input import EmbeddingInputs
    from atomlike.frontend.input_processor import InputProcessor, ProcessedRequest
    from atomlike.frontend.output_processor import OutputProcessor
    from atomlike.frontend.tokenizer_bundle import TokenizerBundle

Messages = Sequence[Mapping[str, Any]]

logger = logging.getLogger(__name__)


class StructureOptions(TypedDict, total=False):
    """The keywords for structured output. A call may have at most one of them."""

    json_schema: Mapping[str, Any]
    regex: str
    grammar: str
    choice: Sequence[str]


class ChatOptions(StructureOptions, total=False):
    tools: Sequence[Mapping[str, Any]]
    tool_choice: str | Mapping[str, Any]
    parallel_tool_calls: bool
    add_generation_prompt: bool
    continue_final_message: bool
    chat_template_kwargs: Mapping[str, Any]


class EmbedOptions(TypedDict, total=False):
    dimensions: int | None
    normalize: bool | None
    truncate_prompt_tokens: int | None
    truncation_side: Literal["left", "right"]
    add_special_tokens: bool


@dataclass(frozen=True)
class _Started:
    """The parts that exist only while the engine runs."""

    engine: EngineClient
    bundle: "TokenizerBundle"
    inputs: "InputProcessor"


@dataclass
class _AbortHandle:
    """Lets `abort` reach a request, even one that has not been read, tokenized or submitted yet."""

    aborted: bool = False
    processor: "OutputProcessor | None" = None


class AsyncLLM:
    """An engine in a process of its own, started by `async with`. Keywords mirror the `serve` flags."""

    def __init__(
        self,
        model: str | PathLike[str],
        *,
        tool_call_parser: str = "auto",
        reasoning_parser: str = "auto",
        **settings: Any,
    ) -> None:
        for name in sorted(settings.keys() & set(SamplingParams.__struct_fields__) - {"seed"}):
            raise ConfigError(f"{name!r} is set for each request, with SamplingParams({name}=...)")
        self._config = make_config(model=model, **settings)
        # Refuse an unknown parser name now, and not after the model has loaded.
        choose_tool_format(tool_call_parser)
        choose_reasoning_format(reasoning_parser)
        self._parsers = tool_call_parser, reasoning_parser
        self._started: _Started | None = None
        # Each stream owns its handle, so one that is dropped before it is read gives its id back.
        self._handles: weakref.WeakValueDictionary[str, _AbortHandle] = weakref.WeakValueDictionary()

    async def __aenter__(self) -> Self:
        if self._started is None:
            envs.check()
            if (length := self._config.forced_acceptance_length) is not None:
                logger.warning(
                    "acceptance is forced to %g tokens a step, so the generated text is meaningless; "
                    "use this engine only to measure speed",
                    length,
                )
            self._config = await asyncio.to_thread(pin_revisions, self._config)
            engine, bundle = await start_engine(self._config, self._load_bundle)
            from atomlike.frontend.input_processor import InputProcessor

            self._started = _Started(engine, bundle, InputProcessor(bundle, engine.info))
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Stop the engine. Streams that are still open raise `EngineError`."""
        started, self._started = self._started, None
        if started is not None:
            await started.engine.close()

    def generate(
        self,
        prompt: Prompt,
        params: SamplingParams | None = None,
        *,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        cache_salt: str | None = None,
        kv_transfer_params: dict[str, Any] | None = None,
        data_parallel_rank: int | None = None,
        allow_reasoning: bool = False,
        **structure: Unpack[StructureOptions],
    ) -> AsyncGenerator[Output, None]:
        """Yield what is new in each choice, as it is generated.

        The request starts when the iterator is first awaited, and closing the iterator aborts it.

        `request_id` names the request for `abort`, and must differ from those of other open streams.
        Requests with different values of `cache_salt` share no cached blocks. For prefill/decode
        disaggregation, `kv_transfer_params` is `{"do_remote_decode": True}` on the prefill engine. Its last
        `Output` then has the `kv_transfer_params` to give to the decode engine. `data_parallel_rank`
        names the replica that must run the request. `allow_reasoning` is for a prompt that a chat template
        has rendered: as in `chat`, the model may then reason before its structured output.

        `sampling_params` is vLLM's name for `params`. With it, each `Output.outputs` has every choice so far.
        """
        params = either(params, sampling_params)

        def process() -> "ProcessedRequest":
            content, _, salt = read_prompt(prompt, cache_salt)
            return self._parts.inputs.process_prompt(
                content,
                params,
                structure,
                is_chat=allow_reasoning,
                cache_salt=salt,
                kv_transfer_params=kv_transfer_params,
                data_parallel_rank=data_parallel_rank,
            )

        text = prompt.get("prompt") if isinstance(prompt, Mapping) else prompt
        text = text if isinstance(text, str) else None
        stream = self._stream(process, request_id, self._new_handle(request_id), text, in_thread=bool(text))
        return _cumulative(stream, sampling_params.n) if sampling_params else stream

    def chat(
        self,
        messages: Messages,
        params: SamplingParams | None = None,
        *,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        cache_salt: str | None = None,
        kv_transfer_params: dict[str, Any] | None = None,
        data_parallel_rank: int | None = None,
        **options: Unpack[ChatOptions],
    ) -> AsyncGenerator[Output, None]:
        """Like `generate`, but apply the chat template, and parse out reasoning and tool calls."""
        params = either(params, sampling_params)

        def process() -> "ProcessedRequest":
            return self._parts.inputs.process_chat(
                messages,
                params,
                options,
                cache_salt=cache_salt,
                kv_transfer_params=kv_transfer_params,
                data_parallel_rank=data_parallel_rank,
            )

        stream = self._stream(process, request_id, self._new_handle(request_id), None, in_thread=True)
        return _cumulative(stream, sampling_params.n) if sampling_params else stream

    async def embed(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        cache_salt: str | None = None,
        data_parallel_rank: int | None = None,
        **options: Unpack[EmbedOptions],
    ) -> list[EmbeddingOutput]:
        """Return an embedding of each prompt, in order. Cancelling the call aborts them."""
        process = self._embedding_inputs(options).process
        batch = await asyncio.to_thread(process, prompts, cache_salt, data_parallel_rank)
        # Only the first prompt can find the queue full, so a batch is admitted or refused as a whole.
        return await all_or_none([self._embed_one(processed, i == 0) for i, processed in enumerate(batch)])

    async def abort(self, request_id: str) -> None:
        """End a request's unfinished choices with the finish reason "abort". An unknown id is ignored."""
        if handle := self._handles.get(request_id):
            handle.aborted = True
            if handle.processor:
                handle.processor.close()

    async def release_ticket(self, kv_transfer_params: Mapping[str, Any]) -> None:
        """Tell the prefill engine that made a ticket to free its KV, because no decode will fetch it."""
        from atomlike.kv_transfer.pd import ticket

        await ticket.release(ticket.read(kv_transfer_params))

    async def reset_prefix_cache(self) -> bool:
        """Forget every cached prefix. Requests that are running go on. As in vLLM, this returns True."""
        await self._parts.engine.reset_prefix_cache()
        return True

    async def update_weights(self, weights: NewWeights, *, mode: Mode = "wait") -> None:
        """Replace the weights with those of a folder or a hub id, or replace some or all with named tensors.

        Open requests first finish on the old weights, or are aborted if `mode` says so. Later requests wait
        for the new weights. After a `RequestError` the old weights remain. After an `EngineError` the engine
        serves nothing until an update succeeds.
        """
        await self._parts.engine.workers.update_weights(weights, mode)

    async def sleep(self, level: int = 1, *, mode: Mode = "wait") -> None:
        """Free the KV cache and the device's memory. Level 1 keeps the weights on the host; 2 drops them."""
        await self._parts.engine.workers.sleep(level, mode)

    async def wake_up(self, tags: Collection[str] | None = None) -> None:
        """Undo `sleep`. With `tags`, take back only the memory of the "weights" or of the "kv_cache"."""
        await self._parts.engine.workers.wake_up(tags)

    async def is_sleeping(self) -> bool:
        return self._parts.engine.workers.is_asleep

    async def check_health(self) -> None:
        """Raise `EngineError` if the engine has stopped or is hung. A busy or idle engine is healthy."""
        if problem := self._parts.engine.health():
            raise EngineError(problem)

    async def drain(self, seconds: float) -> None:
        """Refuse new requests for good, and give open requests and held KV that long to finish."""
        await self._parts.engine.drain(seconds)

    async def wait_dead(self) -> str:
        """Wait until the engine has stopped, and return the cause."""
        return await self._parts.engine.wait_dead()

    def describe(self) -> EngineDescription:
        """Return what stays the same while the engine runs: its limits, its formats and its KV events."""
        return describe_engine(self._parts.engine, self._parts.bundle)

    def kv_blocks_used(self) -> list[int]:
        """Return how many KV blocks requests and transfers hold on each replica. This never waits."""
        return self._parts.engine.gauge(metrics.BLOCKS_USED)

    def metrics(self) -> str:
        """Return the metrics in Prometheus's text format. This never waits for a step of the engine."""
        return self._parts.engine.metrics()

    @property
    def _parts(self) -> _Started:
        if self._started is None:
            raise EngineError(
                "the engine is not running: it has been closed, or `async with` has not started it"
            )
        return self._started

    def _load_bundle(self) -> "TokenizerBundle":
        """This runs in a thread while the engine loads."""
        import atomlike.frontend.output_processor  # noqa: F401  # It imports the input processor too.
        from atomlike.frontend.tokenizer_bundle import load_bundle

        return load_bundle(self._config, *self._parsers)

    async def _submit(
        self, processed: "ProcessedRequest", account: OutputAccount | None, *, limited: bool = True
    ) -> "OutputProcessor":
        """Give a request to the engine. The caller must close the result."""
        from atomlike.frontend.output_processor import OutputProcessor

        parts = self._parts
        collector = await parts.engine.submit(
            processed.request, limited, account, processed.data_parallel_rank
        )
        try:
            eos_token_ids = parts.engine.info.eos_token_ids
            processor = OutputProcessor(processed, collector, parts.bundle.tokenizer, eos_token_ids)
            await processor.replay()
        except BaseException:
            collector.abort()
            raise
        return processor

    def _embedding_inputs(self, options: EmbedOptions) -> "EmbeddingInputs":
        from atomlike.frontend.embedding_input import EmbeddingInputs, EmbeddingOptions

        return EmbeddingInputs(self._parts.inputs, EmbeddingOptions(**options), "prompt")

    async def _embed_one(self, processed: "ProcessedRequest", limited: bool) -> EmbeddingOutput:
        with closing(await self._submit(processed, None, limited=limited)) as processor:
            return await processor.get_embedding()

    async def _stream(
        self,
        process: Callable[[], "ProcessedRequest"],
        request_id: str | None,
        handle: _AbortHandle,
        prompt_text: str | None,
        *,
        in_thread: bool,
    ) -> AsyncGenerator[Output, None]:
        with (
            self._register(request_id, handle),
            closing(OutputAccount(self._parts.engine.output_budget)) as account,
        ):
            processed = await asyncio.to_thread(process) if in_thread else process()
            if (alternatives := processed.request.params.prompt_logprobs) is not None:
                nbytes = count_ids(processed.request.prompt) * token_bytes(alternatives)
                check_output_size("prompt_logprobs", nbytes, "ask for fewer, or use a shorter prompt")
                account.reserve(nbytes)
            processor = handle.processor = await self._submit(processed, account)
            try:
                if handle.aborted:
                    processor.close()
                begun: set[int] = set()
                while updates := await processor.get():
                    for update in updates:
                        output = processor.make_output(update, first=update.index not in begun)
                        begun.add(update.index)
                        output.request_id, output.prompt = request_id, prompt_text
                        if update is updates[-1]:
                            # The ticket arrives with the request's last delta. Until then this is None.
                            output.kv_transfer_params = processor.kv_transfer_params
                        yield output
            finally:
                processor.close()

    def _new_handle(self, request_id: str | None) -> _AbortHandle:
        """If the id is not valid or not free, the stream says so when it is first read."""
        handle = _AbortHandle()
        if isinstance(request_id, str):
            self._handles.setdefault(request_id, handle)
        return handle

    @contextmanager
    def _register(self, request_id: str | None, handle: _AbortHandle) -> Iterator[None]:
        if request_id is None:
            yield
            return
        if not isinstance(request_id, str):
            raise RequestError("request_id", f"must be a string, not {type(request_id).__name__}")
        if self._handles.setdefault(request_id, handle) is not handle:
            raise RequestError("request_id", f"{request_id!r} belongs to a stream that is still open")
        try:
            yield
        finally:
            del self._handles[request_id]


async def _cumulative(stream: AsyncGenerator[Output, None], n: int) -> AsyncGenerator[Output, None]:
    """Put all that the request has so far in each `outputs`, since vLLM's callers keep only the last."""
    choices: dict[int, CompletionOutput] = {}
    prompt_token_ids = None
    async with aclosing(stream):
        async for output in stream:
            [new], index = output.outputs, output.index
            choices[index] = choices[index].followed_by(new) if index in choices else new
            output.outputs = [choices[each] for each in sorted(choices)]
            output.finished = sum(choice.finished() for choice in output.outputs) == n
            output.prompt_token_ids = prompt_token_ids = output.prompt_token_ids or prompt_token_ids
            yield output
