"""The charts of a cell's result."""

import io
import itertools
import math
from typing import Literal, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.transforms import Bbox

from atomlike.bench.results import CellResult
from atomlike.bench.summary import number
from atomlike.bench.tables import has_handoff

# These can be told apart with any common colour blindness. The control is grey.
_COLOURS = ("#7f7f7f", "#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9")
_HANDOFF_PANELS = {
    "landed_to_schedulable_ms": "KV landed to schedulable, ms",
    "landed_to_scheduled_ms": "KV landed to scheduled, ms",
    "landed_to_first_token_ms": "KV landed to first token, ms",
    "server_ttft_ms": "TTFT at decode, ms",
}
_ONE_SERVER_PANELS = {
    "output_throughput": "output tokens/s",
    "mean_tpot_ms": "TPOT, ms",
    "mean_ttft_ms": "TTFT, ms",
}


class _Label(NamedTuple):
    text: str
    point: tuple[float, float]
    colour: str


def _colour(result: CellResult, variant: str) -> str:
    index = list(result.variants).index(variant) if len(result.variants) > 1 else 1
    return _COLOURS[index % len(_COLOURS)]


def _panels(count: int, height: float, *, share_rows: bool = False) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(11, height), layout="constrained")
    panels = list(figure.subplots(1, count, sharey=share_rows, squeeze=False)[0])
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, panels


def overview(result: CellResult) -> Figure:
    """Throughput against interactivity, beside the distributions of TTFT."""
    figure, (frontier, spread) = _panels(2, max(4.2, 0.8 + 0.26 * len(result.runs)))
    labels = _frontier(frontier, result)
    _ttft_distributions(spread, result)
    figure.draw_without_rendering()  # The labels are placed by pixels, so the layout must be final.
    _place_labels(frontier, labels)
    return figure


def _frontier(axes: Axes, result: CellResult) -> list[_Label]:
    """Returns a label for every point. That of a series' highest concurrency also names the series."""
    labels = []
    for variant in result.variants:
        points = [
            (speed, run.figures.get("tput_per_gpu") or 0, run.concurrency)
            for run in sorted(result.runs, key=lambda run: run.concurrency)
            if run.variant == variant and (speed := run.figures.get("interactivity"))
        ]
        speeds, totals = [point[0] for point in points], [point[1] for point in points]
        axes.plot(speeds, totals, "o-", color=_colour(result, variant))
        for speed, total, concurrency in points:
            name = f"{variant}, " if len(result.variants) > 1 and concurrency == points[-1][2] else ""
            labels.append(_Label(f"{name}c={concurrency}", (speed, total), _colour(result, variant)))
    axes.set_title("Throughput against interactivity", loc="left")
    axes.set(xlabel="tokens/s of one stream", ylabel="input and output tokens/s per device")
    axes.set(xlim=(0, axes.get_xlim()[1] * 1.15), ylim=(0, axes.get_ylim()[1] * 1.15))
    return labels


def _place_labels(axes: Axes, labels: list[_Label]) -> None:
    """Puts each label at the nearest place where it covers nothing, and draws a line to its point."""
    to_pixels = axes.transData.transform
    taken = [Bbox([to_pixels(label.point), to_pixels(label.point)]).padded(6) for label in labels]
    for label in sorted(labels, key=lambda label: -label.point[1]):
        text = axes.text(*label.point, label.text, color=label.colour, fontsize=9, parse_math=False)
        text.set(verticalalignment="center", in_layout=False)
        paths = [axes.transData.transform_path(line.get_path()) for line in axes.lines]
        at_point = text.get_window_extent().padded(2)
        for distance, degrees in itertools.product(range(12, 200, 6), (30, -30, 150, 210, 70, -70, 110, 250)):
            x, y = distance * math.cos(math.radians(degrees)), distance * math.sin(math.radians(degrees))
            box = at_point.translated(x if x > 0 else x - at_point.width, y)
            is_clear = axes.bbox.count_contains(box.corners()) == 4 and not box.count_overlaps(taken)
            if is_clear and not any(path.intersects_bbox(box, filled=False) for path in paths):
                break
        taken.append(box)
        end = axes.transData.inverted().transform(to_pixels(label.point) + np.array([x, y]))
        text.set(position=end, horizontalalignment="left" if x > 0 else "right")
        axes.plot(*zip(label.point, end, strict=True), color=label.colour, linewidth=0.5)


def _ttft_distributions(axes: Axes, result: CellResult) -> None:
    runs = [run for run in sorted(result.runs, key=lambda run: run.concurrency) if run.ttfts_ms]
    for row, run in enumerate(runs):
        colour = _colour(result, run.variant)
        axes.boxplot(
            run.ttfts_ms,
            positions=[row],
            widths=0.55,
            whis=(5, 95),
            orientation="horizontal",
            patch_artist=True,
            boxprops={"facecolor": colour, "edgecolor": colour},
            medianprops={"color": "white"},
            flierprops={"marker": ".", "markeredgecolor": colour},
        )
    prefix = {run.variant: f"{run.variant}, " if len(result.variants) > 1 else "" for run in runs}
    axes.set_yticks(range(len(runs)), [f"{prefix[run.variant]}c={run.concurrency}" for run in runs])
    axes.invert_yaxis()
    axes.set_title("TTFT distributions", loc="left")
    axes.set(xlabel="ms; boxes are quartiles, whiskers p5 to p95", xlim=(0, None))


def comparison(result: CellResult) -> Figure:
    """The variants side by side, at the highest concurrency that was run."""
    concurrency = max(run.concurrency for run in result.runs)
    runs = [run for run in result.runs if run.concurrency == concurrency]
    titles = _HANDOFF_PANELS if has_handoff(result) else _ONE_SERVER_PANELS
    # A stored result may be from before some figure was measured.
    titles = {
        key: title for key, title in titles.items() if any(key in run.figures for run in runs)
    } or titles
    figure, panels = _panels(len(titles), 1.3 + 0.36 * len(runs), share_rows=True)
    for axes, (key, title) in zip(panels, titles.items(), strict=True):
        values = [run.figures.get(key) for run in runs]
        colours = [_colour(result, run.variant) for run in runs]
        bars = axes.barh([run.variant for run in runs], [value or 0 for value in values], 0.65, color=colours)
        axes.bar_label(bars, [number(value) for value in values], padding=3)
        axes.set_title(title, loc="left", fontsize=11)
        axes.margins(x=0.18)
    panels[0].invert_yaxis()
    load = f", beside {streams} decoding streams" if (streams := result.workload.get("decode_load")) else ""
    where = result.machine if result.device == "cpu" else result.device.upper()
    caption = f"Means at concurrency {concurrency}{load}. {result.model} on {where}."
    if forced := result.forced_acceptance_length:  # The plot is also saved by itself.
        caption += f"\nAcceptance was forced in {', '.join(forced)}."
    figure.supxlabel(caption, fontsize=9, color="#555555", parse_math=False)
    return figure


def image(figure: Figure, kind: Literal["png", "svg"]) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format=kind, dpi=130)
    return buffer.getvalue()
