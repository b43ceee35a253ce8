"""`atomlike doctor`, which prints its table only at the end, with progress for a run that is cut short."""

import faulthandler
import logging
import signal
import sys
from collections.abc import Iterator
from typing import Any

from atomlike import cli
from atomlike.cli import doctor
from atomlike.doctor.finding import Finding


def main() -> int:
    examine = doctor._examine

    def announced(*args: Any, **keywords: Any) -> Iterator[Finding]:
        for finding in examine(*args, **keywords):
            print(f"checked {finding.subject}: {finding.status}", flush=True)
            yield finding

    doctor._examine = announced
    logging.getLogger("atomlike.ops.guard").setLevel(logging.INFO)
    faulthandler.register(signal.SIGTERM, chain=True)
    return cli.main(["doctor"])


if __name__ == "__main__":
    sys.exit(main())
