"""`LLM`, the blocking Python API. It runs an `AsyncLLM` on an event loop in a background thread."""

import asyncio
import threading
import weakref
from collections.abc import Callable, Collection, Coroutine, Sequence
from functools import partial
from os import PathLike
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack

from atomlike.errors import EngineError, RequestError
from atomlike.frontend.async_llm import (
    AsyncLLM,
    ChatOptions,
    EmbedOptions,
    Messages,
    StructureOptions,
)
from atomlike.frontend.batches import naming_prompt
from atomlike.frontend.call_arguments import Prompt, as_batch, either, read_prompt
from atomlike.frontend.outputs import EmbeddingOutput, Output, WholeChoice
from atomlike.frontend.progress import Advance, batch_progress
from atomlike.frontend.staged_tensors import stage_tensors
from atomlike.frontend.tasks import all_or_none
from atomlike.frontend.worker_control import NewWeights, WorkerControl
from atomlike.protocol.sampling import SamplingParams

if TYPE_CHECKING:
    from atomlike.frontend.input_processor import InputProcessor, ProcessedRequest

T = TypeVar("T")
Params = SamplingParams | Sequence[SamplingParams] | None


class _BatchLLM(AsyncLLM):
    """Also runs a whole batch, of which every request is checked before any is submitted."""

    @property
    def inputs(self) -> "InputProcessor":
        return self._parts.inputs

    @property
    def workers(self) -> WorkerControl:
        return self._parts.engine.workers

    async def complete(self, batch: list["ProcessedRequest"], advance: Advance) -> list[list[Output]]:
        async def complete_one(index: int) -> list[Output]:
            with naming_prompt(index, len(batch)):
                return await self._complete_one(batch[index], advance)

        return await all_or_none([complete_one(index) for index in range(len(batch))])

    async def embed_all(self, batch: list["ProcessedRequest"], advance: Advance) -> list[EmbeddingOutput]:
        async def embed_one(processed: "ProcessedRequest") -> EmbeddingOutput:
            output = await self._embed_one(processed, limited=False)
            advance(1, len(output.prompt_token_ids))
            return output

        return await all_or_none([embed_one(processed) for processed in batch])

    async def _complete_one(self, processed: "ProcessedRequest", advance: Advance) -> list[Output]:
        # A batch may pass the limits on the queue and on output, which exist to protect a server.
        processor = await self._submit(processed, None, limited=False)
        choices = [WholeChoice() for _ in range(processed.request.params.n)]
        try:
            while updates := await processor.get():
                for update in updates:
                    choices[update.index].add(update)
        finally:
            processor.close()
        outputs = [processor.make_output(choice.whole(), first=True) for choice in choices]
        advance(1, sum(len(output.token_ids) for output in outputs))
        return outputs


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
        params: Params = None,
        *,
        sampling_params: Params = None,
        use_tqdm: bool | None = None,
        **structure: Unpack[StructureOptions],
    ) -> list[Output]:
        """Return the `n` choices of each prompt, in order. `params` may be a list with one per prompt.

        `sampling_params` is vLLM's name for `params`. With it, the result has one `Output` for each prompt,
        whose `outputs` are its choices. `use_tqdm` turns the progress bar on or off.
        """

        def process(prompt: Prompt, settings: SamplingParams | None) -> "ProcessedRequest":
            content, _, salt = read_prompt(prompt)
            return self._llm.inputs.process_prompt(content, settings, structure, cache_salt=salt)

        batch = as_batch(prompts)
        results = self._run(process, batch, either(params, sampling_params), use_tqdm)
        for prompt, choices in zip(batch, results, strict=True):
            text = read_prompt(prompt).text
            for choice in choices:
                choice.prompt = text
        return _arranged(results, by_prompt=sampling_params is not None)

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        params: Params = None,
        *,
        sampling_params: Params = None,
        use_tqdm: bool | None = None,
        **options: Unpack[ChatOptions],
    ) -> list[Output]:
        """Like `generate`, for one conversation or a list of them."""
        several = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        process = partial(self._llm.inputs.process_chat, options=options)
        results = self._run(
            process, messages if several else [messages], either(params, sampling_params), use_tqdm
        )
        return _arranged(results, by_prompt=sampling_params is not None)

    def embed(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        use_tqdm: bool | None = None,
        **options: Unpack[EmbedOptions],
    ) -> list[EmbeddingOutput]:
        """Return an embedding of each prompt, in order."""
        batch = self._llm._embedding_inputs(options).process(prompts)
        with batch_progress(len(batch), use_tqdm) as advance:
            return self._wait(self._llm.embed_all(batch, advance))

    def reset_prefix_cache(self) -> bool:
        """Forget every cached prefix. As in vLLM, this returns True."""
        return self._wait(self._llm.reset_prefix_cache())

    def update_weights(self, weights: NewWeights) -> None:
        """Load a folder's or a hub id's weights, or some named tensors, in place of the current ones."""
        if isinstance(weights, str | PathLike):
            self._wait(self._llm.update_weights(weights))
            return
        # The tensors are read on this thread, which has the trainer's device and stream, and gets Ctrl-C.
        workers = self._llm.workers
        with workers.staging.new_file() as path:
            command = stage_tensors(weights, path)
        self._wait(workers.update_weights(command, "wait"))

    def sleep(self, level: int = 1) -> None:
        """Free the KV cache and the device's memory. Level 1 keeps the weights on the host; 2 drops them."""
        self._wait(self._llm.sleep(level))

    def wake_up(self, tags: Collection[str] | None = None) -> None:
        """Undo `sleep`. With `tags`, take back only the memory of the "weights" or of the "kv_cache"."""
        self._wait(self._llm.wake_up(tags))

    def is_sleeping(self) -> bool:
        return self._wait(self._llm.is_sleeping())

    def _run(
        self, process: Callable[..., "ProcessedRequest"], inputs: Sequence[Any], params: Params, show: object
    ) -> list[list[Output]]:
        each = params if isinstance(params, Sequence) else [params] * len(inputs)
        if len(each) != len(inputs):
            raise RequestError("params", f"has {len(each)} entries for {len(inputs)} prompts")
        batch = []
        for index, (given, settings) in enumerate(zip(inputs, each, strict=True)):
            with naming_prompt(index, len(inputs)):
                batch.append(process(given, settings))
        with batch_progress(len(batch), show) as advance:
            return self._wait(self._llm.complete(batch, advance))

    def _wait(self, work: Coroutine[Any, Any, T]) -> T:
        if not self._finalize.alive:
            work.close()
            raise EngineError("the engine has been closed")
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # If Ctrl-C has interrupted the wait, this aborts the requests.


def _arranged(results: list[list[Output]], by_prompt: bool) -> list[Output]:
    if not by_prompt:
        return [choice for choices in results for choice in choices]
    for choices in results:
        choices[0].outputs = [choice.outputs[0] for choice in choices]
    return [choices[0] for choices in results]


def _run_loop(loop: asyncio.AbstractEventLoop) -> None:
    with asyncio.Runner(loop_factory=lambda: loop):  # On exit it cancels the remaining tasks.
        loop.run_forever()


def _shut_down(llm: AsyncLLM, loop: asyncio.AbstractEventLoop, thread: threading.Thread) -> None:
    closing = asyncio.run_coroutine_threadsafe(llm.close(), loop)
    closing.add_done_callback(lambda _: loop.call_soon_threadsafe(loop.stop))
    if thread is not threading.current_thread():  # The garbage collector may call this on any thread.
        thread.join()
