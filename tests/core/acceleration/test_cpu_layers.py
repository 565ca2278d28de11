import copy
from unittest.mock import Mock

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch import nn

from harness.acceleration.cpu import linear
from harness.acceleration.passes import select_passes


def convert_copy(layer):
    converted = copy.deepcopy(layer.requires_grad_(False))
    for apply_pass in select_passes(torch.device("cpu"), {}).values():
        apply_pass(converted)
    return converted


def differentiate(layer, inputs):
    inputs = inputs.clone().requires_grad_()
    output = layer(inputs)
    return output, torch.autograd.grad(output.sin().sum(), inputs)[0]


@given(
    channels=st.integers(1, 5),
    kernel=st.tuples(st.integers(1, 7), st.integers(1, 7)),
    stride=st.integers(1, 2),
    padding=st.tuples(st.integers(0, 3), st.integers(0, 3)),
    size=st.tuples(st.sampled_from([1, 2, 7, 8]), st.sampled_from([1, 2, 7, 8])),
    bias=st.booleans(),
)
@pytest.mark.parametrize("stem", [False, True])
def test_fast_conv_equals_torch(stem, channels, kernel, stride, padding, size, bias):
    if stem:
        channels, stride, size = 3, 2, (size[0] + 6, size[1] + 6)
    assume(all(s + 2 * p >= k for s, p, k in zip(size, padding, kernel, strict=True)))
    conv = nn.Conv2d(channels, 6, kernel, stride, padding, bias=bias)
    converted, inputs = convert_copy(conv), torch.rand(3, channels, *size)
    torch.testing.assert_close(differentiate(converted, inputs), differentiate(conv, inputs))


@pytest.fixture
def onednn_kernel(monkeypatch):
    """Records the calls of the kernel, which is enabled at every size and on any CPU."""
    monkeypatch.setattr(linear, "_MIN_MULTIPLICATIONS", 0)
    monkeypatch.setattr(linear, "MKL_IS_FASTEST", False)
    monkeypatch.setattr(linear, "_multiply", kernel := Mock(wraps=linear._multiply))
    return kernel


@pytest.mark.parametrize("shape", [(1, 256), (300, 256), (3, 50, 256)])
@pytest.mark.parametrize("bias", [True, False])
def test_fast_linear_equals_torch(onednn_kernel, shape, bias):
    model, inputs = nn.Sequential(nn.Linear(256, 100, bias), nn.ReLU(True)), torch.randn(shape)
    actual = differentiate(convert_copy(model), inputs)
    assert onednn_kernel.call_count == 2  # forward and backward
    torch.testing.assert_close(actual, differentiate(model, inputs))


def test_a_small_output_conv_runs_one_product_per_pixel_at_each_size(onednn_kernel):
    model = nn.Sequential(nn.Conv2d(4, 6, 3, padding=1), nn.ReLU(True))
    converted = convert_copy(model)
    for size, product_count in [((2, 2), 4), ((1, 1), 1), ((1, 3), 3), ((3, 3), 0), ((2, 2), 4)]:
        onednn_kernel.reset_mock()
        inputs = torch.randn(3, 4, *size)
        torch.testing.assert_close(differentiate(converted, inputs), differentiate(model, inputs))
        assert onednn_kernel.call_count == 2 * product_count


@pytest.mark.parametrize("depth", [1, 5, 12])
@pytest.mark.parametrize(
    ("options", "class_name"),
    [
        ({"kernel_size": 3, "padding": 1}, "FastConv3d"),
        ({"kernel_size": (5, 3, 1), "padding": (2, 1, 0), "bias": False}, "FastConv3d"),
        ({"kernel_size": 3, "padding": "same"}, "FastConv3d"),
        ({"kernel_size": 3, "padding": 1, "stride": 2}, "ChannelsLastConv3d"),
        ({"kernel_size": 3, "padding": 1, "padding_mode": "replicate"}, "ChannelsLastConv3d"),
    ],
)
@pytest.mark.parametrize("inplace", [False, True])
def test_fast_conv3d_equals_torch(depth, options, class_name, inplace):
    model = nn.Sequential(nn.Conv3d(3, 4, **options), nn.LeakyReLU(0.2, inplace))
    converted = convert_copy(model)
    assert type(converted[0]).__name__ == class_name
    volume = torch.randn(2, 3, depth, 6, 7, requires_grad=True)
    outputs = model(volume), converted(volume)
    grad_output = torch.randn_like(outputs[0])
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(o, volume, grad_output) for o in outputs))
