"""A server on a host that is short of memory or disk, and what a stopped or killed server leaves behind."""

import contextlib
import resource
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.server.tools import connect, long_model, read_to_end
from tests.support.processes import Service, command, environment, free_port, gone, wait_until

SERVE = "serve", "--threads", 1, "--num-kv-blocks", 2000


@pytest.fixture(scope="module")
def model():
    """The checkpoint is found before `temporary` moves the folder for temporary files."""
    return long_model()


def test_with_no_folder_for_temporary_files_a_server_says_so_in_one_line(tmp_path):
    """Root can write to /tmp whatever its mode is, so this takes it off the list that Python tries."""
    script = (
        "import sys, tempfile; from atomlike.cli import main;"
        f"tempfile._candidate_tempdir_list = lambda: [{str(tmp_path / 'missing')!r}]; sys.exit(main())"
    )
    words = [sys.executable, "-c", script, "serve", long_model(), "--port", str(free_port())]
    done = subprocess.run(words, capture_output=True, text=True, env=environment(), timeout=120)
    [line] = done.stderr.splitlines()
    assert done.returncode == 1 and line.startswith("atomlike serve: cannot start") and "TMPDIR" in line


@pytest.mark.slow
def test_a_server_whose_output_is_on_a_full_disk_serves_and_exits_cleanly(monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    with Path("/dev/full").open("wb") as full, Service(*SERVE, long_model(), output=full) as server:
        assert server.json("/v1/completions", {"prompt": "a"})["choices"]
        server.process.terminate()
        assert server.process.wait(60) == 0


@pytest.mark.slow
def test_sigterm_while_two_stages_load_leaves_nothing(model, temporary):
    words = command(*SERVE, model, "-pp", 2, "--port", free_port())
    with psutil.Popen(words, env=environment(), stderr=subprocess.PIPE) as server:
        try:
            wait_until(lambda: len(server.children(recursive=True)) >= 3, "the ranks to start")
            family = server.children(recursive=True)
            server.terminate()
            log = server.communicate(timeout=60)[1]
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                server.kill()
    assert server.returncode == 0 and b"Traceback" not in log
    assert gone(family) and not list(temporary.glob("atomlike-*"))


@pytest.mark.slow
def test_a_killed_server_takes_its_children_and_their_folders_with_it(model, temporary):
    with Service(*SERVE, model) as server:
        server.json("/v1/completions", {"prompt": "a", "choice": ["b"], "padding": "x" * 99_000})
        family = server.family()
        assert len(family) == 4  # The others are the engine, a preprocess process and a grammar's trial.
        for process in family:
            if "atomlike.engine.structured_output.trial" in process.cmdline():
                process.suspend()  # Now only a kill can end it.
        server.process.kill()
        assert gone(family) and not list(temporary.glob("atomlike-*"))


@pytest.mark.slow
def test_a_server_that_runs_out_of_memory_fails_the_request_or_exits():
    with Service(*SERVE, long_model()) as server:
        assert server.json("/v1/completions", {"prompt": [5] * 300, "echo": True, "logprobs": 1})
        family = server.family()
        cap = family[0].memory_info().vms + (8 << 20)
        family[0].rlimit(resource.RLIMIT_AS, (cap, cap))
        for n in (128, 64):  # The first is over the limit on output, and the second only over the cap.
            body = {"prompt": [5] * 2000, "echo": True, "logprobs": 20, "n": n, "max_tokens": 1}
            reply = read_to_end(connect(server, "/v1/completions", body))
            assert not reply.startswith(b"HTTP/1.1 200")
        with contextlib.suppress(OSError):
            if server.request("/v1/completions", {"prompt": "a"})[0] == server.request("/health")[0] == 200:
                return
        assert server.process.wait(60) != 0 and gone(family)
