"""Draws docs/img/ratios.png from the first table of docs/performance.md: python benchmarks/plot_ratios.py"""

from itertools import takewhile
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
COLORS = {"decode": "#0072b2", "prefill": "#009e73", "batch": "#cc79a7", "deep": "#56b4e9"}


def first_table(page: Path) -> list[dict[str, str]]:
    lines = page.read_text(encoding="utf-8").splitlines()
    start = next(index for index, line in enumerate(lines) if line.startswith("|"))
    headings, _, *rows = (
        [cell.strip(" *") for cell in line.strip("|").split("|")] for line in takewhile(bool, lines[start:])
    )
    return [dict(zip(headings, row, strict=True)) for row in rows]


def draw(table: list[dict[str, str]]) -> Figure:
    """One panel for each mode, in which each model has a group of bars, one for each work."""
    modes: dict[str, dict[str, list[dict[str, str]]]] = {}
    for row in table:
        modes.setdefault(row["mode"], {}).setdefault(row["model"], []).append(row)
    # A bar is one unit wide, and one unit separates two groups.
    widths = [sum(len(rows) + 1 for rows in models.values()) for models in modes.values()]
    figure = Figure(figsize=(12, 3.4), layout="constrained")
    [panels] = figure.subplots(1, len(modes), sharey=True, squeeze=False, width_ratios=widths)
    legend = {}
    for axes, width, (mode, models) in zip(panels, widths, modes.items(), strict=True):
        start, centres = 1, []
        for rows in models.values():
            for place, row in enumerate(rows, start):
                ratio = float(row["ratio"].removesuffix("x"))
                legend[row["work"]] = bar = axes.bar(place, ratio, 0.9, color=COLORS[row["work"]])
                axes.bar_label(bar, [f"{ratio:.2f}"], padding=2, fontsize=9)
            centres.append(start + (len(rows) - 1) / 2)
            start += len(rows) + 1
        axes.set_xticks(centres, list(models), fontsize=9)
        axes.axhline(1, color="#e69f00", linestyle="--")
        axes.set(title=mode, xlim=(0, width))
        axes.margins(y=0.12)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("tokens/s over llama.cpp's (dashed)")
    figure.legend(
        legend.values(), legend.keys(), loc="outside lower center", ncols=len(legend), frameon=False
    )
    return figure


if __name__ == "__main__":
    draw(first_table(DOCS / "performance.md")).savefig(DOCS / "img" / "ratios.png", dpi=110)
