"""The atomlike that is being described: its command, its servers and its Python API."""

import contextlib
import io
import logging
import os
import runpy
import sys
from functools import cached_property
from subprocess import CompletedProcess
from typing import NamedTuple
from unittest import mock

from tests.release.model import write_model
from tests.support import pd
from tests.support.checkpoints import tiny
from tests.support.processes import Service

API_KEY = "release-key"


def atomlike(*words, env=None):
    """Run `python -m atomlike` in this process. A child for each would spend minutes importing torch."""
    status, out, err = 0, io.StringIO(), io.StringIO()
    logger = logging.getLogger("atomlike")
    with contextlib.ExitStack() as stack:
        # The command sets up logging, which must not outlast it.
        stack.callback(logger.setLevel, logger.level)
        stack.enter_context(mock.patch.object(logging.getLogger(), "handlers", []))
        stack.enter_context(mock.patch.object(sys, "argv", ["atomlike", *map(str, words)]))
        stack.enter_context(mock.patch.dict(os.environ, env or {}))
        stack.enter_context(contextlib.redirect_stdout(out))
        stack.enter_context(contextlib.redirect_stderr(err))
        try:
            runpy.run_module("atomlike", run_name="__main__")
        except SystemExit as stop:
            status = stop.code or 0
    return CompletedProcess(words, status, out.getvalue(), err.getvalue())


class Servers(NamedTuple):
    plain: Service  # This one is left at its defaults, so that /server_info shows them.
    prefill: Service
    decode: Service
    router: Service


class Subject(contextlib.ExitStack):
    """Servers start when they are first needed, and stop when this is closed."""

    def __init__(self, scratch):
        super().__init__()
        self.scratch = scratch
        self.model = write_model(scratch / "model")

    @cached_property
    def servers(self):
        secrets = {"ATOMLIKE_API_KEY": API_KEY, "ATOMLIKE_PD_SECRET": "release-secret"}
        starting = (
            Service("serve", self.model, "--device", "cpu"),
            pd.prefill(self.model, "shm", "--device", "cpu", env=secrets | pd.SWITCHES["b64"]),
            self._decode(secrets),
        )
        plain, prefill, decode = self.enter_context(pd.running(*starting))
        return Servers(
            plain, prefill, decode, self.enter_context(pd.router([prefill], [decode], env=secrets))
        )

    def _decode(self, env):
        """Only its role is named, so that /server_info shows the other transfer settings' defaults."""
        flags = "--kv-transfer-config", '{"kv_role": "kv_consumer"}', "--torch-profiler-dir", self.scratch
        return pd.server(self.model, "--device", "cpu", *flags, env=env)

    def start_hybrid(self):
        """A server whose model and layout use the ops that one rank of a Llama does not."""
        return pd.server(tiny("kimi_k3"), "--device", "cpu", "-tp", 2, "-dcp", 2)

    @cached_property
    def llm(self):
        return self.start_llm(self.model)

    def start_llm(self, model):
        from atomlike import LLM

        return self.enter_context(LLM(model, device="cpu", threads=1, num_kv_blocks=512))
