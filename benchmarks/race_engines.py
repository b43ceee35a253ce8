"""The two sides of the race. Each generates greedy tokens from prompts of token ids, and times itself."""

import json
import secrets
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from atomlike import machine


class Times(NamedTuple):
    """When a run began, when its first token was there, and when it ended."""

    start: float
    first: float
    end: float


@dataclass(frozen=True)
class Server:
    """A running `atomlike serve`, which is timed over streamed HTTP."""

    url: str

    def info(self) -> dict[str, Any]:
        with self._open("/server_info") as reply:
            return json.load(reply)

    def generate(self, prompts: list[list[int]], new: int) -> Times:
        with ThreadPoolExecutor(len(prompts)) as pool:
            start = time.perf_counter()
            first = min(pool.map(lambda prompt: self._stream(prompt, new), prompts))
            return Times(start, first, time.perf_counter())

    def _stream(self, prompt: list[int], new: int) -> float:
        """Streams one completion to its end, and returns when its first token arrived."""
        body: dict[str, Any] = {"prompt": prompt, "max_tokens": new, "temperature": 0, "ignore_eos": True}
        body |= {"stream": True, "stream_options": {"include_usage": True}, "return_token_ids": True}
        # The prompts are seeded, so a server that has raced before would find them in its prefix cache.
        body["cache_salt"] = secrets.token_hex(8)
        first, usage = None, {}
        with self._open("/v1/completions", body) as reply:
            for line in reply:
                if line.startswith(b"data: {"):
                    chunk = json.loads(line[6:])
                    if "error" in chunk:
                        raise SystemExit(f"the server failed: {chunk['error']}")
                    if first is None and any(each.get("token_ids") for each in chunk["choices"]):
                        first = time.perf_counter()
                    usage = chunk.get("usage") or usage
        if first is None or usage.get("completion_tokens") != new:
            raise SystemExit(f"asked for {new} tokens, but the server reports {usage}")
        if cached := (usage.get("prompt_tokens_details") or {}).get("cached_tokens"):
            raise SystemExit(f"the server took {cached} prompt tokens from its prefix cache")
        return first

    def _open(self, path: str, body: dict[str, Any] | None = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, {"Content-Type": "application/json"})
        try:
            return urllib.request.urlopen(request, timeout=600)
        except urllib.error.HTTPError as error:
            raise SystemExit(f"{request.full_url} answered {error.code}: {error.read().decode()}") from None
        except urllib.error.URLError as error:
            raise SystemExit(f"cannot reach {self.url}: {error.reason}") from None


class LlamaCpp:
    """llama.cpp in this process, with as many threads as a server takes by default."""

    def __init__(self, path: Path) -> None:
        import llama_cpp as ll

        self._ll = ll
        # llama.cpp keeps only a pointer to the callback, so the class has to keep it alive.
        LlamaCpp._silence = ll.llama_log_callback(lambda *_: None)
        ll.llama_log_set(LlamaCpp._silence, None)
        ll.llama_backend_init()
        self._model = ll.llama_model_load_from_file(bytes(path), ll.llama_model_default_params())
        if not self._model:
            raise SystemExit(f"llama.cpp cannot load {path}; if the file is damaged, delete it")
        self._vocab_size = ll.llama_vocab_n_tokens(ll.llama_model_get_vocab(self._model))

    def close(self) -> None:
        self._ll.llama_model_free(self._model)

    def generate(self, prompts: list[list[int]], new: int, flash_attention: bool) -> Times:
        ll = self._ll
        params = ll.llama_context_default_params()
        params.n_seq_max = len(prompts)
        params.n_ctx = params.n_batch = len(prompts) * (len(prompts[0]) + new + 256)
        params.n_threads = params.n_threads_batch = machine.usable_cores()
        params.flash_attn_type = int(flash_attention)
        context = ll.llama_init_from_model(self._model, params)
        if not context:
            raise SystemExit("llama.cpp cannot make a context for this work")
        batch = ll.llama_batch_init(params.n_batch, 0, 1)

        def step(rows: list[list[int]], position: int) -> list[int]:
            """Runs each stream's row of tokens, and returns each stream's next token."""
            slot, ends = 0, []
            for stream, row in enumerate(rows):
                for offset, token in enumerate(row):
                    batch.token[slot], batch.pos[slot] = token, position + offset
                    batch.n_seq_id[slot], batch.seq_id[slot][0] = 1, stream
                    batch.logits[slot] = offset == len(row) - 1
                    slot += 1
                ends.append(slot - 1)
            batch.n_tokens = slot
            if status := ll.llama_decode(context, batch):
                raise SystemExit(f"llama_decode failed with {status}")
            logits = (ll.llama_get_logits_ith(context, end) for end in ends)
            return [int(np.ctypeslib.as_array(row, (self._vocab_size,)).argmax()) for row in logits]

        step([prompt[:8] for prompt in prompts], 0)  # This warms the new context up.
        ll.llama_memory_clear(ll.llama_get_memory(context), True)
        start = time.perf_counter()
        tokens = step(prompts, 0)
        first = time.perf_counter()
        for done in range(new - 1):
            tokens = step([[token] for token in tokens], len(prompts[0]) + done)
        end = time.perf_counter()
        ll.llama_batch_free(batch)
        ll.llama_free(context)
        return Times(start, first, end)
