"""How a server starts, stops and reacts to its engine's death, and the `chat` command."""

import re
import signal
import socket
import subprocess
from pathlib import Path

import pytest

from atomlike.cli import main
from atomlike.errors import ConfigError
from atomlike.server.http import sockets
from tests.server.tools import CONTEXT, connect, long_model, read_to_end, refusal
from tests.support.processes import Service, command, environment, free_port, gone, patched, wait_until

ENDLESS = {"prompt": "a", "max_tokens": CONTEXT - 9, "ignore_eos": True}


def serve(*flags, **options):
    return Service(
        "serve", "--model", long_model(), "--threads", 1, "--num-kv-blocks", 20000, *flags, **options
    )


def test_a_taken_port_is_reported_before_the_model_is_looked_for(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert main(["serve", "/no/such/model", "--server_port", str(port)]) == 1
    assert f"cannot listen on 127.0.0.1:{port}" in capsys.readouterr().err


def test_a_port_is_held_while_its_server_loads():
    with sockets.reserve("127.0.0.1", 0) as loading, pytest.raises(ConfigError, match="cannot listen"):
        sockets.reserve(*loading.getsockname())


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "name a model"),
        (["a", "--model", "b"], "two models"),
        (["a", "--tool-call-parser", "x"], "--tool-call-parser 'x' is not one of"),
        (["a", "--port", "70000"], "port"),
        (["a", "--api-key", ""], "--api-key is empty"),
        (["a", "-tp", "0"], "tensor_parallel_size"),
    ],
)
def test_bad_flags_are_explained(capsys, words, cause):
    assert main(["serve", *words]) == 1
    assert cause in capsys.readouterr().err


def test_sigterm_finishes_running_streams_and_refuses_new_ones():
    with serve("--drain-timeout", 600) as server:
        assert f"curl {server.url}/v1/chat/completions" in server.log
        server.json("/tokenize", {"prompt": "x" * 99_000})
        family = server.family()
        [engine] = [process for process in family if "atomlike.engine.main" in process.cmdline()]
        engine.suspend()  # This keeps the stream running until the signal has come.
        connection = connect(server, "/v1/completions", {**ENDLESS, "max_tokens": 300, "stream": True})
        assert connection.recv(12) == b"HTTP/1.1 200"
        for process in family:  # A service manager signals every process.
            process.terminate()
        wait_until(lambda: "shutting down" in server.log, "the drain to begin")
        assert refusal(server, "/health", None)[0] == refusal(server, "/v1/completions", ENDLESS)[0] == 503
        engine.resume()
        assert b'"finish_reason":"length"' in read_to_end(connection)
        assert server.process.wait(60) == 0 and gone(family)


@pytest.mark.slow
def test_the_drain_has_a_deadline_and_the_port_can_be_used_again():
    port = free_port()
    with serve("--drain-timeout", 0.2, port=port) as server:
        connection = connect(server, "/v1/completions", {**ENDLESS, "stream": True})
        assert connection.recv(12) == b"HTTP/1.1 200"
        server.process.terminate()
        ending = read_to_end(connection)[-400:]
        assert b'"code":503' in ending and b"[DONE]" in ending
        assert server.process.wait(60) == 0
    with sockets.reserve("127.0.0.1", port) as again:
        sockets.listen(again)


@pytest.mark.slow
def test_sigterm_is_clean_with_clients_that_never_read():
    with serve("--drain-timeout", 0.2) as server:
        # Each chunk of /generate repeats those before it, so this soon fills the connection's buffers.
        body = {"text": "a", "stream": True, "return_logprob": True, "top_logprobs_num": 20}
        body["sampling_params"] = {"max_new_tokens": 5000, "ignore_eos": True}
        with connect(server, "/generate", body), connect(server, "/generate", {}, length=99):
            wait_until(lambda: "back-pressure" in server.log, "the stream to block")
            server.process.terminate()
            assert server.process.wait(60) == 0
        assert "Traceback" not in server.log and "ERROR" not in server.log


@pytest.mark.slow
def test_a_frozen_engine_fails_health_and_a_dead_one_ends_the_server(tmp_path):
    impatient = "from atomlike.frontend import engine_process\nengine_process._SILENCE_S = 3\n"
    with serve("--torch-profiler-dir", tmp_path, env=patched(tmp_path, impatient)) as server:
        server.json("/start_profile", {})
        server.json("/v1/completions", {"prompt": "a"})
        [trace] = server.json("/stop_profile", {})["traces"]
        assert Path(trace).stat().st_size > 0
        family = server.family()
        streamed, whole = (
            connect(server, "/v1/completions", {**ENDLESS, "stream": on}) for on in (True, False)
        )
        wait_until(lambda: server.metric("requests_running") == 2, "both to run")
        family[1].send_signal(signal.SIGSTOP)
        wait_until(lambda: server.request("/health")[0] == 503, "health to fail")
        family[1].kill()
        assert b'data: {"error"' in read_to_end(streamed)[-600:]
        assert read_to_end(whole).startswith(b"HTTP/1.1 503")
        assert server.process.wait(60) == 1 and gone(family)
        assert "the engine has stopped" in server.log


def chat(url, typed):
    words = command("chat", "--url", url, "--max-tokens", 12, "--temperature", 0)
    return subprocess.run(words, input=typed, capture_output=True, text=True, env=environment(), timeout=120)


def test_chat_keeps_the_conversation_until_it_is_cleared(server):
    seen = len(server.log)
    result = chat(server.url + "/v1", "Hi\nHi\n/clear\nHi\n")
    first, second, third = map(int, re.findall(r"chatcmpl\S+ (\d+) tokens in", server.log[seen:]))
    assert result.returncode == 0 and first == third < second
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 12, "temperature": 0}
    answer = server.json("/v1/chat/completions", body)["choices"][0]["message"]["content"]
    assert result.stdout.startswith(answer.replace("\r", "\n"))


def test_chat_says_why_it_cannot_talk(keyed, capsys):
    assert main(["chat", "--url", f"127.0.0.1:{free_port()}"]) == main(["chat", "--url", keyed.url]) == 1
    said = capsys.readouterr().err
    assert "cannot reach" in said and "401: a valid API key" in said
