"""Record the signatures of the AITER functions that the adapters call, so that tests need no checkout.

`python -m tests.ops.aiter.signatures /path/to/aiter` writes signatures.json from a git checkout.
"""

import ast
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from tests.ops.aiter import stand_in

RECORD = Path(__file__).with_name("signatures.json")


def recorded() -> dict[str, Any]:
    return json.loads(RECORD.read_text())


def read_checkout(checkout: Path) -> dict[str, Any]:
    """The checkout's commit, and each function's parameters as Python writes them, without annotations."""
    commit = subprocess.check_output(["git", "-C", checkout, "rev-parse", "HEAD"], text=True).strip()
    package = checkout / "aiter"
    functions = {path: _parameters(package, path, file) for path, (_, file) in stand_in.FUNCTIONS.items()}
    return {"commit": commit, "functions": dict(sorted(functions.items()))}


def _parameters(package: Path, path: str, file: str) -> str:
    module, _, name = path.rpartition(".")
    star_import = f"from .{file.removesuffix('.py').replace('/', '.')} import *"
    if module == "aiter" and star_import not in (package / "__init__.py").read_text():
        raise LookupError(f"AITER no longer exports the names in {file}")
    body = ast.parse((package / file).read_text()).body
    definitions = [node for node in body if isinstance(node, ast.FunctionDef) and node.name == name]
    if not definitions:
        raise LookupError(f"AITER's {file} no longer defines {name}")
    for node in ast.walk(definitions[-1].args):
        if isinstance(node, ast.arg):
            node.annotation = None
    return ast.unparse(definitions[-1].args)


if __name__ == "__main__":
    RECORD.write_text(json.dumps(read_checkout(Path(sys.argv[1])), indent=2) + "\n")
