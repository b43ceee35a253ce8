"""`atomlike chat`: talk to a running server from the terminal."""

import argparse
import contextlib
import http.client
import json
import sys
import urllib.error
import urllib.request
from collections.abc import Iterator
from typing import Any

from atomlike import envs
from atomlike.errors import ConfigError, EngineError, RequestError

_DIM, _PLAIN = "\x1b[2m", "\x1b[0m"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--url", default="http://127.0.0.1:8000", help="the server (default: %(default)s)")
    parser.add_argument("--api-key", metavar="KEY", help=f"default: {envs.API_KEY.name}")
    parser.add_argument("--system", metavar="TEXT", help="a system message")
    parser.add_argument("--temperature", type=float, default=0.7, metavar="X", help="default: %(default)s")
    parser.add_argument("--max-tokens", type=int, metavar="N", help="the longest answer; default: no limit")
    parser.epilog = "Ctrl-C stops an answer, /clear forgets the conversation, and Ctrl-D leaves."


def run(args: argparse.Namespace) -> int:
    try:
        with _open(args, "/v1/models") as reply:
            model = json.load(reply)["data"][0]["id"]
    except RequestError as error:
        raise ConfigError(f"{args.url} answered {error.status}: {error}") from None
    except (json.JSONDecodeError, UnicodeDecodeError, LookupError, TypeError):
        raise ConfigError(f"{args.url} does not list its models as an OpenAI server does") from None
    interactive = sys.stdin.isatty()
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  # Importing it gives input() editing and history.
        print(f"Chatting with {model}. Ctrl-C stops an answer, /clear starts again, Ctrl-D leaves.")
    opening = [{"role": "system", "content": args.system}] if args.system else []
    messages, refused = opening, False
    for line in _lines("> " if interactive else ""):
        if line == "/clear":
            messages = opening
            continue
        asked = [*messages, {"role": "user", "content": line}]
        body = {
            "model": model,
            "messages": asked,
            "temperature": args.temperature,
            "max_tokens": args.max_tokens,
        }
        try:
            messages = [*asked, {"role": "assistant", "content": _answer(args, body)}]
        except RequestError as error:
            print(f"atomlike chat: {error}", file=sys.stderr)
            refused = True
    return int(refused and not interactive)


def _lines(prompt: str) -> Iterator[str]:
    with contextlib.suppress(EOFError):
        while True:
            if line := input(prompt).strip():
                yield line


def _open(
    args: argparse.Namespace, path: str, body: dict[str, Any] | None = None
) -> http.client.HTTPResponse:
    base = (args.url if "://" in args.url else f"http://{args.url}").rstrip("/").removesuffix("/v1")
    headers = {"Content-Type": "application/json"}
    if key := args.api_key or envs.API_KEY.get():
        headers["Authorization"] = f"Bearer {key}"
    data = None if body is None else json.dumps(body).encode()
    try:
        return urllib.request.urlopen(urllib.request.Request(base + path, data, headers))
    except urllib.error.HTTPError as error:
        message = error.reason
        with contextlib.suppress(ValueError, LookupError, TypeError):
            message = json.load(error)["error"]["message"]
        raise RequestError(None, message, error.code) from None
    except (OSError, ValueError, http.client.HTTPException) as error:
        cause = getattr(error, "reason", error)
        raise ConfigError(
            f"cannot reach {base}: {cause}; start a server with `atomlike serve MODEL`"
        ) from None


def _answer(args: argparse.Namespace, body: dict[str, Any]) -> str:
    """Print the answer as it comes, and return what had come when it ended or was interrupted."""
    dim, plain = (_DIM, _PLAIN) if sys.stdout.isatty() else ("", "")
    answer, thought = "", False
    with (
        contextlib.suppress(KeyboardInterrupt),
        _open(args, "/v1/chat/completions", body | {"stream": True}) as reply,
    ):
        for delta in _deltas(reply):
            if reasoning := delta.get("reasoning_content"):
                thought = True
                print(dim + reasoning + plain, end="", flush=True)
            if content := delta.get("content"):
                print("\n\n" + content if thought and not answer else content, end="", flush=True)
                answer += content
    print()
    return answer


def _deltas(reply: http.client.HTTPResponse) -> Iterator[dict[str, Any]]:
    with contextlib.suppress(OSError, http.client.HTTPException):
        for line in reply:
            if line.startswith(b"data: [DONE]"):
                return
            if line.startswith(b"data: {"):
                chunk = json.loads(line[6:])
                if "error" in chunk:
                    raise RequestError(None, chunk["error"]["message"])
                yield from (choice["delta"] for choice in chunk["choices"])
    raise EngineError("the server closed the connection in the middle of an answer")
