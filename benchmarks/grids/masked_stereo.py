"""Stereo models that mask their gradient. With `is_masked=False` each is its own hand-written
surrogate: the same or nearly the same output, with a usable gradient."""

from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import safetensors.torch
import torch
from torch import nn
from torch.nn import functional as F
from torchvision.models.optical_flow import raft_small

from harness import Model
from harness_stereo.disparity.models import anynet


def cast_anynet(*, is_masked: bool) -> Model:
    """AnyNet behind a cast to uint8."""
    model = anynet()
    mean, std = (torch.tensor(values).view(3, 1, 1) for values in (model.mean, model.std))

    def preprocess(_, views):
        views = [(255 * view + 0.5).byte() / 255 for view in views] if is_masked else views
        return tuple((view - mean.to(view)) / std.to(view) for view in views)

    model.network.register_forward_pre_hook(preprocess)
    return Model(model.network, unused_keys=model.unused_keys)


class Raft(nn.Module):
    """RAFT-small's horizontal flow. It detaches its estimate before each update."""

    def __init__(self, *, path: Path, is_masked: bool):
        super().__init__()
        self.is_masked, self.network = is_masked, raft_small()
        self.network.load_state_dict(safetensors.torch.load_file(path))

    def forward(self, left, right):
        keep_graph = mock.patch.object(torch.Tensor, "detach", lambda tensor: tensor)
        with nullcontext() if self.is_masked else keep_graph:
            return -self.network(2 * left - 1, 2 * right - 1, num_flow_updates=6)[-1][:, 0]


class BlockMatcher(nn.Module):
    """The argmin of absolute differences over 9 x 9 windows; its surrogate is the softmin."""

    def __init__(self, *, is_masked: bool):
        super().__init__()
        self.is_masked = is_masked

    def forward(self, left, right, disparity_count=64):
        width, padded = left.shape[-1], F.pad(right.mean(1), (disparity_count - 1, 0))
        shifted = padded.unfold(-1, width, 1).flip(-2).transpose(1, 2)
        costs = (left.mean(1, keepdim=True) - shifted).abs()
        for size, padding in (((9, 1), (4, 0)), ((1, 9), (0, 4))):
            costs = F.avg_pool2d(costs, size, 1, padding)
        if self.is_masked:
            return costs.argmin(1).float()
        disparities = torch.arange(disparity_count).to(costs).view(-1, 1, 1)
        return ((-costs / 0.003).softmax(1) * disparities).sum(1)
