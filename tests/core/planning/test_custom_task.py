"""The core is task-agnostic: a custom task with pairs of views in two sizes and dense outputs."""

from dataclasses import replace

import pytest
import torch
from torch import nn

from harness import BadInput, Component, Dataset, Metric, Sample, Split, Task, hookimpl
from harness_dda.bank import Bank
from support.helpers import get_value, select_rows


class Difference(nn.Module):
    def forward(self, left, right):
        return (left - right).mean(1)


def compute_errors(output, truth):
    return (output - truth["depth"]).abs().flatten(1)


def create_pairs():
    def read_sample(index):
        views = torch.full((2, 3, 4, 4 if index < 3 else 6), 0.5)
        return Sample(views, {"depth": torch.full(views.shape[-2:], -0.01), "name": str(index)})

    return Dataset("depth", Split(list("abcde"), read_sample))


class Depth:
    @hookimpl
    def harness_tasks(self):
        task = Task(
            loss=lambda output, truth: compute_errors(output, truth).mean(1),
            predict=lambda model, views: model(*views.unbind(1)),
            metrics=["error", "pooled"],
        )
        return [Component("depth", "", lambda: task, "1")]

    @hookimpl
    def harness_metrics(self):
        def sum_errors(outcome):
            errors = compute_errors(outcome.output, outcome.truth)
            return torch.stack([errors.sum(1), torch.ones_like(errors).sum(1)], 1)

        error = Metric(measure=lambda o: compute_errors(o.output, o.truth).mean(1), better="lower")
        pooled = Metric(
            measure=sum_errors, reduce=lambda s: s[:, 0].sum() / s[:, 1].sum(), better="lower"
        )
        return [
            Component("error", "", lambda: error, "1"),
            Component("pooled", "", lambda: pooled, "1"),
        ]


def test_loss_based_attacks_work_unchanged_and_bound_each_view(project):
    eps = {"linf": 0.1, "l2": 0.1}
    rows = project.run(
        plugins=[Depth()],
        datasets=[create_pairs, {"use": "arrays", "path": "data.npz"}],
        models=[
            {"use": Difference(), "task": "depth"},
            {"use": "nets.py:linear", "task": "classification"},
        ],
        attacks=[{"use": name, "eps": eps} for name in ("fgsm", "bim", "deepfool")],
    )
    rows = select_rows(rows, dataset="create_pairs")
    assert set(rows["attack"]) == {"none", "fgsm", "bim", "worst-case"}
    assert (
        "the task 'depth' has no fooled or logits"
        in (project.output_directory / "report.md").read_text()
    )
    small, large = (0.01 + 2 * 0.1 / (3 * pixels) ** 0.5 for pixels in (16, 24))
    for attack in ("fgsm", "bim", "worst-case"):
        assert get_value(rows, "error", attack=attack, norm="linf") == pytest.approx(0.21, 1e-4)
        l2_rows = select_rows(rows, attack=attack, norm="l2")
        assert get_value(l2_rows, "error") == pytest.approx((3 * small + 2 * large) / 5, 1e-4)
        assert get_value(l2_rows, "pooled") == pytest.approx((small + large) / 2, 1e-4)


class Weighted(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(()))

    def forward(self, left, right):
        return self.gain * (left - right).mean(1) - 0.01


def create_trainable_pairs():
    dataset = create_pairs()
    return replace(dataset, train=lambda: dataset.test)


def test_training_defenses_and_strong_attacks_take_pairs(project):
    Bank(torch.randn(3, 3, 2, 2).sign() / 10, "linf", 0.1).save("bank.safetensors")
    training = [
        {"use": "adversarial-training", "eps": 0.1},
        {"use": "dda", "bank": "bank.safetensors"},
    ]
    rows = project.run(
        plugins=[Depth()],
        datasets=[create_trainable_pairs],
        models=[Weighted()],
        train={"epochs": 20, "lr": 0.05, "schedule": "cosine"},
        defenses=["none", *training],
        attacks=[{"use": name, "eps": 0.1} for name in ("auto", "apgd")],
    )
    for attack in ("auto", "apgd"):
        assert get_value(rows, "error", defense="none", attack=attack) == pytest.approx(0.2, 1e-3)
        for entry in training:  # the views hold no signal, so the best gain is zero
            assert get_value(rows, "error", defense=entry["use"], attack=attack) < 0.05


@pytest.mark.parametrize("defense", ["randaugment", "autoaugment", "trades", "resize-pad"])
def test_a_defense_that_needs_class_labels_is_skipped(project, defense):
    grid = {"datasets": [create_trainable_pairs], "models": [Weighted()], "defenses": [defense]}
    with pytest.raises(BadInput, match="the task 'depth' has no logits"):
        project.run(plugins=[Depth()], **grid)
