"""Call functions in a long-lived child process, for state that a process can set only once."""

import gc
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

_CHILDREN = {}


def with_torch_imported():
    """A context whose processes are forks of one that has imported torch, and done nothing else.

    They start in milliseconds, but with the environment that this process had when it started the first.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch"])
    return context


def _start(environment):
    os.environ.update(environment)
    import torch

    torch.set_num_threads(1)
    gc.freeze()  # so that no collection walks through torch


def in_child(name, environment, function, *args, **keywords):
    """Call a module-level function in the child called `name`, which starts with these variables."""
    if name not in _CHILDREN:
        _CHILDREN[name] = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start, [environment])
    try:
        return _CHILDREN[name].submit(function, *args, **keywords).result()
    except BrokenProcessPool:  # a kernel's stray write; later tests get a new child
        del _CHILDREN[name]
        raise
