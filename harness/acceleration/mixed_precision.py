"""Runs a classifier in 16 bits, with float32 inputs, logits and gradients."""

import torch
from torch import Tensor, nn

from harness.acceleration.comparison import Predict
from harness.utils.device import has_bfloat16

# Of the largest logit gradient. float16 then covers gradients from 2e-7 to 256 times that.
_GRADIENT_SCALE = 256
_MIN_GRADIENT = 1e-30


def select_dtype(device: torch.device) -> torch.dtype | None:
    """float16 is preferred, since bfloat16 rounds away most of a 1/255 step."""
    if device.type != "cpu":
        return torch.float16
    return torch.bfloat16 if has_bfloat16(device) else None


def cast_weights(model: nn.Module, dtype: torch.dtype) -> None:
    """Convert the weights that autocast would convert in each pass."""
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            for parameter in layer.parameters(recurse=False):
                parameter.data = parameter.data.to(dtype)


def add_autocast(predict: Predict, dtype: torch.dtype) -> Predict:
    def predict_in_autocast(inputs: Tensor) -> Tensor:
        with torch.autocast(inputs.device.type, dtype, cache_enabled=False):
            return predict(inputs).float()

    return predict_in_autocast


def add_loss_scaling(predict: Predict) -> Predict:
    """Scale each row's gradient in between, since a confident model's would underflow."""

    def predict_with_scaling(inputs: Tensor) -> Tensor:
        if not (inputs.requires_grad and torch.is_grad_enabled()):
            return predict(inputs)
        inputs, scales = inputs.view_as(inputs), []

        def apply_scale(gradient: Tensor) -> Tensor:
            scales.append(_GRADIENT_SCALE / gradient.abs().amax(1, True).clamp_min(_MIN_GRADIENT))
            return gradient * scales[-1]

        inputs.register_hook(lambda g: g / scales.pop().view(-1, *[1] * (g.dim() - 1)))
        (logits := predict(inputs)).register_hook(apply_scale)
        return logits

    return predict_with_scaling
