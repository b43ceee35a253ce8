"""The entry point of a rank's process, for a model of several ranks."""

import logging
import time

import msgspec

from atomlike import ipc
from atomlike.errors import ConfigError
from atomlike.protocol.worker_messages import RankArgs
from atomlike.worker.liveness import IdleExit, fail

logger = logging.getLogger("atomlike.worker")


def main() -> None:
    # Commands arrive undecoded, so that rank 0 can pass them on without encoding them again.
    args, parent = ipc.connect(RankArgs, msgspec.Raw)
    idle_exit = IdleExit(parent)
    if args.rank != 0:
        idle_exit.start()
    try:
        # Importing torch takes seconds, and by then this process must already be watching its parent.
        from atomlike.worker.command_loop import CommandLoop

        CommandLoop(args, parent, idle_exit).run()
    except ConfigError as error:
        fail(parent, str(error), misconfigured=True)
    except Exception as error:
        time.sleep(0.5)  # if another rank's death caused this error, let `PeerMonitor` report that instead
        logger.exception("rank %d failed", args.rank)
        fail(parent, f"rank {args.rank} failed: {error!r}")


if __name__ == "__main__":
    main()
