"""A cell's runs as a table: variant by variant, each figure beside its change from the control."""

from typing import NamedTuple

from atomlike.bench.paired import paired_ratio
from atomlike.bench.results import CellResult, Run
from atomlike.bench.summary import forced_acceptance_notice, number

_HIT_RATE = "cache_hit_percent"
_ONE_SERVER = {
    "output_throughput": "output tokens/s",
    "tput_per_gpu": "all tokens/s per device",
    "mean_ttft_ms": "mean TTFT, ms",
    "p99_ttft_ms": "p99 TTFT, ms",
    "mean_tpot_ms": "mean TPOT, ms",
    _HIT_RATE: "prefix cache hits, % of input",
}
_GOODPUT = {"request_goodput": "goodput, requests/s"}
_DRAFTS = {"acceptance_rate": "share of drafts accepted"}
_TIERS = {
    "median_ttft_ms": "median TTFT, ms",
    "total_cached_tokens": "tokens that hit",
    "kv_tier_loaded_tokens": "of them, from a tier",
    "kv_tier_saved_bytes": "bytes saved",
    "kv_tier_dropped_bytes": "bytes dropped",
    "kv_tier_errors": "errors",
}
_HANDOFF = {
    "step_ms": "step, ms",
    "server_itl_ms": "between tokens, ms",
    "kv_load_ms": "transfer, ms",
    "landed_to_schedulable_ms": "landed to schedulable, ms",
    "landed_to_schedulable_steps": "the same, in steps",
    "landed_to_scheduled_ms": "landed to scheduled, ms",
    "landed_to_first_token_ms": "landed to first token, ms",
    "server_ttft_ms": "TTFT at decode, ms",
    "mean_ttft_ms": "TTFT at the client, ms",
}


class Table(NamedTuple):
    title: str
    labels: int  # how many of the first columns are text
    headings: list[str]
    rows: list[list[str]]


def has_handoff(result: CellResult) -> bool:
    return any(run.figures.get("landed_to_schedulable_ms") is not None for run in result.runs)


def notices(result: CellResult) -> list[str]:
    """What a reader must know before any figure."""
    return [
        forced_acceptance_notice(length, f" in the variant {variant}" if len(result.variants) > 1 else "")
        for variant, length in result.forced_acceptance_length.items()
    ]


def tables(result: CellResult) -> list[Table]:
    found = [_table("P/D hand-off, as means", result, _HANDOFF)] if has_handoff(result) else []
    if any(run.figures.get(f"kv_tier_{way}_bytes") for run in result.runs for way in ("saved", "loaded")):
        found.append(_table("KV tiers", result, _TIERS))
    found += [_paired_table(result)] if any(run.rounds for run in result.runs) else []
    columns = _ONE_SERVER | (_GOODPUT if result.workload.get("goodput") else {})
    columns |= _DRAFTS if any(run.figures.get("spec_draft_tokens") for run in result.runs) else {}
    return [*found, _table("Throughput and latency", result, columns)] if result.runs else []


def _table(title: str, result: CellResult, columns: dict[str, str]) -> Table:
    compared = len(result.variants) > 1
    headings = [*(["variant", "switches"] if compared else []), "concurrency", *columns.values()]
    rows = []
    for run in sorted(result.runs, key=lambda run: run.concurrency):
        control = None if run.variant == result.control else result.run(result.control, run.concurrency)
        labels = [run.variant, result.variants.get(run.variant) or "control"] if compared else []
        rows.append([*labels, str(run.concurrency), *(_entry(run, control, key) for key in columns)])
    title += ", with forced acceptance" if result.forced_acceptance_length else ""
    return Table(title, 2 * compared, headings, rows)


def _paired_table(result: CellResult) -> Table:
    rows = []
    for run in (run for run in result.runs if run.variant != result.control):
        for figure in run.rounds:
            ratio = paired_ratio(run, result.run(result.control, run.concurrency), figure)
            rows.append([run.variant, figure, str(run.concurrency), str(ratio or number(None))])
    return Table("Round by round", 2, ["variant", "figure", "concurrency", f"over {result.control}'s"], rows)


def _value(run: Run, figure: str) -> float | None:
    if figure != _HIT_RATE:
        return run.figures.get(figure)
    cached, total = run.figures.get("total_cached_tokens"), run.figures.get("total_input_tokens")
    return 100 * cached / total if total and cached is not None else None


def _entry(run: Run, control: Run | None, figure: str) -> str:
    value, base = _value(run, figure), _value(control, figure) if control else None
    return number(value) + (f" ({value / base - 1:+.0%})" if base and value is not None else "")


def markdown(result: CellResult) -> str:
    lines = [f"## {result.name}", "", f"{result.model} on {result.device}; driven from {result.machine}."]
    for notice in notices(result):
        lines += ["", f"**{notice}**"]
    for table in tables(result):
        rule = ["---" if index < table.labels else "---:" for index in range(len(table.headings))]
        lines += ["", f"{table.title}:", ""]
        for row in table.headings, rule, *table.rows:
            lines.append("| " + " | ".join(entry.replace("|", "\\|") for entry in row) + " |")
    return "\n".join(lines) + "\n"
