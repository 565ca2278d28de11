"""Surrogate gradients, against the gradient of the same network without gradient masking."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from harness.surrogates.bpda import Surrogate, find_surrogates
from harness.surrogates.gradient_rules import GradientPlan
from support.helpers import create_target
from support.masked_networks import (
    MASK_NAMES,
    Network,
    build_masked_network,
    detach_at_low_confidence,
    round_trip_png,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*quantized.*")


def make_images(*shape):
    generator = torch.Generator().manual_seed(1)
    return torch.randint(256, shape, generator=generator) / 255


@pytest.fixture
def layers():
    body = nn.Conv2d(3, 6, 3)
    head = nn.Sequential(nn.Flatten(), nn.Linear(6 * 36, 5, bias=False))
    head[1].weight.data *= 20
    body.calibration_images = make_images(8, 3, 8, 8)
    return body.requires_grad_(False), head.requires_grad_(False)


def find_classifier_surrogates(model, images):
    return find_surrogates(model.eval(), lambda module, x: module(x), images[:4], True)


def call_stereo(model, views):
    return model(views[:, 0], views[:, 1])


def compute_gradient(function, inputs):
    inputs = inputs.clone().requires_grad_()
    return torch.autograd.grad(function(inputs).sum(), inputs)[0]


def compute_cosine(first, second):
    return float(F.cosine_similarity(first.flatten(), second.flatten(), 0))


@pytest.mark.parametrize("name", MASK_NAMES)
def test_best_gradient_matches_unmasked_network(layers, name):
    model, images = build_masked_network(name, *layers), make_images(7, 3, 8, 8)
    best = [*find_classifier_surrogates(model, images), model][0]
    actual, expected = (
        compute_gradient(lambda x, m=module: m(x)[:, :2].diff(), images)
        for module in (best, Network(*layers))
    )
    assert compute_cosine(actual, expected) > 0.9


def test_ordinary_networks_have_no_surrogate(layers):
    encoder = nn.TransformerEncoderLayer(36, 2, 16, activation="gelu", batch_first=True)
    for middle in (
        nn.Sequential(nn.BatchNorm2d(6), nn.ReLU(inplace=True), nn.MaxPool2d(3, 1, 1)),
        nn.Sequential(nn.GroupNorm(2, 6), nn.SiLU(), nn.Dropout(), nn.ReLU6(), nn.Tanh()),
        nn.Sequential(nn.Flatten(2), encoder),
    ):
        model = Network(*layers, on_features=middle).requires_grad_(False)
        assert find_classifier_surrogates(model, make_images(4, 3, 8, 8)) == []


class ThresholdUnits(nn.Module):
    """One line of code applies sums of step functions to two layers of very different scales."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(192, 256), nn.Linear(256, 256, bias=False)])
        self.layers[1].weight.data *= 300
        self.head = nn.Linear(256, 5)

    def forward(self, images, is_smooth=False):
        values = images.flatten(1) - 0.5
        for layer, step in zip(self.layers, (0.08, 6), strict=True):
            values = layer(values)
            levels = step * sum((values > (level + 0.5) * step).float() for level in range(5))
            values = values.clamp(0, 5 * step) if is_smooth else levels
        return self.head(values)


def test_step_functions_in_a_loop_are_smoothed_at_the_scale_of_each_layer():
    model, images = ThresholdUnits().requires_grad_(False), make_images(7, 3, 8, 8)
    surrogate = find_classifier_surrogates(model, images)[0]
    expected = compute_gradient(lambda x: model(x, is_smooth=True), images)
    assert compute_cosine(compute_gradient(surrogate, images), expected) > 0.7


class NumpyProjection(nn.Module):
    """Removes the vertical differences between pairs of rows, which is a symmetric projection."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(3 * 8 * 8, 5)

    def forward(self, images, is_differentiable=False):
        values = images if is_differentiable else images.detach().numpy()
        values = values.reshape(-1, 3, 4, 2, 8)
        return self.head(torch.as_tensor((values + values[:, :, :, [1, 0]]) / 2).flatten(1))


def test_gradient_of_a_projection_outside_torch_includes_its_jacobian():
    model, images = NumpyProjection().requires_grad_(False), make_images(7, 3, 8, 8) / 2 + 0.25
    expected = compute_gradient(lambda x: model(x, is_differentiable=True), images)
    best, identity = (
        compute_gradient(s, images) for s in find_classifier_surrogates(model, images)
    )
    assert compute_cosine(best, expected) > 0.99
    assert compute_cosine(identity, expected) < 0.8


def test_timm_vision_transformer_has_no_surrogate():
    timm = pytest.importorskip("timm")
    options = {"img_size": 32, "patch_size": 8, "embed_dim": 48, "depth": 3, "num_classes": 10}
    model = timm.create_model("vit_tiny_patch16_224", **options).requires_grad_(False)
    assert find_classifier_surrogates(model, make_images(4, 3, 32, 32)) == []


def test_surrogate_keeps_decision_that_post_processing_changes(layers):
    bias = torch.tensor([1.0, 0, 0, 0, 0])
    model = Network(*layers, on_logits=lambda z: F.one_hot((z.round() + bias).argmax(1), 5) * 1.0)
    images = make_images(200, 3, 8, 8)
    surrogate = find_classifier_surrogates(model, images)[0]
    expected = model(images).argmax(1)
    assert not Network(*layers)(images).argmax(1).equal(expected)
    assert surrogate(images).argmax(1).equal(expected)


def test_masking_only_near_a_boundary_is_detected(layers):
    model, images = Network(*layers, on_logits=detach_at_low_confidence), make_images(4, 3, 8, 8)
    assert compute_gradient(model, images).flatten(1).any(1).all()
    assert find_classifier_surrogates(model, images)


def test_target_outside_a_cell_has_a_surrogate(layers):
    images, unmasked = make_images(6, 3, 8, 8), Network(*layers)
    labels = unmasked(images).argmax(1)
    [surrogate] = create_target(build_masked_network("combined", *layers), labels).unmasked()
    actual, expected = (
        t.evaluate(images).gradient for t in (surrogate, create_target(unmasked, labels))
    )
    assert compute_cosine(actual, expected) > 0.9


class Stereo(nn.Module):
    def __init__(self, match, transform=lambda view: view):
        super().__init__()
        self.match, self.transform = match, transform

    def forward(self, *views):
        return self.match(*(self.transform(view) for view in views))


def compute_costs(left, right):
    costs = [(left - right.roll(shift, -1)).abs().mean(1) for shift in range(6)]
    return F.avg_pool2d(torch.stack(costs, 1), 3, 1, 1)


@pytest.mark.parametrize("transform", [round_trip_png, lambda x: (255 * x + 0.5).byte() / 255])
def test_each_stereo_view_is_reconnected(transform):
    convolution = nn.Conv2d(6, 1, 3).requires_grad_(False)
    views = make_images(2, 1, 3, 12, 16).repeat(1, 2, 1, 1, 1)
    views[:, 1, :, :3] = 0.5  # the views are otherwise equal, and so easy to confuse

    def match(left, right):
        return convolution(torch.cat([left, right], 1))

    [surrogate] = find_surrogates(Stereo(match, transform), call_stereo, views[:1], False)
    actual, expected = (
        compute_gradient(lambda x, m=module: call_stereo(m, x), views)
        for module in (surrogate, Stereo(match))
    )
    torch.testing.assert_close(actual, expected, rtol=0.02, atol=1e-4)


@pytest.mark.parametrize(
    "select",
    [
        lambda costs: costs.argmin(1).float(),
        lambda costs: (-costs).max(1, keepdim=True).indices[:, 0] * 1.0,
        lambda costs: torch.arange(6.0)[costs.argmin(1)],
        lambda costs: costs.topk(2, 1, largest=False).indices.float().mean(1),
        lambda costs: ((-1e6 * costs).softmax(1) * torch.arange(6.0)[:, None, None]).sum(1),
    ],
)
def test_selection_gradient_increases_selected_index(select):
    model, views = Stereo(lambda *v: select(compute_costs(*v))), make_images(1, 2, 3, 16, 24)
    surrogate = find_surrogates(model, call_stereo, views, False)[0]
    assert call_stereo(surrogate, views).equal(call_stereo(model, views))
    step = 0.02 * compute_gradient(lambda x: call_stereo(surrogate, x), views).sign()
    high, low = (call_stereo(model, views + change).mean() for change in (step, -step))
    assert high - low > 0.5


def write_to_slice(values):
    values[:, 1:].mul_(values[:, :1].clone())
    return values


def accumulate_in_buffer(values):
    buffer = torch.ones(values.shape)
    buffer[:, ::2] += values[:, 1::2]
    return buffer


OPERATIONS = [
    torch.tanh,
    torch.relu_,
    write_to_slice,
    accumulate_in_buffer,
    lambda x: x.T.cumsum(0).T,
    lambda x: x.sort(1).values,
    lambda x: F.dropout(x, 0.3),
    lambda x: x.where(x > 0.2, 2 * x),
]
GRADIENT_BARRIERS = [
    lambda operation: operation,
    torch.no_grad(),
    torch.inference_mode(),
    lambda operation: lambda x: operation(x.detach()).data,
]


class Program(nn.Module):
    def __init__(self, operations):
        super().__init__()
        self.operations = operations

    def forward(self, values):
        torch.manual_seed(0)
        for operation in self.operations:
            values = operation(values.clone())
        return values


@settings(max_examples=30)
@given(
    st.lists(st.tuples(st.sampled_from(OPERATIONS), st.sampled_from(GRADIENT_BARRIERS)), max_size=5)
)
def test_shadow_gradient_equals_autograd_without_barriers(steps):
    model = Program([barrier(operation) for operation, barrier in steps])
    reference, inputs = Program([operation for operation, _ in steps]), make_images(3, 6) - 0.3
    actual, expected = (
        compute_gradient(lambda x, m=module: m(x).sin(), inputs)
        for module in (Surrogate(model, GradientPlan(), None), reference)
    )
    torch.testing.assert_close(actual, expected)
