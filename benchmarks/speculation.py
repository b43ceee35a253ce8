"""Decode rate with speculation against without, on one stream. Fails if the tokens differ.

python benchmarks/speculation.py ngram
python benchmarks/speculation.py draft
"""

import argparse
import asyncio
import contextlib
import time
from statistics import median
from typing import Any

from atomlike import AsyncLLM, SamplingParams

SMALL, LARGE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
CODE = '''def merge(left, right):
    """Merge two sorted lists into one sorted list."""
    result = []
    i, j = 0, 0
    while i < len(left) and j < len(right):
        if left[i] <= right[j]:
            result.append(left[i])
            i += 1
        else:
            result.append(right[j])
            j += 1
    result.extend(left[i:])
    result.extend(right[j:])
    return result
'''
EDIT = f"# The original:\n{CODE}\n# The same, with `result` renamed to `merged`:\n"
EDIT += CODE[: CODE.index("result = []")] + "merged = []\n"
TASKS: dict[str, tuple[str, dict[str, Any]]] = {
    "copy and edit": (EDIT, {"temperature": 0}),
    "prose": ("The history of the bicycle begins", {"temperature": 0}),
    "nothing to predict": ("Here is a story.", {"temperature": 1.5, "seed": 1}),
}


async def decode(llm: AsyncLLM, prompt: str, params: SamplingParams) -> tuple[list[int], float]:
    """Return the tokens, and the rate in tokens/s after the first chunk."""
    tokens: list[int] = []
    began, early = 0.0, 0
    async for delta in llm.generate(prompt, params):
        tokens += delta.token_ids
        if not began:
            began, early = time.perf_counter(), len(tokens)
    return tokens, (len(tokens) - early) / (time.perf_counter() - began)


async def one_round(model: str, tokens: int, swap: bool, **speculation: Any) -> dict[str, float]:
    """Return each task's ratio. Each round has new engines, as one process can stay faster than another."""
    async with contextlib.AsyncExitStack() as stack:
        engines = {
            drafts: await stack.enter_async_context(
                AsyncLLM(model, enable_prefix_caching=False, **(speculation if drafts else {}))
            )
            for drafts in (swap, not swap)
        }
        ratios = {}
        for name, (prompt, settings) in TASKS.items():
            params = SamplingParams(max_tokens=tokens, ignore_eos=True, **settings)
            runs = {drafts: await decode(llm, prompt, params) for drafts, llm in engines.items()}
            (wanted, off), (ids, on) = runs[False], runs[True]
            if ids != wanted:
                raise SystemExit(f"{name}: speculation changed the tokens")
            ratios[name] = on / off
        return ratios


async def main(method: str, tokens: int, rounds: int) -> None:
    model, drafter = (LARGE, SMALL) if method == "draft" else (SMALL, None)
    results = [
        await one_round(model, tokens, bool(turn % 2), method=method, draft_model=drafter)
        for turn in range(rounds)
    ]
    for name in TASKS:
        ratios = sorted(result[name] for result in results)
        print(f"{model}, {method}, {name}: {median(ratios):.2f}x, from {ratios[0]:.2f} to {ratios[-1]:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("method", choices=["ngram", "draft"])
    parser.add_argument("--tokens", type=int, default=96)
    parser.add_argument("--rounds", type=int, default=10, help="the median of this many counts")
    args = parser.parse_args()
    asyncio.run(main(args.method, args.tokens, args.rounds))
