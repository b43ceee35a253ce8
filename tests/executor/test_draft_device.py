"""Which GPU a draft model takes."""

import contextlib
from unittest import mock

import pytest
import torch

from atomlike.config import make_config
from atomlike.engine import main as engine
from atomlike.executor import uniproc
from atomlike.executor.startup import start_executor


class Placed(Exception):
    """Ends the start-up once the first model runner's device is known."""


@pytest.mark.parametrize(
    ("layout", "replica", "launcher", "gpu"),
    [
        ({"data_parallel_size": 4}, 3, {}, 3),
        ({"data_parallel_size": 2, "tensor_parallel_size": 4}, 1, {}, 4),
        ({"data_parallel_size": 4, "tensor_parallel_size": 2}, 3, {}, 6),
        ({"tensor_parallel_size": 8}, 0, {"WORLD_SIZE": "2", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"}, 4),
    ],
)
def test_a_draft_model_takes_its_replicas_first_gpu(monkeypatch, layout, replica, launcher, gpu):
    def place(config, parallel):
        raise Placed(config.model, parallel.device)

    for name, value in {"RANK": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1", **launcher}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(uniproc, "make_model_runner", place)
    config = make_config(model="target", method="draft", draft_model="draft", **layout)
    launch = mock.Mock(config=config, replica=replica)
    with pytest.raises(Placed) as placed, contextlib.ExitStack() as parts:
        engine._build(launch, start_executor, None, None, parts)
    assert placed.value.args == ("draft", torch.device("cuda", gpu))
