import pytest
import torch
from torch import nn
from torch.nn import functional as F

from harness import Target, Task
from harness_attacks.tempered_softmax import temper_softmax


class SoftArgmax(nn.Module):
    def __init__(self, softmax):
        super().__init__()
        self.softmax = softmax

    def forward(self, scores):
        return self.softmax(20 * scores.flatten(1), dim=1) @ torch.arange(4.0)


@pytest.mark.parametrize("softmax", [torch.softmax, torch.Tensor.softmax, F.softmax])
def test_gradient_is_that_of_the_tempered_softmax_and_the_loss_is_unchanged(softmax):
    inputs, task = torch.rand(3, 1, 2, 2), Task(lambda output, _: output, [])
    target = Target.of(task, SoftArgmax(softmax), None, ["a", "b", "c"])
    result = temper_softmax(target, 4).evaluate(inputs)
    weights, values = (5 * inputs.flatten(1)).softmax(1), torch.arange(4.0)
    expected = 5 * weights * (values - (weights @ values)[:, None])
    torch.testing.assert_close(result.gradient.flatten(1), expected)
    assert result.loss.equal(target.evaluate(inputs).loss)
