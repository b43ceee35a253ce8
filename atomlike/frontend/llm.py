"""The Python API."""

import asyncio
import threading
import weakref
from collections.abc import AsyncGenerator, Callable, Coroutine, Mapping, Sequence
from functools import partial
from numbers import Integral
from os import PathLike
from typing import Any, Self, TypedDict, TypeVar, Unpack, get_args

from atomlike import envs
from atomlike.config import make_config
from atomlike.errors import EngineError, RequestError
from atomlike.frontend.engine_client import EngineClient
from atomlike.frontend.input_processor import ChatInput, InputProcessor, ProcessedRequest
from atomlike.frontend.output_processor import OutputProcessor, all_or_none
from atomlike.frontend.outputs import Output, Update, fold, merge
from atomlike.frontend.startup import start_engine
from atomlike.protocol.sampling import SamplingParams
from atomlike.protocol.token_ids import unpack_ids
from atomlike.text.formats import choose_reasoning_format, choose_tool_format
from atomlike.text.grammar import Constraint, ConstraintKind, only_constraint

T = TypeVar("T")
Prompt = str | Sequence[int]
Messages = Sequence[Mapping[str, Any]]


class StructureOptions(TypedDict, total=False):
    """At most one of these binds the answer."""

    json_schema: Mapping[str, Any]
    regex: str
    choice: Sequence[str]


class ChatOptions(StructureOptions, total=False):
    tools: Sequence[Mapping[str, Any]]
    tool_choice: str | Mapping[str, Any]
    parallel_tool_calls: bool
    add_generation_prompt: bool
    continue_final_message: bool
    chat_template_kwargs: Mapping[str, Any]


class AsyncLLM:
    """An engine in a process of its own. Keywords mirror the flags of `atomlike serve`."""

    def __init__(
        self,
        model: str | PathLike[str],
        *,
        tool_call_parser: str = "auto",
        reasoning_parser: str = "auto",
        **settings: Any,
    ) -> None:
        self._config = make_config(model=model, **settings)
        choose_tool_format(tool_call_parser)
        choose_reasoning_format(reasoning_parser)
        self._load_inputs = partial(InputProcessor, self._config, tool_call_parser, reasoning_parser)
        self._running: tuple[EngineClient, InputProcessor] | None = None

    async def __aenter__(self) -> Self:
        if self._running is None:
            envs.check()
            engine, inputs = await start_engine(self._config, self._load_inputs)
            inputs.vocab_size, inputs.max_model_len = engine.info.vocab_size, engine.info.max_model_len
            self._running = engine, inputs
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        running, self._running = self._running, None
        if running is not None:
            await running[0].close()

    def generate(
        self, prompt: Prompt, params: SamplingParams | None = None, **structure: Unpack[StructureOptions]
    ) -> AsyncGenerator[Output, None]:
        """What is new in each choice, as it comes. Closing the iterator aborts the unfinished choices."""
        return self._stream(
            partial(self._process_prompt, prompt, params, structure), slow=isinstance(prompt, str)
        )

    def chat(
        self, messages: Messages, params: SamplingParams | None = None, **options: Unpack[ChatOptions]
    ) -> AsyncGenerator[Output, None]:
        """As `generate`, through the chat template, with reasoning and tool calls parsed out."""
        return self._stream(partial(self._process_chat, messages, params, options), slow=True)

    def _parts(self) -> tuple[EngineClient, InputProcessor]:
        if self._running is None:
            raise EngineError(
                "the engine is not running: it has been closed, or `async with` has not started it"
            )
        return self._running

    def _process_prompt(
        self, prompt: Prompt, params: SamplingParams | None, structure: Mapping[str, Any]
    ) -> ProcessedRequest:
        _, inputs = self._parts()
        if unknown := structure.keys() - StructureOptions.__annotations__.keys():
            raise TypeError(f"unexpected keyword argument {unknown.pop()!r}")
        if isinstance(prompt, bytes | bytearray):
            raise RequestError("prompt", "must be a string or a list of token ids")
        packed = inputs.encode(prompt, "prompt") if isinstance(prompt, str) else inputs.pack(prompt, "prompt")
        return inputs.processed(packed, params or SamplingParams(), _constraint(structure))

    def _process_chat(
        self, messages: Messages, params: SamplingParams | None, options: Mapping[str, Any]
    ) -> ProcessedRequest:
        _, inputs = self._parts()
        others = {
            name: value for name, value in options.items() if name not in StructureOptions.__annotations__
        }
        conversation = ChatInput(messages=messages, **others)
        prompt = inputs.encode_chat(conversation)
        return inputs.processed(prompt, params or SamplingParams(), _constraint(options), conversation)

    async def _stream(
        self, process: Callable[[], ProcessedRequest], *, slow: bool
    ) -> AsyncGenerator[Output, None]:
        processed = await asyncio.to_thread(process) if slow else process()
        engine, inputs = self._parts()
        processor = await OutputProcessor.start(engine, inputs.tokenizer, processed)
        begun: set[int] = set()
        try:
            while updates := await processor.get():
                for update in updates:
                    yield _output(update, processed, processor, first=update.index not in begun)
                    begun.add(update.index)
        finally:
            processor.close()

    async def _complete(self, batch: list[ProcessedRequest]) -> list[Output]:
        engine, inputs = self._parts()

        async def one(processed: ProcessedRequest) -> list[Output]:
            processor = await OutputProcessor.start(engine, inputs.tokenizer, processed, limited=False)
            choices: list[list[Update]] = [[] for _ in range(processed.request.params.n)]
            try:
                while updates := await processor.get():
                    for update in updates:
                        choices[update.index].append(update)
            finally:
                processor.close()
            return [_output(merge(updates), processed, processor, first=True) for updates in choices]

        return [
            output
            for outputs in await all_or_none([one(processed) for processed in batch])
            for output in outputs
        ]


class LLM:
    """`AsyncLLM` for code that is not async. It works inside a running event loop too, as in a notebook."""

    def __init__(self, model: str | PathLike[str], **settings: Any) -> None:
        self._llm = AsyncLLM(model, **settings)
        self._loop = asyncio.new_event_loop()
        thread = threading.Thread(target=_run_loop, args=(self._loop,), name="atomlike", daemon=True)
        thread.start()
        self._finalize = weakref.finalize(self, _shut_down, self._llm, self._loop, thread)
        try:
            self._wait(self._llm.__aenter__())
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._finalize()

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        params: SamplingParams | Sequence[SamplingParams] | None = None,
        **structure: Unpack[StructureOptions],
    ) -> list[Output]:
        """The `n` choices of each prompt, in order. `params` is for all the prompts, or has one for each."""
        lone = isinstance(prompts, str) or (len(prompts) > 0 and isinstance(prompts[0], Integral))
        return self._run(self._llm._process_prompt, [prompts] if lone else prompts, params, structure)

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        params: SamplingParams | Sequence[SamplingParams] | None = None,
        **options: Unpack[ChatOptions],
    ) -> list[Output]:
        """As `generate`, for one conversation or a list of them."""
        several = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        return self._run(self._llm._process_chat, messages if several else [messages], params, options)

    def _run(
        self, process: Callable[..., ProcessedRequest], inputs: Sequence[Any], params: Any, options: Any
    ) -> list[Output]:
        self._llm._parts()
        each = params if isinstance(params, Sequence) else [params] * len(inputs)
        if len(each) != len(inputs):
            raise RequestError("params", f"has {len(each)} entries for {len(inputs)} prompts")
        batch = [process(given, settings, options) for given, settings in zip(inputs, each, strict=True)]
        return self._wait(self._llm._complete(batch))

    def _wait(self, work: Coroutine[Any, Any, T]) -> T:
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # Ctrl-C aborts the requests


def _run_loop(loop: asyncio.AbstractEventLoop) -> None:
    with asyncio.Runner(loop_factory=lambda: loop):  # leaving it ends whatever is still running
        loop.run_forever()


def _shut_down(llm: AsyncLLM, loop: asyncio.AbstractEventLoop, thread: threading.Thread) -> None:
    closing = asyncio.run_coroutine_threadsafe(llm.close(), loop)
    closing.add_done_callback(lambda _: loop.call_soon_threadsafe(loop.stop))
    if thread is not threading.current_thread():  # the garbage collector may call this from any thread
        thread.join()


def _constraint(options: Mapping[str, Any]) -> Constraint | None:
    kinds = get_args(ConstraintKind)
    return only_constraint([Constraint(kind, options.get(kind), kind) for kind in kinds])


def _output(
    update: Update, processed: ProcessedRequest, processor: OutputProcessor, *, first: bool
) -> Output:
    text, reasoning, tool_calls = fold(update, processed.layout)
    return Output(
        index=update.index,
        text=text,
        token_ids=update.token_ids,
        finish_reason=update.finish_reason,
        logprobs=update.logprobs,
        prompt_logprobs=update.prompt_logprobs,
        prompt_token_ids=unpack_ids(processed.request.prompt).tolist() if first else None,
        cached_tokens=processor.cached_tokens or 0,
        reasoning=reasoning,
        tool_calls=tool_calls,
    )
