"""The pretended GPU notices each kind of wait, and computes what a CPU does."""

import pytest
import torch
from fake_gpu import FakeGpu
from torch import nn

WAITS = {
    "_local_scalar_dense": lambda x: bool(x.sum() > 0),
    "a copy to the host": lambda x: x.tolist(),
    "a blocking copy to the device": lambda x: x.new_tensor([1, 2]),
    "a blocking copy of indices to the device": lambda x: x[torch.arange(2)],
    "indexing by a mask": lambda x: x[x > 0],
    "nonzero": lambda x: x.nonzero(),
    "repeat_interleave without output_size": lambda x: x.repeat_interleave(x.long()),
}


@pytest.mark.parametrize("reason", WAITS)
def test_a_wait_is_noted_with_its_line(reason):
    with FakeGpu() as gpu:
        WAITS[reason](gpu.place(torch.ones(3)))
    (wait,) = gpu.waits
    assert wait.startswith(f"{reason}, at ") and "test_fake_gpu.py" in wait and "lambda x:" in wait


def test_what_does_not_wait_is_not_noted():
    with FakeGpu() as gpu:
        x = torch.ones(3).pin_memory().to("cuda", non_blocking=True)
        x[x > 0] = 2
        assert x.is_cuda and torch.ones(3).tolist() and x.repeat_interleave(2).held.tolist() == [2] * 6
        with pytest.raises(RuntimeError, match="on the host and on the device"):
            x + torch.ones(3)
    assert gpu.waits == []


class Listener(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.head = nn.GRU(4, 4), nn.Linear(4, 1)

    def forward(self, x):
        return None, self.head(self.gru(x)[0]).square().mean()


def test_a_step_moves_the_weights_as_on_a_cpu():
    model, x = Listener(), torch.randn(3, 2, 4)
    with FakeGpu() as gpu:
        moved = gpu.place(model)
        loss = gpu.step(moved, gpu.place([x]), [torch.optim.SGD(moved.parameters(), 1)], torch.float32)
    (expected := model(x)[1]).backward()
    torch.optim.SGD(model.parameters(), 1).step()
    torch.testing.assert_close([loss, *(each.held for each in moved.parameters())], [expected, *model.parameters()])
    assert gpu.waits == [] and gpu.operators["_cudnn_rnn.default"] == 1
