"""Writes a self-contained HTML report from a folder of cell results."""

import base64
from importlib import resources
from pathlib import Path

import jinja2
from matplotlib.figure import Figure

from atomlike.bench import plots
from atomlike.bench.results import is_result, read_result
from atomlike.bench.tables import notices, tables
from atomlike.errors import ConfigError

_ORDER = ("failed", "passed", "not run")


def write_report(folder: Path) -> Path:
    results = [read_result(path) for path in sorted(folder.glob("*.json")) if is_result(path)]
    if not results:
        raise ConfigError(
            f"{folder} holds no results; make some with `atomlike cells run FILE --out {folder}`"
        )
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    template = environment.from_string((resources.files(__package__) / "report.html").read_text("utf-8"))
    page = template.render(
        results=sorted(results, key=lambda result: _ORDER.index(result.status)),
        statuses=_ORDER,
        tables=tables,
        notices=notices,
        overview=lambda result: _data_url(plots.overview(result)),
        comparison=lambda result: _data_url(plots.comparison(result)),
    )
    path = folder / "report.html"
    path.write_text(page, encoding="utf-8")
    return path


def _data_url(figure: Figure) -> str:
    return "data:image/svg+xml;base64," + base64.b64encode(plots.image(figure, "svg")).decode()
