"""Real children, started and spoken to through atomlike.ipc."""

import asyncio
import contextlib
import logging
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from atomlike import ipc
from atomlike.folders import make_folder
from tests.support.processes import environment, gone, wait_until

CHILD = "tests.ipc_child"


def test_sends_never_block_and_arrive_in_order():
    sizes = [32 << 20, *range(3000)]
    with ipc.Child(CHILD, "echo", str) as child:
        child.process.send_signal(signal.SIGSTOP)
        for size in sizes:
            child.send(bytes(size))
        assert child.receive(0.05) is None
        child.process.send_signal(signal.SIGCONT)
        assert [int(child.receive(60)) for _ in sizes] == sizes


def test_what_a_child_sent_comes_before_its_exit():
    with ipc.Child(CHILD, "echo", str) as other, ipc.Child(CHILD, "fail", str) as child:
        child.wait(60)
        assert ipc.receive_any([other, child]) == "last words"
        with pytest.raises(ipc.ChildExitError, match="exited with 3") as exited:
            ipc.receive_any([other, child])
        assert exited.value.child is child


def test_an_event_loop_gets_the_messages_and_then_the_exit():
    async def listen():
        seen, exited = [], asyncio.get_running_loop().create_future()
        with ipc.Child(CHILD, "fail", str) as child:
            child.subscribe(seen.append, lambda error: exited.set_result([*seen, error.status]))
            return await exited

    assert asyncio.run(listen()) == ["last words", 3]


def test_a_child_has_its_parents_log_level_and_module_path(monkeypatch, tmp_path, caplog):
    caplog.set_level(logging.ERROR, "atomlike")
    monkeypatch.syspath_prepend(tmp_path)
    with ipc.Child(CHILD, "describe", str, env={"GIVEN": "yes"}) as child:
        said = child.receive(60)
    assert said.startswith(f"{logging.ERROR} yes") and str(tmp_path) in said


def test_only_the_parent_stops_a_child():
    with ipc.Child(CHILD, "linger", str) as child:
        assert child.receive(60) == "ready"
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            child.process.send_signal(number)
        child.send(b"abc")
        assert child.receive(60) == "3"
        child.ask_to_stop()
        assert child.receive(60) == "asked to stop"
    assert child.status == -signal.SIGKILL


def test_nothing_is_left_after_a_close_or_a_failed_start(monkeypatch):
    ipc.Child(CHILD, "echo", str).close()  # the first child starts ZMQ's threads, which stay
    me, folders = psutil.Process(), [make_folder(), make_folder()]
    before = me.num_fds(), me.num_threads()
    ipc.Child(CHILD, "echo", str, folder=folders[0]).close()
    monkeypatch.setattr(sys, "executable", str(folders[0] / "gone"))
    with pytest.raises(FileNotFoundError):
        ipc.Child(CHILD, "echo", str, folder=folders[1])
    wait_until(
        lambda: me.num_fds() <= before[0] and me.num_threads() <= before[1], "descriptors to close", 10
    )
    assert not any(folder.exists() for folder in folders)


PARENT = f"""
import time
from atomlike import ipc
from atomlike.folders import make_folder
folder = make_folder()
child = ipc.Child({CHILD!r}, "echo", str, folder=folder)
print(child.process.pid, folder, flush=True)
time.sleep(600)
"""


def test_a_child_ends_and_cleans_up_when_its_parent_is_killed_while_it_starts():
    with subprocess.Popen(
        [sys.executable, "-c", PARENT], stdout=subprocess.PIPE, env=environment()
    ) as parent:
        pid, folder = parent.stdout.readline().decode().split()
        child = psutil.Process(int(pid))
        parent.kill()
    wait_until(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE, "the child to end")
    assert not Path(folder).exists()


CROWDED = f"""
import os, resource, time
from atomlike import ipc

def try_to_start():
    try:
        ipc.Child({CHILD!r}, "echo", str).close()
        return "started"
    except OSError:
        return "refused"

try_to_start()
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
held = []
try:
    while True:
        held.append(os.dup(0))
except OSError:
    pass
outcomes = set()
for _ in range(24):
    outcomes.add(try_to_start())
    os.close(held.pop())
# ZMQ frees a closed socket's descriptors in a background thread, so there may not be room at once.
deadline = time.monotonic() + 30
while (last := try_to_start()) == "refused" and time.monotonic() < deadline:
    time.sleep(0.1)
print("refused" in outcomes, last)
"""


def test_with_few_descriptors_left_a_start_fails_with_an_oserror():
    done = subprocess.run([sys.executable, "-c", CROWDED], capture_output=True, text=True, env=environment())
    assert (done.returncode, done.stdout) == (0, "True started\n"), done.stderr


def test_a_childs_arguments_may_have_any_integer_that_json_has():
    with ipc.Child(CHILD, 10**30, str) as child:
        assert child.receive(60) == str(10**30)


def exit_seen_by_a_loop(task, on_message):
    async def listen():
        exited = asyncio.get_running_loop().create_future()
        with ipc.Child(CHILD, task, str) as child:
            child.subscribe(on_message, exited.set_result)
            return await asyncio.wait_for(exited, 30)

    return asyncio.run(listen())


def test_an_error_in_the_reader_ends_the_child_and_is_reported_as_its_exit():
    def no_memory(message):
        raise MemoryError

    assert "could not be read: MemoryError" in str(exit_seen_by_a_loop(1, no_memory))


def test_an_exception_in_any_thread_ends_a_child(capfd):
    assert exit_seen_by_a_loop("lose a thread", print).status == 1
    assert "ZeroDivisionError" in capfd.readouterr().err


def test_a_message_that_zmq_drops_ends_the_child(monkeypatch, capfd):
    """ZMQ treats a message that is over its size limit just as one that it has no memory for."""
    monkeypatch.setattr(ipc, "_MAX_MESSAGE_BYTES", 1000)
    assert exit_seen_by_a_loop("flood", print).status == 1
    assert "a message to or from its parent was lost" in capfd.readouterr().err


def test_a_childs_own_children_and_their_folders_go_when_it_is_killed(temporary):
    with ipc.Child(CHILD, "nest", str, own_group=True) as child:
        grandchild = psutil.Process(int(child.receive(60)))
        grandchild.suspend()  # so that it can neither notice nor clean up
        try:
            child.process.kill()
            gone([grandchild])
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                grandchild.kill()
    assert not list(temporary.iterdir())


def test_the_next_start_removes_the_folder_of_a_family_that_was_killed_at_once(temporary):
    (temporary / "atomlike-other").mkdir()
    with subprocess.Popen(
        [sys.executable, "-c", PARENT], stdout=subprocess.PIPE, env=environment(), start_new_session=True
    ) as parent:
        pid, folder = parent.stdout.readline().decode().split()
        child = psutil.Process(int(pid))
        try:
            ipc.Child(CHILD, "echo", str).close()
            assert Path(folder).exists()
        finally:
            os.killpg(parent.pid, signal.SIGKILL)
    gone([child])
    ipc.Child(CHILD, "echo", str).close()
    assert [path.name for path in temporary.iterdir()] == ["atomlike-other"]
