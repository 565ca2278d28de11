"""N-FGSM's training inputs, on a linear model whose gradient sign is known."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from harness import Batch, Target
from harness_classification.task import classification
from harness_defenses.adversarial_training import n_fgsm


def test_inputs_are_noise_plus_a_sign_step_without_projection():
    model = nn.Sequential(nn.Flatten(), nn.Linear(12, 2))
    batch = Batch(range(4000), list(map(str, range(4000))), torch.full((4000, 3, 2, 2), 0.5), None)
    labels = torch.zeros(4000, dtype=torch.long)
    training = SimpleNamespace(
        target=lambda model, batch: Target.of(classification(), model, labels, batch.ids),
        task_loss=lambda model, batch: batch.inputs,
        fit=lambda model, loss: loss(model, batch),
    )
    deltas = (n_fgsm(model, training, eps=0.1) - 0.5).flatten(1)
    noise = deltas - 0.1 * (model[1].weight[1] - model[1].weight[0]).sign()
    assert noise.abs().max().item() == pytest.approx(0.2, abs=1e-4)
    assert noise.mean(0).abs().max() < 0.01
    assert noise.std().item() == pytest.approx(0.2 / 3**0.5, rel=0.02)
