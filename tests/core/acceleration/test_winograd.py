import copy
from unittest.mock import Mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from harness.acceleration.cpu import winograd
from harness.acceleration.layers import FastConv2d
from harness.acceleration.training_layers import TrainingConv2d


@given(st.integers(2, 16), st.integers(2, 16), st.integers(1, 3), st.booleans())
def test_outputs_and_gradients_equal_a_direct_convolution(height, width, count, has_bias):
    images = torch.randn(count, 3, height, width, dtype=torch.float64, requires_grad=True)
    weight = torch.randn(5, 3, 3, 3, dtype=torch.float64, requires_grad=True)
    bias = torch.randn(5, dtype=torch.float64) if has_bias else None

    def differentiate(output):
        return output, torch.autograd.grad(output.relu_().sin().sum(), [images, weight])

    actual = winograd.convolve(images, winograd.transform_weight(weight, images.shape[2:]), bias)
    torch.testing.assert_close(
        differentiate(actual), differentiate(F.conv2d(images, weight, bias, padding=1))
    )


@pytest.mark.parametrize("layer_class", [FastConv2d, TrainingConv2d])
@pytest.mark.parametrize("side", [2, 4, 7, 14])
def test_converted_layers_use_it_and_keep_float32_precision(side, layer_class, monkeypatch):
    monkeypatch.setattr(winograd, "MKL_IS_FASTEST", True)
    monkeypatch.setattr(winograd, "convolve", convolve := Mock(wraps=winograd.convolve))
    original, images = nn.Conv2d(64, 64, 3, padding=1), torch.randn(32, 64, side, side)
    converted = copy.deepcopy(original).requires_grad_(not layer_class.is_frozen)
    assert layer_class.convert_layer(converted) and winograd.convert_layer(converted)
    expected = original.double()(images.double())
    assert (converted(images) - expected).abs().max() < 1e-5 * expected.abs().max()
    assert convolve.call_count == 1
    with torch.autocast("cpu", torch.bfloat16):
        converted(images)
    assert convolve.call_count == 1
