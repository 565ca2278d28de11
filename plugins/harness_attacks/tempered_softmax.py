"""Differentiates a model's softmax calls at a higher temperature. The outputs are unchanged.

A soft argmin has almost no gradient toward a distant candidate, such as a false stereo match.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from harness import Target


def temper_softmax(target: Target, temperature: float) -> Target:
    def forward(model: nn.Module, inputs: Tensor, ground_truth: Any) -> Any:
        with _TemperedSoftmax(temperature):
            return target.task.output(model, inputs, ground_truth)

    return target.with_task(replace(target.task, forward=forward))


class _TemperedSoftmax(TorchFunctionMode):
    def __init__(self, temperature: float) -> None:
        super().__init__()
        self.temperature = temperature

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        if func in (torch.softmax, Tensor.softmax, F.softmax) and args and output.requires_grad:
            tempered = func(args[0] / self.temperature, *args[1:], **(kwargs or {}))
            return output.detach() + (tempered - tempered.detach())
        return output
