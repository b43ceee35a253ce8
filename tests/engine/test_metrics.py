import json
import re
from pathlib import Path

from atomlike.frontend.metrics import StatsCollector
from atomlike.protocol import metrics
from atomlike.protocol.metrics import SharedStats
from atomlike.server.context_gauges import ContextGauges
from atomlike.server.http.auth import Keys
from atomlike.server.http.metrics import HttpMetrics
from atomlike.server.router.app import Router
from atomlike.server.router.worker_pool import WorkerPool

DOCS = Path(__file__).parents[2] / "docs"


def samples(*stats):
    return [sample for family in StatsCollector(stats, [0]).collect() for sample in family.samples]


def served_names():
    """The names of all the series that a server or a router can report."""
    router = Router(WorkerPool([], ["http://127.0.0.1:1"]), "round_robin", Keys())
    registries = HttpMetrics(metrics.PREFIX).registry, router.app.metrics.registry
    collectors = StatsCollector([SharedStats()], [0]), ContextGauges(), *registries
    suffixes = {"gauge": [""], "counter": ["_total"], "histogram": ["_bucket", "_count", "_sum"]}
    families = [family for collector in collectors for family in collector.collect()]
    return {family.name + suffix for family in families for suffix in suffixes[family.type]}


def family_name(name):
    return re.sub("^atomlike:|_(bucket|count|sum)$", "", name)


def test_stats_are_shared_through_their_file_and_summed(tmp_path):
    reader, writer, other = SharedStats(tmp_path / "stats"), SharedStats(tmp_path / "stats"), SharedStats()
    writer.observe(metrics.STEP_TIME, 0.001, times=2)
    other.observe(metrics.STEP_TIME, 1000)
    steps = [s for s in samples(reader, other) if family_name(s.name) == "step_seconds"]
    values = {s.labels.get("le") or s.name.rpartition("_")[2]: s.value for s in steps}
    names = ("0.0005", "0.001", "120.0", "+Inf", "count", "sum")
    assert [values[name] for name in names] == [0, 2, 2, 3, 3, 1000.002]


def test_the_dashboard_shows_every_metric_and_no_other():
    panels = json.loads((DOCS / "grafana-dashboard.json").read_text())["panels"]
    used = set(re.findall(r"atomlike:\w+", " ".join(t["expr"] for panel in panels for t in panel["targets"])))
    served = served_names()
    assert used <= served and set(map(family_name, used)) == set(map(family_name, served))


def test_every_metric_is_documented():
    named = set(re.findall(r"`(\w+)[`{]", (DOCS / "metrics.md").read_text()))
    assert set(map(family_name, served_names())) <= named
