"""Decode rate with speculation against without, on one stream. Fails if the tokens differ.

python -m benchmarks.speculation ngram
python -m benchmarks.speculation draft
python -m benchmarks.speculation eagle3
python -m benchmarks.speculation dspark --drafts 2 --acceptance-length 3

MTP, EAGLE3 and DSpark get random weights. So they have nothing to predict, unless acceptance is forced.
"""

import argparse
import asyncio
import contextlib
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

from atomlike import AsyncLLM, SamplingParams
from benchmarks.random_drafters import settings_for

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


async def one_round(
    args: argparse.Namespace,
    common: dict[str, Any],
    speculation: dict[str, Any],
    swap: bool,
) -> dict[str, float]:
    """Return each task's ratio. Each round has new engines, as one process can stay faster than another."""
    async with contextlib.AsyncExitStack() as stack:
        engines = {
            drafts: await stack.enter_async_context(
                AsyncLLM(enable_prefix_caching=False, **common, **(speculation if drafts else {}))
            )
            for drafts in (swap, not swap)
        }
        ratios = {}
        for name, (prompt, settings) in TASKS.items():
            params = SamplingParams(max_tokens=args.tokens, ignore_eos=True, **settings)
            runs = {drafts: await decode(llm, prompt, params) for drafts, llm in engines.items()}
            (wanted, off), (ids, on) = runs[False], runs[True]
            if ids != wanted and not args.acceptance_length:
                raise SystemExit(f"{name}: speculation changed the tokens")
            ratios[name] = on / off
        return ratios


async def main(args: argparse.Namespace, folder: Path) -> None:
    model = SMALL if args.method == "ngram" else LARGE
    common: dict[str, Any] = {}
    speculation: dict[str, Any] = {"draft_model": SMALL} if args.method == "draft" else {}
    if args.method not in ("ngram", "draft"):
        common, speculation = settings_for(args.method, model, folder)
    common["model"] = model
    speculation |= {"method": args.method, "num_speculative_tokens": args.drafts}
    speculation["spec_decode_acceptance_length"] = args.acceptance_length
    results = [await one_round(args, common, speculation, bool(turn % 2)) for turn in range(args.rounds)]
    for name in TASKS:
        ratios = sorted(result[name] for result in results)
        figures = f"{median(ratios):.3f}x, from {ratios[0]:.2f} to {ratios[-1]:.2f}"
        print(f"{model}, {args.method}, {name}: {figures}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("method", choices=["ngram", "draft", "mtp", "eagle3", "dspark"])
    parser.add_argument("--drafts", type=int, default=5, help="--num-speculative-tokens")
    parser.add_argument("--acceptance-length", type=float, help="--spec-decode-acceptance-length")
    parser.add_argument("--tokens", type=int, default=96)
    parser.add_argument("--rounds", type=int, default=10, help="the median of this many counts")
    with tempfile.TemporaryDirectory() as temporary:
        asyncio.run(main(parser.parse_args(), Path(temporary)))
