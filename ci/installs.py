"""`make smoke`: install atomlike as a user would, and run the smoke cell from outside the checkout.

python -m ci.installs [newest] [floors] [--wheel FILE] [--keep DIR]

One wheel is built, by way of the sdist. It goes into a new environment with only its runtime dependencies:
at their newest versions, and again at the lowest that pyproject.toml allows. Both environments borrow this
interpreter's torch, which can be several gigabytes, so torch's own floor is not tried.
"""

import argparse
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
import tomllib
import venv
import zipfile
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).parents[1]
_KINDS = ("newest", "floors")
_COMMAND_SECONDS = 600
# The smoke cell only streams completions. These parts of tests/release reach the other dependencies too.
_RELEASE_TESTS = "requests or server or router or metrics or tokens or results"
_TEST_TOOLS = ("psutil", "pytest", "pytest-timeout", "safetensors")


def name_of(requirement: str) -> str:
    return re.split(r"[^\w.-]", requirement, maxsplit=1)[0]


def floors(requirements: list[str]) -> list[str]:
    """Pins for the lowest allowed version of each requirement but torch."""
    pins = []
    for requirement in requirements:
        if (floor := re.search(r">=\s*([\w.]+)", requirement)) is None:
            raise ValueError(f"{requirement!r} needs a floor, written with >=")
        if name_of(requirement) != "torch":
            pins.append(f"{name_of(requirement)}=={floor[1]}")
    return pins


def left_out(wheel: Path, package: Path) -> list[str]:
    """The package's files that the wheel lacks. The smoke cell would notice only a few of them."""
    with zipfile.ZipFile(wheel) as archive:
        packed = set(archive.namelist())
    files = (path for path in package.rglob("*") if path.is_file() and path.suffix not in (".pyc", ".so"))
    return sorted({path.relative_to(package.parent).as_posix() for path in files} - packed)


def _run(*words: object, cwd: Path) -> None:
    # Without PYTHONPATH, only what has been installed can be imported. An old package can make a request
    # hang, and `timeout` sends SIGTERM, on which a cell stops its servers.
    prefix = ["env", "-u", "PYTHONPATH", "timeout", "--foreground", "--verbose", str(_COMMAND_SECONDS)]
    command = [str(word) for word in words]
    if status := subprocess.run([*prefix, *command], cwd=cwd).returncode:
        sys.exit(f"`{' '.join(command)}` ended with status {status}")


def _new_environment(folder: Path) -> Path:
    venv.create(folder, symlinks=True)
    return folder / "bin/python"


def _install(python: Path, *requirements: object) -> None:
    options = "--quiet", "--disable-pip-version-check", "--no-compile"
    _run(sys.executable, "-m", "pip", "--python", python, "install", *options, *requirements, cwd=ROOT)


def _build_wheel(scratch: Path) -> Path:
    python = _new_environment(scratch / "builder")
    _install(python, "build", "pip")
    # Asked for neither, `build` makes the sdist, and then the wheel from the unpacked sdist.
    command = [python, "-m", "build", "--outdir", scratch / "dist", ROOT]
    built = subprocess.run(command, cwd=scratch, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if built.returncode:
        sys.exit(f"{built.stdout}\nThe wheel could not be built.")
    [wheel] = (scratch / "dist").glob("*.whl")
    return wheel


def _link_torch(folder: Path) -> Path:
    """Fill `folder` with links to torch and the packages that it needs, and to nothing else.

    The folder lies outside the environments, so pip counts these as installed and never removes one.
    """
    folder.mkdir()
    wanted, seen = ["torch"], set()
    while wanted:
        requirement = wanted.pop()
        if requirement in seen:
            continue
        seen.add(requirement)
        for found in list(metadata.distributions(name=name_of(requirement)))[:1]:
            for top in {file.parts[0] for file in found.files or ()} - {"..", "__pycache__"}:
                if not (folder / top).is_symlink():
                    (folder / top).symlink_to(str(found.locate_file(top)))
            # An extra's packages are needed only if the requirement names an extra, as CUDA builds' do.
            wanted += [each for each in found.requires or () if "[" in requirement or "extra" not in each]
    return folder


def _check(kind: str, wheel: Path, torch: Path, folder: Path) -> None:
    python = _new_environment(folder / "venv")
    packages = sysconfig.get_path("purelib", "venv", {"base": str(folder / "venv")})
    Path(packages, "torch.pth").write_text(f"{torch}\n")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    pins = floors(project["dependencies"]) if kind == "floors" else []
    _install(python, wheel, *pins)

    shutil.copytree(ROOT / "recipes", folder / "recipes")
    (folder / "ci").mkdir()
    shutil.copy(ROOT / "ci/cpu-smoke.yaml", folder / "ci")
    atomlike, out = python.with_name("atomlike"), ROOT / "build/smoke" / kind
    _run(atomlike, "cells", "run", "ci/cpu-smoke.yaml", "--out", out, cwd=folder)
    _run(atomlike, "cells", "report", out, cwd=folder)
    if kind == "floors":
        _install(python, *_TEST_TOOLS, *pins)
        _run(python, "-m", "pytest", "-q", "tests/release", "-k", _RELEASE_TESTS, cwd=ROOT)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kinds", nargs="*", metavar="KIND", help="newest or floors; default: both")
    parser.add_argument("--wheel", type=Path, metavar="FILE", help="use this wheel, and build none")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="a new folder to leave everything in")
    args = parser.parse_args()
    if unknown := set(args.kinds) - set(_KINDS):
        parser.error(f"{unknown.pop()!r} is neither newest nor floors")
    if args.keep and args.keep.exists():
        parser.error(f"{args.keep} exists")

    with tempfile.TemporaryDirectory(prefix="atomlike-installs-") as temporary:
        scratch = args.keep.resolve() if args.keep else Path(temporary)
        scratch.mkdir(parents=True, exist_ok=True)
        started = time.monotonic()
        wheel = args.wheel.resolve() if args.wheel else _build_wheel(scratch)
        if missing := left_out(wheel, ROOT / "atomlike"):
            sys.exit(f"{wheel.name} lacks {', '.join(missing)}; see package-data in pyproject.toml")
        print(f"{wheel.name} is ready after {time.monotonic() - started:.0f} s", flush=True)
        torch = _link_torch(scratch / "torch")
        for kind in dict.fromkeys(args.kinds or _KINDS):
            started = time.monotonic()
            _check(kind, wheel, torch, scratch / kind)
            print(f"{kind}: passed in {time.monotonic() - started:.0f} s", flush=True)


if __name__ == "__main__":
    main()
