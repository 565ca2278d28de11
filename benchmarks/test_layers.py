"""Each CPU pass alone: a whole attack or training step with all passes, against all but that one.

The two sides alternate on one thread, and the lowest CPU time of each counts, so that other
processes disturb the ratio little. The weights are random.
"""

import time
from contextlib import ExitStack
from functools import partial

import pytest
import timm
import torch
from torch import nn
from torch.nn import functional as F

from harness import Target, Task, project
from harness.acceleration.optimize import get_applied_passes, optimize_model
from harness.acceleration.training_layers import use_training_layers
from harness.utils.device import MKL_IS_FASTEST, configure_runtime
from harness_classification.task import classification
from harness_stereo.nets.anynet import AnyNet
from support.threads import use_threads

MIN_SPEEDUP = 1.15
MIN_REPEATS, SECONDS_PER_ROW = 5, 3
STEREO_TASK = Task(
    lambda output, _: output.flatten(1).mean(1),
    [],
    predict=lambda model, pairs: model(*pairs.unbind(1)),
)


def build_small_cnn():
    """`small-cnn` for CIFAR-10."""
    convs = nn.Conv2d(3, 16, 4, 2, 1), nn.ReLU(True), nn.Conv2d(16, 32, 4, 2, 1), nn.ReLU(True)
    return nn.Sequential(*convs, nn.Flatten(), nn.Linear(2048, 100), nn.ReLU(), nn.Linear(100, 10))


build_resnet18 = partial(timm.create_model, "resnet18", num_classes=10, zero_init_last=False)

# By name: the constructor and the input shape.
NETWORKS = {
    "resnet18, 32 px": (build_resnet18, (128, 3, 32, 32)),
    "vit-tiny": (partial(timm.create_model, "vit_tiny_patch16_224"), (1, 3, 224, 224)),
    "small-cnn": (build_small_cnn, (256, 3, 32, 32)),
    "anynet": (partial(AnyNet, 192), (1, 2, 3, 368, 1232)),
}
ROWS = [
    ("winograd", "attack", "resnet18, 32 px"),
    ("winograd", "training", "resnet18, 32 px"),
    ("small-output-conv", "attack", "resnet18, 32 px"),
    ("small-output-conv", "training", "resnet18, 32 px"),
    ("strided-stem", "attack", "small-cnn"),
    ("conv3d", "attack", "anynet"),
    ("onednn-linear", "attack", "vit-tiny"),
]


@pytest.fixture
def exit_stack():
    """One thread, and the allocator settings of a run."""
    with ExitStack() as stack, configure_runtime():
        stack.enter_context(use_threads(1))
        yield stack


def create_attack_step(model, inputs, labels, _):
    """A gradient, and a projected step along it."""
    task = STEREO_TASK if inputs.dim() == 5 else classification()
    model = model.eval().requires_grad_(False)
    model = optimize_model(model, lambda net, x: task.output(net, x, labels), inputs[:2])
    assert get_applied_passes(model)
    target = Target.of(task, model, labels, list(map(str, range(len(inputs)))))
    eps = torch.full((len(inputs), *[1] * (inputs.dim() - 1)), 0.01)

    def run_step():
        project(inputs + eps * target.evaluate(inputs).gradient.sign(), inputs, eps, "linf")

    return run_step


def create_training_step(model, inputs, labels, exit_stack):
    exit_stack.enter_context(use_training_layers(model, lambda net, x: net(x), inputs[:2]))
    optimizer = torch.optim.Adam(model.train().parameters(), fused=True)

    def run_step():
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), labels).backward()
        optimizer.step()

    return run_step


def measure_min_cpu_seconds(steps):
    timings, deadline = [], time.process_time() + SECONDS_PER_ROW
    while len(timings) < MIN_REPEATS or time.process_time() < deadline:
        timings.append([measure_cpu_seconds(step) for step in steps])
    return [min(seconds) for seconds in zip(*timings, strict=True)]


def measure_cpu_seconds(step):
    start = time.process_time()
    step()
    return time.process_time() - start


@pytest.mark.parametrize(("pass_name", "step_kind", "network"), ROWS)
def test_pass_speedup(
    benchmark, record_row, monkeypatch, exit_stack, pass_name, step_kind, network
):
    if pass_name == ("onednn-linear" if MKL_IS_FASTEST else "winograd"):
        pytest.skip(f"{pass_name} is not applied with {torch.backends.cpu.get_cpu_capability()}")
    (build_model, shape), steps = NETWORKS[network], []
    create_step = {"attack": create_attack_step, "training": create_training_step}[step_kind]
    for disabled_passes in ("", pass_name):
        monkeypatch.setenv("HARNESS_DISABLED_PASSES", disabled_passes)
        torch.manual_seed(0)
        inputs, labels = torch.rand(shape), torch.randint(10, shape[:1])
        steps.append(create_step(build_model(), inputs, labels, exit_stack))
    enabled, disabled = benchmark.pedantic(measure_min_cpu_seconds, (steps,))
    row = {"pass": pass_name, "step": step_kind, "network": network, "batch": shape[0]}
    record_row(**row, enabled=enabled, disabled=disabled, speedup=disabled / enabled)
    assert disabled / enabled >= MIN_SPEEDUP
