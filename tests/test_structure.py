"""Rules about the source as a whole. import-linter holds the rules about imports."""

import ast
import functools
import re
from collections import defaultdict

from tests.support.processes import ROOT

COUNTERS = {"num_planned_tokens", "num_computed_tokens", "num_plans_in_flight"}


@functools.cache
def sources():
    paths = (ROOT / "atomlike").rglob("*.py")
    return {path.relative_to(ROOT).as_posix(): ast.parse(path.read_text()) for path in paths}


def files_with(matches):
    return {path for path, tree in sources().items() if any(map(matches, ast.walk(tree)))}


def test_no_two_classes_share_a_name():
    homes = defaultdict(list)
    for path, tree in sources().items():
        for node in tree.body:
            if isinstance(node, ast.ClassDef):
                homes[node.name.lstrip("_")].append(path)
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}


def test_only_sequence_py_writes_a_sequences_counters():
    def writes_counter(node):
        if not (isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)):
            return False
        of_another_object = ast.unparse(node.value) not in ("self", "batch")  # a batch has a num_tokens too
        return node.attr in COUNTERS or (node.attr == "num_tokens" and of_another_object)

    assert files_with(writes_counter) == {"atomlike/engine/sequence.py"}


def test_only_ipc_py_starts_a_process_to_talk_to():
    """Running a tool to its end, as the compilers and `up` do, is another matter."""

    def starts_process(node):
        return isinstance(node, ast.Call) and re.search(
            r"Popen|multiprocessing|ProcessPool", ast.unparse(node.func)
        )

    assert files_with(starts_process) == {"atomlike/ipc.py"}


def test_the_paths_that_the_docs_name_exist():
    """A path in backticks is relative to the repository or to the package."""
    named = {
        (page.name, path)
        for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md"))
        for path in re.findall(r"`((?:\w+/)+[\w-]+\.(?:py|cpp|h))`", page.read_text())
    }
    missing = {
        (page, path)
        for page, path in named
        if not any((at / path).exists() for at in (ROOT, ROOT / "atomlike"))
    }
    assert len(named) > 30 and missing == set()


def test_the_links_in_the_docs_lead_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {"", *(re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings)}

    broken = []
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        for file, anchor in re.findall(r"\]\((?!https?:)([\w./-]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert broken == []
