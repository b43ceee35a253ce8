"""The check behind /health_generate, which has the engine produce a token, or else an embedding."""

import asyncio
import contextlib

from atomlike.errors import EngineError, RequestError
from atomlike.frontend.embedding_input import EmbeddingInputs, EmbeddingOptions
from atomlike.frontend.input_processor import InputProcessor
from atomlike.frontend.serving_llm import ServingLLM
from atomlike.protocol.sampling import SamplingParams

_WAIT_SECONDS = 5.0


class GenerationCheck:
    """Callers share the one request that is under way, so however many there are, they cost one sequence."""

    def __init__(self, llm: ServingLLM) -> None:
        self._llm = llm
        inputs = InputProcessor(llm.bundle, llm.info)
        if llm.info.has_lm_head:
            self._request = inputs.process_prompt([0], SamplingParams(max_tokens=1, temperature=0), {})
        else:
            self._request = EmbeddingInputs(inputs, EmbeddingOptions(), "prompt").process_one([0])
        self._running: asyncio.Task[str | None] | None = None

    async def run(self) -> None:
        """Raise `EngineError` if the token fails. If it is still in a long queue, /health's rules decide."""
        await self._llm.check_health()
        if self._running is None or self._running.done():
            self._running = asyncio.create_task(self._generate())
        done, _ = await asyncio.wait([self._running], timeout=_WAIT_SECONDS)
        if done and (problem := done.pop().result()):
            raise EngineError(problem)
        await self._llm.check_health()

    async def _generate(self) -> str | None:
        try:
            with contextlib.closing(self._llm.open_account()) as account:
                processor = await self._llm.submit(self._request, account, limited=False)
                with contextlib.closing(processor):
                    while await processor.get():
                        pass
        except (EngineError, RequestError) as error:
            return str(error)
        return None
