"""AITER's build locks, and its prebuilt modules."""

import errno
import fcntl
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from atomlike.ops import aiter
from atomlike.ops.aiter.build_lock import BUILD_LIMIT_S, BuildLock
from tests.ops.aiter import stand_in

BUILDER = """
import os, socket, sys
from atomlike.ops.aiter.build_lock import BuildLock
socket.gethostname, os.getpid = lambda: sys.argv[2], lambda: sys.argv[3]
lock = BuildLock(sys.argv[1])
print(lock.try_acquire(), flush=True)
input()
lock.release()
"""
NO_SUCH_PID = 2**22 + 1
PATIENCE_S = 1  # several turns of a wait


@pytest.fixture
def lock(tmp_path):
    return tmp_path / "lock_module_quant"


@pytest.fixture
def start_waiting(lock):
    def waiter():
        baton = BuildLock(str(lock))
        assert not baton.try_acquire()
        return baton.wait(), baton

    with ThreadPoolExecutor() as pool:
        yield lambda: pool.submit(waiter)
        lock.unlink(missing_ok=True)  # ends the waits of a test that failed


@pytest.fixture
def start_builder(lock):
    """A process that holds the lock under the host name and id that it would have in some container."""
    started = []

    def start(host, pid):
        command = [sys.executable, "-c", BUILDER, str(lock), host, str(pid)]
        started.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True))
        assert started[-1].stdout.readline() == "True\n"
        return started[-1]

    yield start
    for builder in started:
        builder.kill()
        builder.wait()


def make_old(lock, seconds=BUILD_LIMIT_S + 60):
    os.utime(lock, (0, time.time() - seconds))


@pytest.mark.parametrize("host", ["another-container", socket.gethostname()], ids=["other_host", "same_host"])
def test_a_live_builder_is_waited_for_however_old_its_lock(lock, start_builder, start_waiting, host):
    builder = start_builder(host, NO_SUCH_PID)
    make_old(lock)
    waiter = start_waiting()
    assert not wait([waiter], PATIENCE_S).done
    builder.communicate("\n")
    assert waiter.result(10)[0] and not lock.exists()


@pytest.mark.parametrize("host", ["another-container", socket.gethostname()], ids=["other_host", "reused_id"])
def test_one_waiter_takes_over_from_a_dead_builder_and_the_others_wait_on(start_builder, start_waiting, host):
    builder = start_builder(host, os.getpid())
    waiters = [start_waiting() for _ in range(4)]
    builder.kill()
    [successor] = wait(waiters, 10, "FIRST_COMPLETED").done
    finished, baton = successor.result()
    assert not finished and baton.try_acquire()
    others = [waiter for waiter in waiters if waiter is not successor]
    assert not wait(others, PATIENCE_S).done
    baton.release()
    assert all(waiter.result(10)[0] for waiter in others)


@pytest.mark.parametrize("contents", [f"{NO_SUCH_PID}\n{socket.gethostname()}\n", ""], ids=["named", "empty"])
def test_another_programs_dead_builder_is_not_waited_for(lock, start_waiting, contents):
    lock.write_text(contents)
    make_old(lock, 60)
    finished, baton = start_waiting().result(10)
    baton.release()
    assert not finished and not lock.exists()


@pytest.mark.parametrize("contents", ["7\nanother-host\n", ""], ids=["named", "empty"])
def test_another_programs_recent_lock_is_waited_for(lock, start_waiting, contents):
    lock.write_text(contents)
    waiter = start_waiting()
    assert not wait([waiter], PATIENCE_S).done
    lock.unlink()
    assert waiter.result(10)[0]


def test_the_wait_for_a_builder_that_cannot_be_checked_is_bounded(lock, start_waiting):
    lock.write_text("7\nanother-host\n")
    make_old(lock)
    with pytest.raises(TimeoutError, match=f"{lock} is 31 minutes old"):
        start_waiting().result(10)


def test_the_lock_works_on_a_file_system_without_flock(lock, start_waiting, monkeypatch):
    def refuse(fd, operation):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", refuse)
    builder = BuildLock(str(lock))
    assert builder.try_acquire()
    waiter = start_waiting()
    assert not wait([waiter], PATIENCE_S).done
    builder.release()
    assert waiter.result(10)[0]


@pytest.fixture
def jit(tmp_path, monkeypatch):
    """The `jit` folder of a package laid out like AITER, which notes what it finds while it is imported."""
    folder = tmp_path / "aiter" / "jit"
    (folder / "utils").mkdir(parents=True)
    (folder / "utils" / "file_baton.py").write_text("class FileBaton: ...")
    (folder / "utils" / "cpp_extension.py").write_text("from file_baton import FileBaton")
    (folder / "core.py").write_text(
        f"import sys; sys.path.insert(0, {str(folder / 'utils')!r})\n"
        "import cpp_extension\n"
        "from file_baton import FileBaton\n"
    )
    (folder.parent / "__init__.py").write_text(
        "import glob, os\n"
        "from .jit import core\n"
        "dtypes, locks = None, {core.FileBaton, core.cpp_extension.FileBaton}\n"
        "modules = glob.glob('*.so', root_dir=os.environ['AITER_JIT_DIR'])\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("AITER_JIT_DIR", str(tmp_path / "cache"))
    with stand_in.apart():
        yield folder


def test_both_of_aiters_locks_are_replaced_before_its_import_builds_anything(jit):
    assert aiter.problem() is None
    assert sys.modules["aiter"].locks == {BuildLock}


def test_the_locks_are_replaced_in_an_aiter_that_was_imported_first(jit):
    core = __import__("aiter").core
    assert aiter.problem() is None
    assert core.FileBaton is core.cpp_extension.FileBaton is BuildLock


def test_prebuilt_modules_are_in_an_empty_cache_before_aiter_is_imported(jit, tmp_path):
    (jit / "module_quant.so").write_text("prebuilt")
    assert aiter.problem() is None
    assert sys.modules["aiter"].modules == ["module_quant.so"]
    assert (tmp_path / "cache" / "module_quant.so").read_text() == "prebuilt"


def test_a_kept_cache_keeps_its_own_builds_and_loses_links_to_nothing(jit, tmp_path):
    (cache := tmp_path / "cache").mkdir()
    (jit / "module_quant.so").write_text("prebuilt")
    (cache / "module_quant.so").write_text("built for this GPU")
    (cache / "module_activation.so").symlink_to(jit / "module_activation.so")
    assert aiter.problem() is None
    assert {file.name: file.read_text() for file in cache.iterdir()} == {
        "module_quant.so": "built for this GPU"
    }


def test_a_module_that_is_being_rebuilt_is_not_linked(jit, tmp_path):
    (jit / "module_quant.so").write_text("prebuilt for another GPU")
    (tmp_path / "cache" / "build" / "module_quant").mkdir(parents=True)
    assert aiter.problem() is None
    assert sys.modules["aiter"].modules == []


def test_a_cache_that_takes_no_links_is_only_a_warning(jit, tmp_path, caplog):
    (tmp_path / "cache").write_text("a file, not a folder")
    assert aiter.problem() is None
    assert "cannot link AITER's prebuilt modules" in caplog.text
