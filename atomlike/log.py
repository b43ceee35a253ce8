"""The log format that every process of a server shares."""

import logging


def start_logging(level: int = logging.INFO) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("atomlike").setLevel(level)
