"""Compiling the emulator on first use."""

import subprocess
import sys

import pytest

from atomlike.emulator import library
from atomlike.errors import ConfigError
from tests.support.processes import environment


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_without_a_compiler_the_error_says_what_is_needed(monkeypatch, compiler):
    monkeypatch.setenv("CXX", compiler)
    with pytest.raises(ConfigError, match=r"needs a C\+\+20 compiler"):
        library.load.__wrapped__()


def test_a_cache_that_cannot_be_written_is_named(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    with pytest.raises(ConfigError, match=r"cannot be kept in .*file/atomlike.*XDG_CACHE_HOME"):
        library.load.__wrapped__()


def test_nothing_is_compiled_until_it_is_used(tmp_path):
    imports = "import atomlike.worker.gpu, atomlike.mono.gpu, atomlike.emulator"
    subprocess.run([sys.executable, "-c", imports], env=environment({"XDG_CACHE_HOME": tmp_path}), check=True)
    assert not (tmp_path / "atomlike").exists()
