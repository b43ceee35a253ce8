"""The Dockerfile's instructions, read as Docker reads them."""

import re
import shlex
from pathlib import Path

DOCKERFILE = Path(__file__).parents[2] / "Dockerfile"


def instructions(keyword: str) -> list[str]:
    """What follows each use of `keyword`, with continued lines joined."""
    text = re.sub(r"(?m)^\s*#.*\n", "", DOCKERFILE.read_text()).replace("\\\n", "")
    return re.findall(rf"(?m)^{keyword} (.*)$", text)


def arguments() -> dict[str, str]:
    """The build arguments and their defaults."""
    return dict(shlex.split(line)[0].split("=", 1) for line in instructions("ARG"))
