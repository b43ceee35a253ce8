"""Call functions in a long-lived child process, for state that a process can set only once."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

_CHILDREN = {}


def _start(environment):
    os.environ.update(environment)
    import torch

    torch.set_num_threads(1)


def in_child(name, environment, function, *args, **keywords):
    """Call a module-level function in the child called `name`, which starts with these variables."""
    if name not in _CHILDREN:
        _CHILDREN[name] = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start, [environment])
    try:
        return _CHILDREN[name].submit(function, *args, **keywords).result()
    except BrokenProcessPool:  # a kernel's stray write; later tests get a new child
        del _CHILDREN[name]
        raise
