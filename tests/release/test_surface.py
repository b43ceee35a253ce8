"""Whatever a release offered still works. `__init__.py` says how to add a release."""

import pytest

from tests.release import facts
from tests.release.record import AREAS, SNAPSHOTS
from tests.release.subject import Subject

RECORDS = sorted(path for path in SNAPSHOTS.glob("*/*.txt") if path.stem != "amended")
assert RECORDS, f"{SNAPSHOTS} holds no release"
_SLOW = ("cells", "metrics", "recipes")


@pytest.fixture(scope="module")
def subject(tmp_path_factory):
    with Subject(tmp_path_factory.mktemp("release")) as subject:
        yield subject


@pytest.mark.parametrize(
    "record",
    [pytest.param(path, marks=[pytest.mark.slow] * (path.stem in _SLOW)) for path in RECORDS],
    ids=lambda path: f"{path.parent.name}-{path.stem}",
)
def test_what_was_released_still_holds(subject, record):
    released = facts.read(record)
    assert released
    if (amended := record.with_name("amended.txt")).exists():
        released |= {item: value for item, value in facts.read(amended).items() if item in released}
    broken = facts.breaks(released, AREAS[record.stem](subject, record.parent / "files"))
    assert not broken, f"Since {record.parent.name}:\n" + "\n".join(broken)


def test_additions_pass_and_each_kind_of_break_is_named(tmp_path):
    facts.write(
        tmp_path / "facts.txt", {"--port default": 1, "--to choices": {"k8s", "shell"}, "--old": True}
    )
    released = facts.read(tmp_path / "facts.txt")
    grown = released | {"--new": 2, "--to choices": {"k8s", "shell", "slurm"}}
    assert facts.breaks(released, grown) == []
    assert facts.breaks(released, {"--port default": True, "--to choices": {"k8s"}}) == [
        "--port default: was 1, and is now true",
        '--to choices: has lost ["shell"], and now has ["k8s"]',
        "--old: is gone; the release had true",
    ]
