"""GSM8K accuracy of a running server, scored by lm-eval."""

import asyncio
import contextlib
import importlib.util
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import yaml

from atomlike import envs
from atomlike.bench.cell import Gsm8k
from atomlike.bench.client import Client
from atomlike.bench.settings import Workload
from atomlike.errors import ConfigError, EngineError

_SCORE = "exact_match,flexible-extract"
_LOCAL_TASK = "gsm8k_from_file"
_REQUEST_LIMIT_S = 1800


def lm_eval_folder() -> Path:
    found = importlib.util.find_spec("lm_eval")
    if found is None or found.origin is None:
        raise ConfigError("the gsm8k gate needs lm-eval: pip install 'lm-eval[api]'")
    return Path(found.origin).parent


async def score_gsm8k(
    gate: Gsm8k, url: str, model: str, api_key: str | None, concurrency: int, log: Callable[[str], None]
) -> float:
    async with Client(url, Workload(), api_key) as client:
        if await client.forced_acceptance_length() is not None:
            raise ConfigError(
                f"the gsm8k gate refuses {url}: it forces acceptance, so its text is meaningless"
            )
    server = {
        "model": model,
        "base_url": url + "/v1/completions",
        "num_concurrent": concurrency,
        "max_gen_toks": gate.max_tokens,
        "timeout": _REQUEST_LIMIT_S,
        "tokenizer_backend": "none",
        "tokenized_requests": False,
    }
    with tempfile.TemporaryDirectory() as scratch:
        args = ["--model", "local-completions", "--model_args", json.dumps(server), "--output_path", scratch]
        args += ["--num_fewshot", str(gate.shots), *(["--limit", str(gate.limit)] if gate.limit else [])]
        args += ["--tasks", _write_task(gate.data, Path(scratch)) if gate.data else "gsm8k"]
        offline = {"HF_DATASETS_OFFLINE": "1", "HF_DATASETS_CACHE": scratch} if gate.data else {}
        await _run_lm_eval(args, {"OPENAI_API_KEY": api_key or "none", **offline}, log)
        [report] = Path(scratch).rglob("results_*.json")
        [scores] = json.loads(report.read_text("utf-8"))["results"].values()
    return scores[_SCORE]


def _write_task(data: Path, folder: Path) -> str:
    """lm-eval's own GSM8K task, with its problems and its examples taken from `data`."""
    task = {
        "include": str(lm_eval_folder() / "tasks" / "gsm8k" / "gsm8k.yaml"),
        "task": _LOCAL_TASK,
        "dataset_path": "json",
        "dataset_name": None,
        "dataset_kwargs": {"data_files": {"test": str(data.resolve())}},
        "training_split": None,
        "fewshot_split": "test",
    }
    path = folder / f"{_LOCAL_TASK}.yaml"
    path.write_text(yaml.safe_dump(task))
    return str(path)


async def _run_lm_eval(args: list[str], env: dict[str, str], log: Callable[[str], None]) -> None:
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "lm_eval", *args),
        env=envs.for_child(env),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    try:
        output, _ = await process.communicate()
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
    lines = output.decode(errors="replace").strip().splitlines()
    for line in lines:
        log(f"[lm-eval] {line}")
    if process.returncode:
        raise EngineError(f"lm-eval exited with status {process.returncode}: {''.join(lines[-1:])}")
