"""One layer's sparse attention on a CPU, by context length: selecting, attending, and dense MLA beside them.

python benchmarks/sparse_attention.py
python benchmarks/sparse_attention.py --rows 64     # a chunk of a prompt, in place of one decoding row

The kernels run at the published head sizes on random bfloat16 caches, whose blocks are shuffled. Attention
reads the indexer's lists, which random scores spread over the whole context. In a real step the weights push
the KV out of the CPU's caches, so each timing starts after a large read, and uses each layer once.
"""

import argparse
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

import torch

from atomlike.ops.ops import Ops
from atomlike.ops.probes import make_attention_metadata
from atomlike.ops.select import make_ops

HEADS = {"GLM-5": (64, 32), "DeepSeek-V3.2": (128, 64)}  # of the attention and of the indexer
LATENT_DIM, ROPE_DIM, INDEX_DIM, TOP_K, BLOCK_SIZE = 512, 64, 128, 2048, 16
FLUSHED_BYTES = 512 << 20


def layer_parts(ops: Ops, model: str, context: int, rows: int) -> dict[str, Callable[[], object]]:
    """The work of one layer, which has caches of its own, for the last `rows` tokens of a sequence."""
    metadata, blocks = make_attention_metadata([(context - rows, rows)], BLOCK_SIZE, ops.device)
    metadata = replace(metadata, block_table=torch.randperm(blocks, dtype=torch.int32)[None])
    latents, index_keys = (
        torch.randn(blocks, BLOCK_SIZE, 1, width).bfloat16() for width in (LATENT_DIM + ROPE_DIM, INDEX_DIM)
    )
    heads, index_heads = HEADS[model]
    index_q, head_weights = torch.randn(rows, index_heads, INDEX_DIM), torch.randn(rows, index_heads)
    operands = (
        torch.randn(rows, heads, LATENT_DIM + ROPE_DIM),
        metadata,
        latents,
        latents[..., :LATENT_DIM],
        0.05,
    )

    def select() -> torch.Tensor:
        return ops.select_entries(index_q, metadata, index_keys, TOP_K, head_weights=head_weights)

    selection = select()
    return {
        "scoring and top-k": select,
        "sparse attention": lambda: ops.attend_selected(*operands, selection),
        "dense attention": lambda: ops.attend(*operands),
    }


def measure(ops: Ops, model: str, args: argparse.Namespace) -> dict[str, dict[int, list[float]]]:
    """Milliseconds for one layer, by part and context, in each round. The contexts take turns."""
    layers = {
        context: [layer_parts(ops, model, context, args.rows) for _ in range(args.layers)]
        for context in args.contexts
    }
    flushed = torch.ones(FLUSHED_BYTES // 4)
    times: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for turn in range(args.rounds):
        for part in layers[args.contexts[0]][0]:
            for context in args.contexts[:: -1 if turn % 2 else 1]:
                flushed.sum()
                began = time.perf_counter()
                for layer in layers[context]:
                    layer[part]()
                times[part][context].append((time.perf_counter() - began) * 1e3 / args.layers)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--contexts", type=int, nargs=2, default=[4096, 32768])
    parser.add_argument("--rows", type=int, default=1)
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    ops = make_ops(torch.device("cpu"), torch.bfloat16, args.threads, "cpu")
    short, long = args.contexts
    print(f"ms for one layer and {args.rows} rows on {args.threads} threads; medians of {args.rounds} rounds")
    print(f"{'model':14} {'part':18} {short:8} {long:8}  ratio (least to most)")
    for model in HEADS:
        for part, times in measure(ops, model, args).items():
            ratios = [b / a for a, b in zip(times[short], times[long], strict=True)]
            first, second, ratio = map(statistics.median, (times[short], times[long], ratios))
            spread = f"({min(ratios):.2f} to {max(ratios):.2f})"
            print(f"{model:14} {part:18} {first:8.2f} {second:8.2f}  {ratio:5.2f} {spread}", flush=True)


if __name__ == "__main__":
    main()
