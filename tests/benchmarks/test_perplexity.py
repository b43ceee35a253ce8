"""The q4_0 yardstick of benchmarks/perplexity.py, and its count of bits."""

import json

import pytest
import torch
from safetensors.torch import load_file

from benchmarks import perplexity, race_gguf
from tests.support.checkpoints import tiny

# These sizes fill q4_0's blocks and the CPU kernels' panels, so that nothing is padded.
WHOLE_BLOCKS = {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 32, "num_local_experts": 16}


def test_q4_0_counts_steps_from_the_signed_extreme_and_stores_a_float16_scale():
    blocks = torch.zeros(4, 32)
    blocks[0, :5] = torch.tensor([-8, 7.9, 2.4, 2.5, -2.5])
    blocks[1, :3] = torch.tensor([16, -15.9, 3.2])
    blocks[2, 0] = 8 + 2**-9
    wanted = torch.zeros(4, 32)
    wanted[0, :5] = torch.tensor([-8, 7, 2, 3, -2])
    wanted[1, :3] = torch.tensor([16, -14, 4])
    wanted[2, 0] = 8
    assert torch.equal(perplexity.round_as_q4_0(blocks.view(2, 64)), wanted.view(2, 64))


def test_the_yardstick_rounds_the_tensors_that_the_race_quantizes(tmp_path):
    folder = tiny("granitemoe", **WHOLE_BLOCKS)
    perplexity.save_q4_0(folder, tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    stored, rounded = (load_file(each / "model.safetensors") for each in (folder, tmp_path))
    assert stored.keys() == rounded.keys()
    for name, tensor in stored.items():
        for written in race_gguf.renamed(name, tensor.float().numpy(), config).items():
            assert torch.equal(rounded[name], tensor.float()) == race_gguf.stays_float32(*written), name


def test_the_bits_a_weight_leave_out_norms_and_routers():
    folder = tiny("granitemoe", **WHOLE_BLOCKS)
    threads = torch.get_num_threads()
    try:
        assert perplexity.bits_a_weight(folder, {"dtype": "float32"}) == pytest.approx(32, abs=0.02)
        assert 8 < perplexity.bits_a_weight(folder, {"quantization": "int8"}) < 9
    finally:
        torch.set_num_threads(threads)
