"""`run_attack` leaves the model, the global state and the file system as they were."""

import copy
import gc
import os
import random
import weakref
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from harness import Violation, run_attack
from harness.utils.hashing import compute_digest

INPUTS = torch.rand(16, 3, 4, 4, generator=torch.Generator().manual_seed(0))
LABELS = torch.arange(16) % 3
GLOBAL_LAYER = nn.BatchNorm2d(3)


class Network(nn.Module):
    """It has state that changes in eval mode too, and calls a module that it does not own."""

    def __init__(self):
        super().__init__()
        norms = nn.BatchNorm2d(4), nn.BatchNorm2d(4)
        self.layers = nn.Sequential(nn.Conv2d(3, 4, 1), *norms, nn.Dropout(), nn.Flatten())
        self.head, self.last_size = nn.Linear(64, 3), 0
        self.call_count, self.total = nn.Buffer(torch.zeros(())), nn.Buffer(torch.zeros(()))

    def forward(self, inputs):
        self.call_count += 1
        self.total, self.last_size = self.total + 1, len(inputs)
        return self.head(self.layers(GLOBAL_LAYER(inputs)))


def hash_state(model):
    parameters = [*model.parameters(), *GLOBAL_LAYER.parameters()]
    details = [(p.requires_grad, p.grad, p.data_ptr(), p.stride()) for p in parameters]
    generators = random.getstate(), np.random.get_state(), torch.get_rng_state()
    numerics = torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")
    return compute_digest(model, GLOBAL_LAYER, details, generators, numerics)


def call_backward(target, inputs, eps):
    target.loss(inputs.requires_grad_()).sum().backward()
    return (inputs + eps * inputs.grad.sign()).clamp(0, 1)


@pytest.mark.parametrize("attack", ["pgd", "fgsm", "auto", call_backward])
def test_a_training_step_is_unaffected(project, attack):
    model, files = Network(), set(project.directory.rglob("*"))
    model.layers[1].eval().requires_grad_(False)
    F.cross_entropy(model(INPUTS), LABELS).backward()
    pending_loss, expected = F.cross_entropy(model(INPUTS), LABELS), hash_state(model)
    for _ in range(2):
        result = run_attack(model, INPUTS, LABELS, attack, 0.3)
        assert hash_state(model) == expected
    pending_loss.backward()
    assert not result.inputs.requires_grad and result.is_adversarial.all()
    assert set(project.directory.rglob("*")) == files
    assert not list(Path(os.environ["HARNESS_CACHE"]).iterdir())


def test_changed_weights_are_restored_and_reported():
    def erase_weights(target, inputs, eps):
        target.real_model.head.weight.data.zero_()
        return inputs

    expected = hash_state(model := Network())
    with pytest.raises(Violation, match="weights changed"):
        run_attack(model, INPUTS, LABELS, erase_weights)
    assert hash_state(model) == expected


@pytest.mark.parametrize(
    "context", [nullcontext, torch.no_grad, torch.inference_mode, partial(torch.autocast, "cpu")]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_the_result_is_that_of_float32_in_any_context(context, dtype):
    model = nn.Sequential(nn.Flatten(), nn.Linear(48, 3)).bfloat16().float()
    expected = run_attack(model, INPUTS, LABELS, "pgd", steps=2, seed=0).inputs
    with context():
        converted = copy.deepcopy(model).to(dtype)
        state = hash_state(converted)
        result = run_attack(converted, INPUTS.clone(), LABELS.clone(), "pgd", steps=2, seed=0)
        assert hash_state(converted) == state
    assert result.inputs.equal(expected)
    model(result.inputs).sum().backward()


@pytest.mark.parametrize("steps", [1, 10])  # without and with an optimized copy
def test_each_call_attacks_the_current_weights(steps):
    model = nn.Sequential(nn.Conv2d(3, 3, 4), nn.BatchNorm2d(3), nn.Flatten())
    attack = partial(run_attack, inputs=INPUTS, labels=LABELS, attack="bim", steps=steps)
    before = attack(model).inputs
    model[0].weight.data.neg_()
    assert attack(model).inputs.equal(after := attack(copy.deepcopy(model)).inputs)
    assert not after.equal(before)


def test_later_calls_skip_the_probes_and_keep_no_model_alive():
    model, sizes = nn.Sequential(nn.Flatten(), nn.Linear(48, 3)), []
    model.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    for _ in range(2):
        sizes.clear()
        run_attack(model, INPUTS, LABELS, "fgsm")
    assert sizes == [16] * 3  # the clean inputs, the gradient and the result
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


def test_a_compiled_model_is_not_recompiled():
    graphs, model = [], nn.Sequential(nn.Flatten(), nn.Linear(48, 3))
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
    run_attack(compiled, INPUTS, LABELS, "fgsm")
    assert not graphs
