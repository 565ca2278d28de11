"""SmoothStereo's terms against finite differences and closed forms, and its entries in a grid."""

import copy

import pandas as pd
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn import functional as F
from torchvision.ops import deform_conv2d

from harness import BadInput, Batch, Taps, Target, features_of
from harness.acceleration.optimize import optimize_model
from harness.models.feature_hooks import attach_taps
from harness_smoothstereo.activations import Smoothed
from harness_smoothstereo.attack import smoothstereo
from harness_smoothstereo.defenses import Terms, compute_outer_loss
from harness_smoothstereo.jvp_check import verify_jvps
from harness_smoothstereo.terms import Linearization, compute_remainder_loss
from harness_stereo.disparity import models
from harness_stereo.disparity.task import disparity
from harness_stereo.nets.cost_volume import get_right_columns, sample_rows
from harness_stereo.nets.deformable import DeformableConv
from support.helpers import create_eps, get_value, select_rows
from support.skip_policy import SLOW

TASK = disparity()


class Net(nn.Module):
    def __init__(self, act=torch.tanh, match=lambda net, a, b: a - b, stacks=False):
        super().__init__()
        self.branch = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4))
        self.deform, self.fuse = DeformableConv(4, 4), nn.Conv2d(4, 2, 1)
        self.head = nn.Conv2d(2, 1, 1)
        for (
            parameter
        ) in self.deform.offset_conv.parameters():  # an integer offset is not differentiable
            nn.init.normal_(parameter, std=0.3)
        self.act, self.match, self.stacks = act, match, stacks
        attach_taps(self, Taps(shared="branch", fused="fuse"))

    def forward(self, left, right):
        if self.stacks:
            views = self.branch(torch.cat([left, right])).chunk(2)
        else:
            views = self.branch(left), self.branch(right)
        return self.head(self.fuse(self.match(self, *map(self.act, views))))


def deform_and_warp(net, left, right):
    left = net.deform(left)
    return left - sample_rows(right, get_right_columns(3 * left[:, :1]))[:, :, 0]


def warp_by_grid_sample(net, left, right):
    return left - F.grid_sample(right, left[:, :2].permute(0, 2, 3, 1), align_corners=True)


def create_extractor(net):
    return lambda views: features_of(net, lambda: TASK.predict(net, views))


def sample_inputs(dtype=torch.float64):
    clean, delta, direction = torch.rand(3, 2, 2, 3, 6, 8, dtype=dtype)
    return clean, 0.5 * (delta - 0.5), direction - 0.5


def compute_remainders(net, clean, delta):
    linearized = Linearization(create_extractor(net), clean)
    return compute_remainder_loss(
        create_extractor(net)(clean + delta), linearized.clean, linearized.compute_jvps(delta), {}
    )


def compute_central_difference(function, step=1e-8):
    return (function(step) - function(-step)) / (2 * step)


@pytest.mark.parametrize("match", [deform_and_warp, warp_by_grid_sample])
@pytest.mark.parametrize("act", [torch.tanh, torch.relu])
def test_every_derivative_matches_finite_differences(match, act):
    net, (clean, delta, delta_direction) = Net(act, match).double().eval(), sample_inputs()
    jvps = Linearization(create_extractor(net), clean).compute_jvps(delta)
    for role, [jvp] in jvps.items():
        estimate = compute_central_difference(
            lambda t, role=role: create_extractor(net)(clean + t * delta)[role][0]
        )
        torch.testing.assert_close(jvp, estimate, atol=1e-7, rtol=1e-5)

    [gradient] = torch.autograd.grad(
        compute_remainders(net, clean, delta.requires_grad_()).sum(), delta
    )
    estimate = compute_central_difference(
        lambda t: compute_remainders(net, clean, delta + t * delta_direction).sum()
    )
    assert (gradient * delta_direction).sum().item() == pytest.approx(estimate.item(), 1e-5)

    batch = Batch([0, 1], ["a", "b"], clean, 1 + torch.rand(2, 6, 8, dtype=torch.float64))
    compute_outer_loss(TASK, net, batch, clean + delta.detach()).sum().backward()
    for name, weight in net.named_parameters():
        direction = torch.randn_like(weight)

        def compute_shifted_loss(t, name=name, direction=direction):
            clone = copy.deepcopy(net)
            clone.get_parameter(name).data += t * direction
            return compute_outer_loss(TASK, clone, batch, clean + delta.detach()).sum()

        actual = 0 if weight.grad is None else (weight.grad * direction).sum().item()
        assert actual == pytest.approx(
            compute_central_difference(compute_shifted_loss).item(), rel=1e-5, abs=2e-7
        ), name


def test_the_remainder_is_zero_if_linear_and_of_second_order_if_smooth():
    clean, delta, _ = sample_inputs()
    assert compute_remainders(Net(lambda x: x).double().eval(), clean, delta).max() < 1e-14
    smooth = Net().double().eval()
    large, small = (compute_remainders(smooth, clean, size * delta) for size in (0.02, 0.002))
    assert (large / small).tolist() == pytest.approx([100, 100], 0.02)


class Squares(nn.Module):
    """f_l = l^2, f_r = r^2 and f_m = l r, so each term is known."""

    def __init__(self):
        super().__init__()
        self.branch, self.fuse = nn.Identity(), nn.Identity()
        attach_taps(self, Taps(shared="branch", fused="fuse"))

    def forward(self, left, right):
        self.branch(left**2), self.branch(right**2)
        return self.fuse(left * right).mean(1)


def test_the_objectives_are_the_papers_equations():
    def create_pair(left, right):
        return torch.tensor([left, right]).view(1, 2, 1, 1, 1).expand(1, 2, 3, 2, 2)

    batch = Batch([0], ["a"], create_pair(0.5, 0.25), torch.ones(1, 2, 2))

    def compute_loss(*options, **keywords):
        return compute_outer_loss(
            TASK, Squares(), batch, create_pair(0.6, 0.05), *options, **keywords
        ).item()

    task_loss, gradient, remainder = 1 - 0.03, 0.1 + 0.1 + 0.075, 0.01 + 0.04 + 0.02
    assert compute_loss() == pytest.approx(task_loss + gradient + remainder)
    terms = Terms(gradient=0, remainder=2, right=0)
    assert compute_loss(terms=terms) == pytest.approx(task_loss + 2 * (0.01 + 0.02))
    branches = abs(abs(0.3575 - 0.25) - abs(0.1875 - 0.25))
    assert compute_loss("margin", margin=-0.25) == pytest.approx(task_loss + branches + 0.095)


def test_the_attack_finds_the_largest_remainder_with_one_clean_pass():
    clean = torch.full((2, 2, 3, 4, 4), 0.5)
    target = Target.of(TASK, Squares(), None, ["a", "b"])
    perturbed = smoothstereo(
        target, clean, create_eps(0.1, clean), norm="linf", steps=5, task_weight=0
    )
    torch.testing.assert_close((perturbed - clean).abs(), torch.full_like(clean, 0.1))
    assert target.passes[:, 0].tolist() == [1 + 6] * 2


def test_taps_stop_the_model_early_and_split_stacked_views():
    net, (clean, _, _) = Net().eval(), sample_inputs(torch.float32)
    expected = create_extractor(net)(clean)
    net.stacks, net.head = True, None
    torch.testing.assert_close(create_extractor(net)(clean), expected)
    torch.testing.assert_close(expected["right"], [net.branch(clean[:, 1])])


def deform_by_torchvision(net, left, right):
    offsets = net.deform.offset_conv(left)[:, :36]
    return deform_conv2d(right, offsets, net.deform.deform_conv["weight"], padding=2, dilation=2)


class NoSecondDerivative(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 2 * x)
    backward = staticmethod(lambda ctx, upstream: 2 * upstream.detach())


@pytest.mark.parametrize(
    ("match", "message"),
    [
        (deform_by_torchvision, "requires second derivatives"),
        (lambda net, a, b: a - b + 0.05 * b.detach(), "fused features differs by .* from finite"),
        (
            lambda net, a, b: a - NoSecondDerivative.apply(b),
            "fused features differs by .* from finite",
        ),
    ],
)
def test_operator_that_drops_the_derivative_is_rejected(match, message):
    with pytest.raises(BadInput, match=message):
        verify_jvps(TASK, Net(match=match), sample_inputs()[0])


def test_model_that_rejects_float64_is_checked_in_float32():
    clean = sample_inputs()[0]
    verify_jvps(TASK, Net(match=lambda net, a, b: (a - b).float()), clean)
    with pytest.raises(BadInput, match="from finite differences"):
        verify_jvps(TASK, Net(match=lambda net, a, b: (a - b.detach()).float()), clean)


@pytest.mark.parametrize("name", ["anynet", pytest.param("aanet", marks=SLOW)])
def test_optimized_networks_have_the_same_jvps(name):
    model = models.anynet() if name == "anynet" else models.aanet(None)
    attach_taps(net := model.network.eval().requires_grad_(False), model.taps)
    clean, delta = torch.rand(2, 1, 2, 3, 48, 96)
    verify_jvps(TASK, net, clean)
    optimized = optimize_model(net, lambda clone, views: create_extractor(clone)(views), clean)
    assert any(type(module).__name__.startswith("Fast") for module in optimized.modules())
    original, actual = (
        Linearization(create_extractor(network), clean).compute_jvps(delta)
        for network in (net, optimized)
    )
    assert [len(original[role]) for role in ("left", "right", "fused")] == [3, 3, 3]
    for role in original:
        for expected, jvp in zip(original[role], actual[role], strict=True):
            assert (expected - jvp).norm() < 0.02 * expected.norm()


def apply_relu_in_place(x):
    x.relu_()
    return x


@pytest.mark.parametrize(
    "relu",
    [nn.ReLU(), nn.LeakyReLU(0.2, True), F.relu, torch.relu, F.leaky_relu_, apply_relu_in_place],
)
@pytest.mark.parametrize(
    ("activation", "formula"),
    [
        ("softplus", lambda x: (1 + (3 * x).exp()).log() / 3),
        ("elu", lambda x: x.where(x > 0, x.exp() - 1)),
        ("gelu", lambda x: x * (1 + (0.7978845608 * (x + 0.044715 * x**3)).tanh()) / 2),
        ("swish", lambda x: x * x.sigmoid()),
    ],
)
def test_each_way_of_calling_relu_is_replaced(relu, activation, formula):
    net, views = Net(relu).eval(), sample_inputs(torch.float32)[0].requires_grad_()
    clone = copy.deepcopy(net)
    del clone.act
    clone.act = formula
    outputs = [TASK.predict(network, views) for network in (Smoothed(net, activation, 3), clone)]
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(out.sum(), views) for out in outputs))


def test_relu_that_bounds_the_disparity_is_not_replaced():
    class Bounded(Net):
        def forward(self, left, right):
            return F.relu(super().forward(left, right) - 100)

    views = sample_inputs(torch.float32)[0]
    assert not TASK.predict(Smoothed(Bounded(F.relu), "swish", None), views).any()
    with pytest.raises(BadInput, match="nothing to smooth"):
        TASK.predict(Smoothed(Bounded(), "swish", None), views)


SCENES = {"use": "street-scenes", "scale": 0.06, "test": 2, "train": 4}


def test_both_defenses_train_in_a_grid_with_frozen_statistics(project):
    grid = f"""
        datasets: [{SCENES}]
        models: [{{use: small-stereo, train: {{epochs: 2, batch_size: 2}}}}]
        train: {{epochs: 6, batch_size: 4, lr: 3e-3}}
        defenses:
          - none
          - {{use: smoothstereo, attack: &inner {{use: smoothstereo, steps: 2}}, eps: 8/255}}
          - {{use: smoothstereo, attack: *inner, regulariser: margin, label: margin}}
          - {{use: smoothstereo-v2, attack: *inner, activation: swish}}
          - {{use: adversarial-training, attack: fgsm, train: {{freeze_batch_norm: true}}}}
        attacks: [{{use: smoothstereo, eps: 8/255, steps: 3, views: [left, both]}}]
    """
    result = project.run_cli("run", project.write("g.yaml", grid), "--out", "out", "--debug")
    assert result.exit_code == 0, result.output
    files = project.run_cli("export", "g.yaml", "--out", "files").output.split()
    base, *tuned = map(safetensors.torch.load_file, files)
    assert len(tuned) == 4
    weight_keys = {key for key in base if key.endswith(("weight", "bias"))}
    changed = [{key for key in base if not base[key].equal(state[key])} for state in tuned]
    assert changed == [weight_keys, weight_keys, base.keys(), weight_keys]  # V2 estimates them anew
    reloaded = project.run(
        out="again",
        datasets=[SCENES],
        models=[{"use": "small-stereo", "weights": files[3]}],
        defenses=[{"use": "smooth-activations", "activation": "swish"}],
    )
    rows = select_rows(
        pd.read_csv(project.output_directory / "results.csv"),
        defense="smoothstereo-v2",
        attack="none",
    )
    assert get_value(reloaded, "epe") == pytest.approx(get_value(rows, "epe"))


@pytest.mark.parametrize("record", ["[]", '[{"use": "smooth-activations"}]'])
def test_v2_attacks_with_the_original_activations(project, record):
    project.write("spy.py", SPY)
    state = nn.ModuleDict({"fuse": nn.Conv2d(3, 2, 1)}).state_dict()
    safetensors.torch.save_file(state, "w.safetensors", {"harness.defenses": record})
    inner = {"use": "spy.py:spy", "eps": 0.01}
    rows = project.run(
        datasets=[SCENES],
        models=[{"use": "spy.py:model", "taps": {"fused": "fuse"}, "weights": "w.safetensors"}],
        defenses=[{"use": "smoothstereo-v2", "attack": inner, "beta": 1, "train": {"epochs": 1}}],
        metrics=["disparity-bias"],
    )
    assert rows["error"].tolist() == [""]


SPY = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fuse = nn.Conv2d(3, 2, 1)
    def forward(self, left, right):
        return torch.relu(0 * self.fuse(left - right)).sum(1)

def model():
    return Net()

def spy(target, inputs, eps):
    assert not target.output(inputs).any(), "softplus(0) is not zero"
    return inputs
"""


@pytest.mark.parametrize(
    ("model", "defense", "message"),
    [
        ({}, {"use": "smoothstereo"}, "needs 'taps'"),
        ({"taps": {"fused": "fuze"}}, {"use": "smoothstereo"}, "did you mean 'fuse'"),
        ({"taps": {"fusd": "fuse"}}, {"use": "smoothstereo"}, "did you mean 'fused'"),
        ({"taps": {"shared": "fuse"}}, {"use": "smoothstereo"}, "called only once"),
        (
            {},
            {"use": "smooth-activations", "activation": "elu", "beta": 3},
            "belongs to softplus",
        ),
    ],
)
def test_invalid_entry_is_rejected_before_the_run(project, model, defense, message):
    project.write("spy.py", SPY)
    with pytest.raises(BadInput, match=message):
        project.run(datasets=[SCENES], models=[{"use": "spy.py:model"} | model], defenses=[defense])


def test_smooth_activations_work_on_classifiers(project):
    swap = {"use": "smooth-activations", "activation": "gelu"}
    rows = project.run(
        datasets=["digits"],
        models=["small-cnn"],
        train={"epochs": 5, "batch_size": 32, "lr": 3e-3},
        defenses=[{"use": "chain", "of": [swap, "standard"]}],
    )
    assert get_value(rows) > 0.8


def test_smoothed_network_is_still_optimized():
    """Folding its first norm layer would make a ReLU look like a bound on the disparity."""
    smoothed = Smoothed(models.anynet().network, "gelu", None).eval().requires_grad_(False)
    optimized = optimize_model(smoothed, TASK.predict, torch.rand(1, 2, 3, 32, 64))
    assert any(type(module).__name__ == "FastConv3d" for module in optimized.modules())
