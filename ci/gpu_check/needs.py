"""Which packages and builds a step lacks, found by reading imports, with nothing imported."""

import ast
import importlib.machinery
import importlib.metadata
import importlib.util
import re
import shutil
import sys
import tomllib
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

from atomlike import envs
from ci.gpu_check import ROOT

CPU_KERNELS = "the CPU kernels"
C_COMPILER = "a C compiler"
_DISTRIBUTIONS = {"zmq": "pyzmq", "yaml": "PyYAML", "prometheus_client": "prometheus-client"}
# What a module needs beyond the imports at its top: it imports these late, or starts them as programs.
_LATE = {
    "atomlike.cli.serve": ("atomlike.engine.main", "atomlike.server.app", "atomlike.server.http.listener"),
    "atomlike.server.http.listener": ("httptools",),
    "atomlike.worker.main": ("atomlike.worker.startup", "atomlike.worker.gpu"),
    "atomlike.ops.select": ("atomlike.ops.triton",),
    "ci.gpu_check.serve": ("atomlike.cli.serve",),
    "tests.support.checkpoints": ("transformers", "tokenizers"),
    "tests.support.processes": ("atomlike.cli.serve",),
    "tests.worker.gpu.script": (CPU_KERNELS,),  # its expected results come from them
    "triton": (C_COMPILER,),  # Triton builds its launcher on first use
}


def _file_of(module: str) -> Path | None:
    path = ROOT.joinpath(*module.split("."))
    return next((file for file in (path / "__init__.py", path.with_suffix(".py")) if file.is_file()), None)


@cache
def _imports(module: str) -> list[str]:
    """Names that the module's top level imports. Of `from a import b`, `a.b` may or may not be a module."""
    names, file = list(_LATE.get(module, ())), _file_of(module)
    for node in ast.parse(file.read_bytes()).body if file else ():
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    return names + ([module.rpartition(".")[0]] if "." in module else [])


def reached(modules: Iterable[str]) -> set[str]:
    """These modules, and all that they need in turn."""
    seen, waiting = set[str](), list(modules)
    while waiting:
        if (module := waiting.pop()) not in seen:
            seen.add(module)
            waiting += _imports(module)
    return seen


def _is_here(name: str) -> bool:
    if name == CPU_KERNELS:
        suffixes = importlib.machinery.EXTENSION_SUFFIXES
        return any((ROOT / f"atomlike/ops/cpu/_portable{suffix}").exists() for suffix in suffixes)
    if name == C_COMPILER:
        return any(map(shutil.which, (envs.foreign("CC") or "gcc", "clang")))
    return name in sys.stdlib_module_names or (ROOT / name).is_dir() or bool(importlib.util.find_spec(name))


def missing(*modules: str) -> list[str]:
    """Packages have the names that pip knows them by."""
    absent = (name for name in reached(modules) if "." not in name and not _is_here(name))
    return sorted((_DISTRIBUTIONS.get(name, name) for name in absent), key=str.lower)


def gpu_test_modules() -> list[str]:
    """Those that may hold tests marked `gpu`. Collecting the others would need every development package."""
    files = (file.relative_to(ROOT) for file in sorted(ROOT.glob("tests/**/test_*.py")))
    marked = re.compile(r"\bmark\.gpu\b|^from tests\.support\.devices import", re.MULTILINE)
    return [
        ".".join(file.with_suffix("").parts) for file in files if marked.search((ROOT / file).read_text())
    ]


def outdated() -> Iterator[str]:
    """Installed packages that are older than pyproject.toml asks for. They are tried all the same."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    for requirement in (*project["dependencies"], *extras["triton"], *extras["dev"]):
        if not (floor := re.match(r"([\w-]+)>=([\d.]+)", requirement)):
            continue
        try:
            version = importlib.metadata.version(floor[1])
        except importlib.metadata.PackageNotFoundError:
            continue
        if _numbers(version) < _numbers(floor[2]):
            yield f"{floor[1]} {version} is older than {floor[2]}, which atomlike asks for."


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]


def remedies(absent: Iterable[str]) -> Iterator[str]:
    absent = set(absent)
    if packages := sorted(absent - {CPU_KERNELS, C_COMPILER}, key=str.lower):
        yield f"To add the packages: `pip install {' '.join(packages)}`."
    if CPU_KERNELS in absent:
        yield "To build the CPU kernels, with pybind11 and g++: `python setup.py build_ext --inplace`."
    if C_COMPILER in absent:
        yield "Triton needs gcc or clang on the PATH, or a compiler named in CC."
