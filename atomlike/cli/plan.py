"""`atomlike plan`: prints whether a recipe fits its hardware, and its limits there."""

import argparse
import dataclasses
import importlib.util
import itertools
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from atomlike.deploy.fit import GB, PlannedRank, RoleFit
from atomlike.deploy.recipe import Recipe, RoleName, load_recipe
from atomlike.deploy.tier_fit import TierFit, tier_fits
from atomlike.deploy.tiers import GIB, masters
from atomlike.errors import ConfigError

if TYPE_CHECKING:
    from atomlike.costs.rows import CostRow

_CONTEXTS = (8192, 131072)
_ROW = "  {:<7} {:<7} {:>9} {:>9} {:>9} {:>9} {:>9}"
_COST_ROW = "{:<8} {:<40} {:<5} {:>9} {:>9} {:>6} {:>9} {:>12} {:>9}"
_OP_ROW = "  {:<16} {:>6} {:>9} {:>9}  {}"
_ESTIMATE = (
    "These are estimates from counts and the card's published peaks; nothing was timed. They leave out the "
    "latency of launches, hand-offs and links. A kernel marked (ideal) is a library's, and counts as perfect."
)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recipe", type=Path, help="a recipe's YAML file")
    parser.add_argument(
        "--costs",
        action="store_true",
        help="estimate each role's steps, against the least that they could take",
    )
    parser.add_argument("--json", action="store_true", help="print --costs as JSON")


def run(args: argparse.Namespace) -> int:
    if args.json and not args.costs:
        raise ConfigError("--json needs --costs")
    recipe = load_recipe(args.recipe)
    if args.costs:
        _print_costs(recipe, as_json=args.json)
        return 0
    status = "has been run" if recipe.run_on_hardware else "has not been run"
    print(f"{recipe.name}: {recipe.model.name} on {recipe.nodes} node(s); it {status} on its hardware")
    problems = []
    for name in recipe.roles:
        try:
            fit = RoleFit(recipe, name)
            tiers = list(tier_fits(recipe, name, fit)) if fit.sizes else []
        except ConfigError as error:
            problems.append(f"{name} cannot start: {error}")
            continue
        print("", *_describe(recipe, name, fit), *map(_describe_tier, tiers), sep="\n")
        too_large = [f"with its {_tier_label(tier)}, {_room(tier)}" for tier in tiers if tier.is_too_large]
        problems += [f"{name} does not fit: {problem}" for problem in (*fit.problems, *too_large)]
    for master in masters(recipe):
        print(f"\nMooncake Store's master must be running at {master}; the recipe does not start it.")
    if _drafters_differ(recipe):
        print("\nDecode's drafter is not prefill's, so its cache rows cannot travel with the KV.")
    for problem in problems:
        print(f"atomlike plan: {args.recipe}: {problem}", file=sys.stderr)
    if not problems:
        print("\nThe recipe fits. Working space is an estimate, and ceilings are bounds, not predictions.")
    return 1 if problems else 0


def _print_costs(recipe: Recipe, *, as_json: bool) -> None:
    if not recipe.on_gpu:
        raise ConfigError(
            f"--costs counts the work of GPU kernels, and {recipe.name} runs on a CPU; "
            "`atomlike bench` measures it there"
        )
    if importlib.util.find_spec("triton") is None:
        raise ConfigError("--costs needs Triton, which comes with ROCm torch, or as `atomlike[triton]`")
    from atomlike.deploy.costs import recipe_costs

    rows, device = recipe_costs(recipe), recipe.hardware.device
    if as_json:
        costs = [dataclasses.asdict(row) for row in rows]
        print(json.dumps({"recipe": recipe.name, "device": device, "estimate": _ESTIMATE, "costs": costs}))
        return
    print(f"{recipe.name}: the estimated time of a forward on one {device.upper()}", _ESTIMATE, "", sep="\n")
    print(*_cost_tables(rows), sep="\n")


def _cost_tables(rows: list["CostRow"]) -> Iterator[str]:
    yield _COST_ROW.format(
        "role", "work", "path", "floor ms", "work ms", "ratio", "launches", "collectives", "handoffs"
    )
    for row in rows:
        times = f"{row.floor_ms:.2f}", f"{row.work_ms:.2f}", f"{row.work_ms / row.floor_ms:.2f}"
        yield _COST_ROW.format(
            row.role, row.work, row.path, *times, row.launches, row.collectives, row.handoffs
        )
    for row in rows:
        yield f"\n{row.role}: {row.work}"
        yield _OP_ROW.format("op", "calls", "floor ms", "work ms", "kernels")
        for name, op in row.ops.items():
            kernels = ", ".join(f"{kernel} {ms:.3f}" for kernel, ms in op.kernels.items())
            yield _OP_ROW.format(name, op.calls, f"{op.floor_ms:.3f}", f"{op.work_ms:.3f}", kernels)


def _drafters_differ(recipe: Recipe) -> bool:
    configs = [recipe.engine_config(name) for name in recipe.roles]
    named = {(config.method, config.draft_model, config.draft_revision) for config in configs}
    return configs[-1].has_drafter and len(named) > 1


def _describe(recipe: Recipe, name: RoleName, fit: RoleFit) -> Iterator[str]:
    config = fit.config
    sizes = {
        "TP": config.tensor_parallel_size,
        "PP": config.pipeline_parallel_size,
        "DP": config.data_parallel_size,
        "DCP": config.decode_context_parallel_size,
        "EP": config.tensor_parallel_size if config.enable_expert_parallel else 1,
    }
    degrees = " x ".join(f"{kind}{size}" for kind, size in sizes.items() if size > 1) or "one rank"
    assumed = "" if recipe.on_gpu or recipe.hardware.bandwidth_gb_s else "an assumed "
    speed = f"{fit.bandwidth / 1e12:g} TB/s" if fit.bandwidth >= 1e12 else f"{fit.bandwidth / GB:g} GB/s"
    yield (
        f"{name}: {recipe.roles[name].replicas} replica(s) of {degrees}; a rank has "
        f"{fit.memory / GB:.4g} GB of {recipe.hardware.device.upper()} memory at {assumed}{speed}"
    )
    yield from _memory_table(fit)
    facts = _speculation(fit) | (_limits(name, fit) if fit.sizes else {})
    facts["mono"] = f"refused: {fit.mono_refusal}" if fit.mono_refusal else "admitted"
    yield from (f"  {label + ':':<17} {text}" for label, text in facts.items())


def _memory_table(fit: RoleFit) -> Iterator[str]:
    """Neighbouring ranks with the same figures share one row of the table."""

    def entries(numbered: tuple[int, PlannedRank]) -> list[str]:
        rank = numbered[1]
        sizes: list[float] = [rank.footprint.weight_bytes]
        sizes += [
            fit.pool_bytes(rank, recurrent=False),
            fit.pool_bytes(rank, recurrent=True),
            fit.working_bytes + fit.extra_working_bytes(rank),
        ]
        return [_format_range(rank.footprint.layers), *(_format_bytes(size) for size in (*sizes, sum(sizes)))]

    yield _ROW.format("ranks", "layers", "weights", "KV", "state", "working", "total")
    for row, group in itertools.groupby(enumerate(fit.ranks), key=entries):
        numbers = [number for number, _ in group]
        yield _ROW.format(_format_range(range(numbers[0], numbers[-1] + 1)), *row)


def _speculation(fit: RoleFit) -> dict[str, str]:
    config, facts = fit.config, {}
    if config.method is None:
        return {}
    facts["drafts"] = f"up to {config.num_speculative_tokens} by {config.method}"
    if config.has_drafter:
        weights = max(rank.footprint.drafter_bytes for rank in fit.ranks)
        cache = max(
            fit.cache_bytes(rank, 1) - fit.cache_bytes(rank, 1, with_drafter=False) for rank in fit.ranks
        )
        facts["drafts"] += (
            f"; on a rank, {_format_bytes(weights)} of the weights and {cache:,.0f} bytes of KV a token"
        )
    elif config.draft_model:
        facts["drafts"] += "; the draft model's memory is not counted"
    if (length := config.forced_acceptance_length) is not None:
        facts["acceptance"] = f"forced to {length:g} tokens a step, so the text is meaningless"
    if fit.sizes and fit.sequence_state_bytes:
        other = fit.with_replayssm(not fit.uses_replayssm)
        text = f"{_format_bytes(fit.sequence_state_bytes)} for each of {fit.sizes.max_num_seqs} sequences"
        text += " with ReplaySSM" if fit.uses_replayssm else " without ReplaySSM"
        if other.sizes:
            ratio = other.sequence_state_bytes / fit.sequence_state_bytes
            text += f"; {_format_bytes(other.sequence_state_bytes)} "
            text += f"without it, {ratio:.2f} times as much" if fit.uses_replayssm else "with it"
        facts["state"] = text
    return facts


def _limits(name: RoleName, fit: RoleFit) -> dict[str, str]:
    assert fit.sizes is not None
    served = fit.sizes.max_model_len
    contexts = [*(length for length in _CONTEXTS if length < served), served]
    capped = f"; --max-model-len allows {served:,}" if served < fit.longest_context else ""
    facts = {
        "longest context": f"{fit.longest_context:,} tokens{capped}",
        "concurrency": ", ".join(f"{fit.concurrency(length)} at {length:,} tokens" for length in contexts),
    }
    if name == "decode":
        each = (f"{_format_bytes(fit.transfer_bytes(length))} at {length:,} tokens" for length in contexts)
        facts["transfer"] = "per request, " + ", ".join(each)
    if name != "prefill":
        context, streams = contexts[0], fit.concurrency(contexts[0])
        together = f", {fit.decode_ceiling(streams, context):,.0f} over {streams}" if streams > 1 else ""
        alone = fit.decode_ceiling(1, context)
        facts["decode ceiling"] = f"{alone:,.0f} tokens/s for one stream{together}, at {context:,} tokens"
        facts["decode ceiling"] += ", without drafts" if fit.config.method else ""
    return facts


def _tier_label(tier: TierFit) -> str:
    on_disk = tier.space.tier == "lmcache" and tier.space.folder is not None
    return "lmcache disk" if on_disk else f"{tier.space.tier} tier"


def _describe_tier(tier: TierFit) -> str:
    size = f"{tier.space.nbytes / GIB:,.6g} GiB" + (" lent" if tier.space.tier == "mooncake" else "")
    prompts = f" in prompts of {tier.prompt_tokens:,}" if tier.prompt_tokens else ""
    held = f"{tier.tokens:,} tokens{prompts}, {tier.pools:,.2f} times the pool"
    return f"  {_tier_label(tier) + ':':<17} {size} holds {held}; {_room(tier)}"


def _room(tier: TierFit) -> str:
    medium, key = ("memory", "host_memory_gb") if tier.space.folder is None else ("disk", "disk_gb")
    needs = f"a node needs {_format_bytes(tier.needed)} of {medium}"
    if tier.available is None:
        return f"{needs}, which is not checked without hardware.{key}"
    return f"{needs}, and has {'only ' if tier.is_too_large else ''}{_format_bytes(tier.available)}"


def _format_range(numbers: range) -> str:
    return f"{numbers[0]}-{numbers[-1]}" if len(numbers) > 1 else str(numbers[0])


def _format_bytes(count: float) -> str:
    return f"{count / GB:,.1f} GB" if count >= GB else f"{count / 1e6:,.0f} MB" if count else "-"
