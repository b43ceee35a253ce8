"""`python -m tests.release.record NAME` stores this checkout's public surface as the snapshot NAME."""

import argparse
import sys
import tempfile
from pathlib import Path

from tests.release import commands, documents, facts, library, web
from tests.release.model import write_model
from tests.release.subject import Subject

SNAPSHOTS = Path(__file__).with_name("snapshots")
# Each takes the Subject and a release's files, and returns facts. A snapshot has a text file for each.
AREAS = {
    area.__name__: area
    for area in (
        commands.flags,
        commands.switches,
        web.requests,
        web.server,
        web.ops,
        web.router,
        web.metrics,
        library.python,
        library.tokens,
        documents.recipes,
        documents.cells,
        documents.results,
    )
}
# Processors differ in float32's last bit, which is 1e-7 of a value. Tokens must withstand far more.
_MARGIN = 1e-5


def record(folder, subject):
    steady = library.library_tokens(subject.llm)
    for noise in _MARGIN, -_MARGIN:
        shaken = subject.start_llm(write_model(subject.scratch / f"model{noise}", noise))
        if ties := facts.breaks(steady, library.library_tokens(shaken)):
            sys.exit("These cases have a near tie, so give them another seed:\n" + "\n".join(ties))
    folder.mkdir(parents=True)
    documents.keep_files(folder / "files")
    for name, area in AREAS.items():
        facts.write(folder / f"{name}.txt", area(subject, folder / "files"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="the release's version")
    folder = SNAPSHOTS / parser.parse_args().name
    if folder.exists():
        sys.exit(f"{folder} exists, and a release is recorded only once")
    with tempfile.TemporaryDirectory() as scratch, Subject(Path(scratch)) as subject:
        record(folder, subject)
    print(f"recorded {folder}")


if __name__ == "__main__":
    main()
