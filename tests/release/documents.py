"""Facts about the files that users keep: recipes, cells, results and baselines.

`files` is a release's own copy of them, which `keep_files` made.
"""

import json
import re
import shlex
import shutil

import yaml

from tests.release.facts import shape
from tests.release.subject import atomlike
from tests.support.processes import ROOT, run

# These cells rehearse on a tiny model, and no run can be too slow for their limits.
_CELLS = """\
version: 1
x-workload: &workload {random-input-len: 16, random-output-len: 4, num-prompts: 4, ignore-eos: true}
cells:
  - name: gated
    recipe: ../recipes/cpu/single.yaml
    rehearse: true
    workload: *workload
    concurrency: [1, 2]
    gates:
      mono: true
      bounds: [{figure: total_output_tokens, min: 16, max: 16}]
      baseline: {throughput-drop: 1, latency-rise: 1000000}
  - name: compared
    description: Two variants of a P/D pair.
    recipe: ../recipes/cpu/1p1d.yaml
    rehearse: true
    variants:
      late: {switches: {ATOMLIKE_PD_EARLY_T0: 0}}
      early: {}
    workload: *workload
    concurrency: [2]
    gates:
      ratios: [{figure: total_output_tokens, min: 1, max: 1}]
"""
_SETTLED = ("format_version", "status", "model", "device", "workload", "variants")
_LONG_REPLY = 200  # So many tokens take several reads, even on a busy machine.


def keep_files(files):
    """Copy this checkout's recipes and cells, and have it write results and a baseline."""
    shutil.copytree(ROOT / "recipes", files / "recipes")
    (files / "ci").mkdir()
    for path in (ROOT / "ci").glob("*.yaml"):
        shutil.copy(path, files / "ci")
    (files / "ci/rehearsed.yaml").write_text(_CELLS)
    finished = run("cells", "run", files / "ci/rehearsed.yaml", "--out", files / "results", "--record")
    assert finished.returncode == 0, finished
    for path in (files / "results").iterdir():
        if path.suffix != ".json":
            path.unlink()


def _outcome(finished):
    return (
        "succeeds"
        if finished.returncode == 0
        else f"fails: {finished.stderr.strip()} {finished.stdout.strip()}"
    )


def recipes(subject, files):
    facts = {}
    for path in sorted(files.glob("recipes/**/*.yaml")):
        name = path.relative_to(files)
        # A plan's sizes are estimates, which may be improved. Its roles and their layout may not change.
        planned = atomlike("plan", path)
        facts[f"plan {name}"] = _outcome(planned)
        facts[f"plan {name} roles"] = re.findall(r"^\w+: \d+ replica[^;]*", planned.stdout, re.MULTILINE)
        for target in "shell", "slurm", "k8s":
            rendered = atomlike("render", path, "--to", target)
            facts[f"render {name} --to {target}"] = _outcome(rendered)
            processes = _containers(rendered.stdout) if target == "k8s" else _script_lines(rendered.stdout)
            for number, (variables, words) in enumerate(processes, 1):
                facts[f"render {name} --to {target} process {number}"] = {*variables, *_settings(words)}
    return facts


def _script_lines(script):
    """The variables and the words of each `atomlike` command in a shell script."""
    for line in script.replace("\\\n", " ").splitlines():
        if re.search(r"^[^#]*\batomlike (serve|route) ", line):
            words = [word for word in shlex.split(re.sub(r":\?[^}]*", "", line)) if word != "&"]
            start = words.index("atomlike")
            yield [word for word in words[:start] if re.match(r"[A-Z_0-9]+=", word)], words[start:]


def _containers(manifests):
    """The same for each container in Kubernetes manifests."""
    for manifest in yaml.safe_load_all(manifests):
        for container in manifest["spec"].get("template", {}).get("spec", {}).get("containers", ()):
            variables = [f"{each['name']}={each.get('value', '')}" for each in container.get("env", ())]
            if container["command"][0] == "atomlike":
                yield variables, container["command"]
            else:  # Servers that share memory run in one container, from a script.
                yield from _script_lines(container["command"][-1])


def _settings(words):
    """A command line as its start, then each flag with its values."""
    return re.split(r" (?=--)", " ".join(words))


def cells(subject, files):
    out = subject.scratch / f"cells-{files.parent.name}"
    paths = sorted(files.glob("ci/*.yaml"))
    # Every file is read and checked. One cell runs, against the release's baseline. With the GPUs hidden, the
    # cells that need them are reported as not run, with their settings.
    names = ["gated", *(name for path in paths for name in _gpu_cells(path))]
    hidden = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "", "SLURM_JOB_NODELIST": ""}
    finished = run("cells", "run", *paths, "--out", out, *(f"--only={name}" for name in names), env=hidden)
    facts = {"cells run": _outcome(finished), "cells run writes": {path.name for path in out.glob("*")}}
    for path in sorted(out.glob("*.json")):
        result = json.loads(path.read_text())
        facts |= {f"{path.name} says {key}": result.get(key) for key in _SETTLED}
        if result.get("runs"):
            verdicts = (f"{gate['gate']} ({gate['subject']}): {gate['status']}" for gate in result["gates"])
            facts |= {f"{path.name} verdicts": set(verdicts)} | shape(path.name, result)
            if all(run["figures"].get("median_tpot_ms") == 0 for run in result["runs"]):
                # On a busy machine, a short reply can arrive in one read, which leaves no gap to measure.
                longer = shape(path.name, _with_long_replies(subject, files, path.stem))
                gaps = [item for item in longer if re.search(r"\.(interactivity|\w+_itl_ms)$", item)]
                facts |= {item: longer[item] for item in gaps if facts.get(item) == {"<null>"}}
    return facts


def _with_long_replies(subject, files, name):
    """The result of a copy of the release's rehearsed cell `name`, whose replies are long."""
    copy = shutil.copytree(files, subject.scratch / f"long-{files.parent.name}-{name}")
    path = copy / "ci/rehearsed.yaml"
    path.write_text(re.sub(r"random-output-len: \d+", f"random-output-len: {_LONG_REPLY}", path.read_text()))
    run("cells", "run", path, "--out", copy / "out", f"--only={name}")
    return json.loads((copy / f"out/{name}.json").read_text())


def _gpu_cells(path):
    for cell in yaml.safe_load(path.read_text())["cells"]:
        if yaml.safe_load((path.parent / cell["recipe"]).read_text())["hardware"]["device"] != "cpu":
            yield cell["name"]


def results(subject, files):
    folder = shutil.copytree(files / "results", subject.scratch / f"results-{files.parent.name}")
    facts = {"cells report": _outcome(atomlike("cells", "report", folder))}
    page = "".join(path.read_text() for path in folder.glob("report.html"))
    facts["the report's sections"] = set(re.findall(r'<section id="(.*?)"', page))
    facts["the report's figures"] = set(re.findall(r"<td[^>]*>(\d[^a-z<]*)</td>", page))
    facts["the report's plots"] = set(range(1, page.count("<img") + 1))

    saved = folder / "bench.json"
    lengths = "--random-input-len", 8, "--random-output-len", _LONG_REPLY, "--num-prompts", 2, "--ignore-eos"
    saving = "--save-detailed", "--result-dir", folder, "--result-filename", saved.name, "--disable-tqdm"
    facts["bench"] = _outcome(atomlike("bench", "--base-url", subject.servers.plain.url, *lengths, *saving))
    if saved.exists():
        facts |= shape("bench's result", json.loads(saved.read_text()), exact=("format_version",))
    return facts
