"""`LLM`, the blocking Python API. It runs an `AsyncLLM` on an event loop in a background thread."""

import asyncio
import threading
import weakref
from collections.abc import Callable, Collection, Coroutine, Sequence
from numbers import Integral
from os import PathLike
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack

from atomlike.errors import RequestError
from atomlike.frontend.async_llm import (
    AsyncLLM,
    ChatOptions,
    EmbedOptions,
    Messages,
    Prompt,
    StructureOptions,
)
from atomlike.frontend.batches import naming_prompt
from atomlike.frontend.outputs import EmbeddingOutput, Output, WholeChoice
from atomlike.frontend.tasks import all_or_none
from atomlike.frontend.worker_control import NewWeights
from atomlike.protocol.sampling import SamplingParams

if TYPE_CHECKING:
    from atomlike.frontend.input_processor import InputProcessor, ProcessedRequest

T = TypeVar("T")


class _BatchLLM(AsyncLLM):
    """Also runs a whole batch, of which every request is checked before any is submitted."""

    @property
    def inputs(self) -> "InputProcessor":
        return self._parts.inputs

    async def complete(self, batch: list["ProcessedRequest"]) -> list[Output]:
        async def complete_one(index: int) -> list[Output]:
            with naming_prompt(index, len(batch)):
                return await self._complete_one(batch[index])

        results = await all_or_none([complete_one(index) for index in range(len(batch))])
        return [output for outputs in results for output in outputs]

    async def _complete_one(self, processed: "ProcessedRequest") -> list[Output]:
        # A batch may pass the limits on the queue and on output, which exist to protect a server.
        processor = await self._submit(processed, None, limited=False)
        choices = [WholeChoice() for _ in range(processed.request.params.n)]
        try:
            while updates := await processor.get():
                for update in updates:
                    choices[update.index].add(update)
        finally:
            processor.close()
        return [processor.make_output(choice.whole(), first=True) for choice in choices]


class LLM:
    """An engine for code that is not async. It also works inside a running event loop, as in a notebook."""

    def __init__(self, model: str | PathLike[str], **settings: Any) -> None:
        self._llm = _BatchLLM(model, **settings)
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
        """Return the `n` choices of each prompt, in order. `params` may be a list with one per prompt."""
        single = isinstance(prompts, str) or (len(prompts) > 0 and isinstance(prompts[0], Integral))
        return self._run(self._llm.inputs.process_prompt, [prompts] if single else prompts, params, structure)

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        params: SamplingParams | Sequence[SamplingParams] | None = None,
        **options: Unpack[ChatOptions],
    ) -> list[Output]:
        """Like `generate`, for one conversation or a list of them."""
        several = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        return self._run(self._llm.inputs.process_chat, messages if several else [messages], params, options)

    def embed(
        self, prompts: Prompt | Sequence[Prompt], **options: Unpack[EmbedOptions]
    ) -> list[EmbeddingOutput]:
        """Return an embedding of each prompt, in order."""
        return self._wait(self._llm.embed(prompts, **options))

    def reset_prefix_cache(self) -> bool:
        """Forget every cached prefix. As in vLLM, this returns True."""
        return self._wait(self._llm.reset_prefix_cache())

    def update_weights(self, weights: NewWeights) -> None:
        """Load a folder's or a hub id's weights, or some named tensors, in place of the current ones."""
        self._wait(self._llm.update_weights(weights))

    def sleep(self, level: int = 1) -> None:
        """Free the KV cache and the device's memory. Level 1 keeps the weights on the host; 2 drops them."""
        self._wait(self._llm.sleep(level))

    def wake_up(self, tags: Collection[str] | None = None) -> None:
        """Undo `sleep`. With `tags`, take back only the memory of the "weights" or of the "kv_cache"."""
        self._wait(self._llm.wake_up(tags))

    def is_sleeping(self) -> bool:
        return self._wait(self._llm.is_sleeping())

    def _run(
        self, process: Callable[..., "ProcessedRequest"], inputs: Sequence[Any], params: Any, options: Any
    ) -> list[Output]:
        each = params if isinstance(params, Sequence) else [params] * len(inputs)
        if len(each) != len(inputs):
            raise RequestError("params", f"has {len(each)} entries for {len(inputs)} prompts")
        batch = []
        for index, (given, settings) in enumerate(zip(inputs, each, strict=True)):
            with naming_prompt(index, len(inputs)):
                batch.append(process(given, settings, options))
        return self._wait(self._llm.complete(batch))

    def _wait(self, work: Coroutine[Any, Any, T]) -> T:
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # If Ctrl-C has interrupted the wait, this aborts the requests.


def _run_loop(loop: asyncio.AbstractEventLoop) -> None:
    with asyncio.Runner(loop_factory=lambda: loop):  # On exit it cancels the remaining tasks.
        loop.run_forever()


def _shut_down(llm: AsyncLLM, loop: asyncio.AbstractEventLoop, thread: threading.Thread) -> None:
    closing = asyncio.run_coroutine_threadsafe(llm.close(), loop)
    closing.add_done_callback(lambda _: loop.call_soon_threadsafe(loop.stop))
    if thread is not threading.current_thread():  # The garbage collector may call this on any thread.
        thread.join()
