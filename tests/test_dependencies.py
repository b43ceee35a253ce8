"""pyproject.toml lists the packages that atomlike imports, and no others. `make smoke` tries their floors."""

import ast
import sys
import tomllib
import zipfile

import pytest
from packaging.utils import canonicalize_name

from ci import installs
from tests.support.processes import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
# The distributions that are not named after their module.
DISTRIBUTIONS = {
    "yaml": "pyyaml",
    "zmq": "pyzmq",
    "mori": "amd-mori",
    "dynamo": "ai-dynamo-runtime",
    "mooncake": "mooncake-transfer-engine-non-cuda",
    # uvicorn does not require the HTTP parser that this module of its own imports.
    "uvicorn.protocols.http.httptools_impl": "httptools",
}
# These serve features that say what to install when they are asked for.
OPTIONAL = {
    "triton": "triton",
    "mooncake-transfer-engine-non-cuda": "mooncake",
    "lmcache": "lmcache",
    "transformers": "remote-code",
    "amd-mori": "mori",
    "ai-dynamo-runtime": "dynamo",
}


def names(requirements):
    return {canonicalize_name(installs.name_of(requirement)) for requirement in requirements}


@pytest.fixture(scope="module")
def imported():
    """The distributions that the package imports anywhere, each with one file that does."""
    found = {}
    for file in sorted((ROOT / "atomlike").rglob("*.py")):
        for node in ast.walk(ast.parse(file.read_bytes())):
            modules = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            modules += [node.module] if isinstance(node, ast.ImportFrom) and not node.level else []
            for module in modules:
                top = module.partition(".")[0]
                if top != "atomlike" and top not in sys.stdlib_module_names:
                    name = DISTRIBUTIONS.get(module) or DISTRIBUTIONS.get(top) or canonicalize_name(top)
                    found.setdefault(name, str(file.relative_to(ROOT)))
    return found


def test_every_import_is_declared(imported):
    declared = names(PROJECT["dependencies"]) | OPTIONAL.keys()
    assert {name: file for name, file in imported.items() if name not in declared} == {}
    for name, extra in OPTIONAL.items():
        assert name in names(PROJECT["optional-dependencies"][extra])


def test_every_runtime_dependency_is_imported(imported):
    assert names(PROJECT["dependencies"]) - imported.keys() == set()


def test_every_dependency_but_torch_is_pinned_at_its_floor():
    assert names(installs.floors(PROJECT["dependencies"])) == names(PROJECT["dependencies"]) - {"torch"}
    assert installs.floors(["torch>=2.9", "tokenizers>=0.21,<1"]) == ["tokenizers==0.21"]
    with pytest.raises(ValueError, match="'rich' needs a floor"):
        installs.floors(["rich"])


def test_a_file_that_the_wheel_lacks_is_named(tmp_path):
    package = tmp_path / "package"
    package.mkdir()
    for name in "code.py", "code.pyc", "page.html":
        (package / name).touch()
    with zipfile.ZipFile(tmp_path / "some.whl", "w") as wheel:
        wheel.write(package / "code.py", "package/code.py")
    assert installs.left_out(tmp_path / "some.whl", package) == ["package/page.html"]
