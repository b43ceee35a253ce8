import json
import re
from pathlib import Path

from atomlike.frontend.metrics import StatsCollector
from atomlike.protocol import metrics
from atomlike.protocol.metrics import SharedStats

DOCS = Path(__file__).parents[2] / "docs"


def samples(*stats):
    return [sample for family in StatsCollector(stats, [0]).collect() for sample in family.samples]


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
    served = {sample.name for sample in samples(SharedStats())}
    assert used <= served and set(map(family_name, used)) == set(map(family_name, served))


def test_every_metric_is_documented():
    named = set(re.findall(r"`(\w+)[`{]", (DOCS / "metrics.md").read_text()))
    assert {family_name(sample.name) for sample in samples(SharedStats())} <= named
