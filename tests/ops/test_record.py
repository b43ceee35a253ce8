import torch

from atomlike.ops.record import record
from atomlike.ops.select import make_ops


def test_buffers_are_reused_but_never_while_a_view_of_them_is_still_to_be_read():
    ops, x = make_ops(torch.device("cpu"), torch.float32, 1, "reference"), torch.rand(2, 8)

    def forward(ops):
        kept = ops.add(x, x)[:, :4]
        y = x
        for _ in range(20):
            y = ops.add(y, x)
        return [ops.add(kept, y[:, 4:])]

    recording = record(ops, forward)
    for call in recording.calls:
        ops.run(call)
    assert torch.equal(recording.outputs[0], forward(ops)[0])
    assert len({call.out.data_ptr() for call in recording.calls}) == 4
