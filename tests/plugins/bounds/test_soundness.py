"""Bounds against exact minima: closed forms, mixed-integer programs and sampled points."""

import functools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize
from torch import nn
from torch.nn import functional as F

from harness import project, steepest
from harness_bounds.branching import prove_margins
from harness_bounds.nodes import flatten_rows
from harness_bounds.propagation import IntervalBounds, LinearBounds
from harness_bounds.regions import Region
from harness_bounds.tracing import ExportedClassifier
from harness_classification.task import classification

SHAPE = 1, 2, 5, 6
SEEDS, NORMS = st.integers(0, 10**6), st.sampled_from(["linf", "l2"])


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.norm = nn.Conv2d(2, 4, 3, 2, 1), nn.BatchNorm2d(4)
        self.inner = nn.Conv2d(4, 4, 3, padding=2, dilation=2, groups=2)
        self.head = nn.Linear(4, 3)

    def forward(self, images):
        maps = self.norm(self.stem((images - 0.4) / 0.3)).relu_()
        return self.head(self.inner(maps).add_(maps).relu().mean((2, 3)))


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv2d(2, 2, (2, 3), padding=(1, 0)), nn.LazyLinear(3)

    def forward(self, images):
        images = images.clone()
        images[:, 0] = images[:, 0] * 2 - 1
        maps = self.conv(F.pad(1 - images.flip(1), (1, 1), value=0.5))
        first, second = F.leaky_relu(maps, 0.2).chunk(2, 1)
        parts = [F.relu6(8 * first), (first - second).abs(), torch.maximum(first, -second)]
        pooled = F.avg_pool2d(torch.cat(parts, 1), 3, 2, 1, count_include_pad=False)
        return self.head(pooled.permute(0, 2, 3, 1).flatten(1))


def create_pooling():
    pool = nn.MaxPool2d(3, 2, 1, ceil_mode=True)
    return nn.Sequential(nn.Conv2d(2, 3, 1), pool, nn.ReLU(), nn.Flatten(), nn.LazyLinear(3))


def create_adaptive():
    conv = nn.Conv2d(2, 2, 3, padding=1, padding_mode="circular")
    return nn.Sequential(conv, nn.AdaptiveMaxPool2d((3, 1)), nn.Flatten(), nn.Linear(6, 3))


def create_perceptron():
    hidden = nn.Linear(60, 7), nn.ReLU(), nn.Linear(7, 7), nn.ReLU()
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(7, 3))


def create_linear():
    layers = nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.AvgPool2d(2), nn.Flatten()
    return nn.Sequential(*layers, nn.LazyLinear(4), nn.Linear(4, 3))


@functools.cache
def export_model(create):
    (model := create().eval())(torch.zeros(SHAPE))
    return model.requires_grad_(False), ExportedClassifier(
        classification(), model, torch.zeros(SHAPE)
    )


def sample_problem(create, seed):
    """Return the model with random weights, its graph, a partly saturated input and a margin."""
    model, export = export_model(create)
    torch.manual_seed(seed)
    for name, tensor in model.state_dict().items():
        if "running_var" in name:
            tensor.uniform_(0.5, 2)
        elif tensor.is_floating_point():
            tensor.normal_(0, 0.3 if tensor.dim() == 1 else 1.5 / tensor[0].numel() ** 0.5)
    clean = (1.4 * torch.rand(SHAPE) - 0.2).clamp(0, 1)
    return model, export.build_graph(), clean, torch.tensor([[1.0, -1, 0]])


def search_minimum(model, clean, eps, norm, margin):
    """Return the lowest margin that projected gradient descent visits from 32 random starts."""
    eps, lowest = torch.tensor(eps), np.inf
    points = project(clean + torch.randn(32, *SHAPE[1:]), clean, eps, norm)
    for step in range(15):
        values = model(points.requires_grad_()) @ margin[0]
        direction = steepest(torch.autograd.grad(values.sum(), points)[0], norm)
        lowest = min(lowest, float(values.detach().min()))
        points = project(points.detach() - eps * 0.8**step * direction, clean, eps, norm)
    return lowest


@settings(max_examples=4)
@pytest.mark.parametrize(
    "create", [Residual, Branches, create_pooling, create_adaptive, create_perceptron]
)
@given(SEEDS, NORMS, st.sampled_from([0.01, 0.05, 0.3]))
def test_no_input_in_the_ball_is_below_a_bound(create, seed, norm, eps):
    model, graph, clean, margin = sample_problem(create, seed)
    eps *= 1 if norm == "linf" else 5
    torch.testing.assert_close(
        graph.evaluate(flatten_rows(clean[None]))[graph.output], model(clean)
    )
    precise = graph.evaluate(flatten_rows(clean[None]).double())[graph.output]
    torch.testing.assert_close(precise.float(), model(clean))
    lowest, region = (
        search_minimum(model, clean, eps, norm, margin),
        Region.from_ball(clean, eps, norm),
    )
    linear = LinearBounds(graph, region)
    for bounds in (IntervalBounds(graph, region), LinearBounds(graph, region, False), linear):
        assert bounds.bound_output(margin[None]) <= lowest + 1e-5
    assert not prove_margins(linear, margin, lowest + 1e-4, branches=8)


def solve_perceptron(model, clean, eps, margin):
    """Return the exact minimum, from a mixed-integer program with a binary for each ReLU."""
    first, second, last = ([p.double().numpy() for p in model[i].parameters()] for i in (1, 3, 5))
    identity, zeros, big = np.eye(14), np.zeros((7, 7)), 100
    weight = np.block([[first[0], zeros, zeros], [np.zeros((7, 60)), second[0], zeros]])
    excess = np.hstack([np.zeros((14, 60)), identity]) - weight  # output minus preactivation
    bias = np.concatenate([first[1], second[1]])
    constraints = [
        (np.hstack([excess, 0 * identity]), bias, np.inf),
        (np.hstack([excess, big * identity]), -np.inf, bias + big),
        (np.hstack([np.zeros((14, 60)), identity, -big * identity]), -np.inf, 0),
    ]
    pixels, margin = clean.flatten().numpy(), margin[0].numpy()
    lower = np.r_[(pixels - eps).clip(0, 1), np.zeros(28)]
    upper = np.r_[(pixels + eps).clip(0, 1), np.full(14, big), np.ones(14)]
    cost, is_binary = np.r_[np.zeros(67), margin @ last[0], np.zeros(14)], np.arange(88) >= 74
    result = optimize.milp(
        cost, integrality=is_binary, bounds=(lower, upper), constraints=constraints
    )
    return result.fun + margin @ last[1]


@settings(max_examples=8)
@given(SEEDS)
def test_branching_approaches_the_exact_minimum_from_below(seed):
    model, graph, clean, margin = sample_problem(create_perceptron, seed)
    exact = solve_perceptron(model, clean, 0.1, margin)
    bounds = LinearBounds(graph, Region.from_ball(clean, 0.1, "linf"))
    gap = exact - float(bounds.bound_output(margin[None]))
    assert gap > -1e-4
    assert not prove_margins(bounds, margin, exact + 1e-3, branches=16)
    assert gap < 0.05 or prove_margins(bounds, margin, exact - gap / 3, branches=128)


@settings(max_examples=10)
@given(SEEDS, NORMS)
def test_bounds_are_exact_on_a_linear_model(seed, norm):
    model, graph, clean, margin = sample_problem(create_linear, seed)
    weight = torch.func.grad(lambda images: (model(images) @ margin[0])[0])(clean).double()
    eps = 0.1 if norm == "linf" else 1.5

    def compute_offset(length):
        return (clean - length * weight).clamp(0, 1) - clean

    offset = (clean - eps * weight.sign()).clamp(0, 1) - clean
    if norm == "l2":  # the minimizer is a clipped multiple of the gradient
        offset = compute_offset(
            optimize.brentq(lambda t: float(compute_offset(t).norm()) - eps, 0, 1e6)
        )
    expected = float(model(clean) @ margin[0] + (weight * offset).sum())
    for method in (IntervalBounds, LinearBounds):
        bound = method(graph, Region.from_ball(clean, eps, norm)).bound_output(margin[None])
        assert float(bound) == pytest.approx(expected, abs=1e-4)


def test_intervals_through_max_pooling_are_exact():
    model, graph, clean, _ = sample_problem(create_pooling, 0)
    model[0].weight.abs_()
    graph = export_model(create_pooling)[1].build_graph()
    actual = IntervalBounds(graph, Region.from_ball(clean, 0.1, "linf")).intervals[graph.relus[-1]]
    expected = [flatten_rows(model[:3]((clean + d).clamp(0, 1))[None]) for d in (-0.1, 0.1)]
    torch.testing.assert_close(list(actual), expected)
