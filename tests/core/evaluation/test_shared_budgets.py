"""An attack with a `screen` searches each sample down to the first eps that it survives."""

import pytest
import torch

from harness import Metric, attack
from harness_attacks.auto import auto, screen_auto
from support.helpers import get_value, select_rows

BUDGETS = [0.03, 0.005, 0.045, 0, 0.02, 0.01, 0.2]


def create_counting_attack(searched_eps):
    @attack(pooled=True, screen=screen_auto)
    def search(target, inputs, eps, *, norm):
        searched_eps.extend(eps.flatten().tolist())
        return auto(target, inputs, eps, norm=norm)

    return {"use": search, "eps": BUDGETS}


def check_accuracies(project, rows, label):
    for eps in BUDGETS[:-1]:  # the closed form ignores the pixel range, which the last one reaches
        expected = project.compute_exact_accuracy("linf", eps)
        assert get_value(rows, attack=label, eps=eps) == pytest.approx(expected)


@pytest.mark.parametrize("batch_size", [3, 64])
def test_each_sample_survives_at_most_one_search(project, batch_size):
    searched_eps = []
    rows = project.run(attacks=[create_counting_attack(searched_eps)], batch_size=batch_size)
    check_accuracies(project, rows, "search")
    counts = [round(40 * get_value(rows, attack="search", eps=eps)) for eps in BUDGETS if eps]
    assert max(counts) <= len(searched_eps) < 1.5 * max(counts) < sum(counts)


def test_smaller_budgets_are_screened_although_the_largest_is_survived(project):
    def screen_small(target, inputs, eps, *, norm):
        return screen_auto(target, inputs, eps, norm=norm).where(eps < 0.025, inputs)

    @attack(pooled=True, screen=screen_small)
    def fail_in_full(target, inputs, eps):
        return inputs

    rows = project.run(attacks=[{"use": fail_in_full, "eps": [0.02, 0.03]}])
    expected = project.compute_exact_accuracy("linf", 0.02)
    assert get_value(rows, attack="fail_in_full", eps=0.02) <= expected + 0.05 < 0.9


class NarrowBand(torch.nn.Module):
    """Misclassifies only mean brightnesses near 0.515, and its gradient elsewhere points away."""

    def forward(self, inputs):
        offset = inputs.flatten(1).mean(1) - 0.5
        logit = 1 - 2 * (-(((offset - 0.015) / 0.005) ** 2)).exp() - 0.5 * (4 * offset).tanh()
        return torch.stack([logit, torch.zeros_like(logit)], 1)


def test_a_large_budget_does_not_hide_what_a_small_one_finds(project):
    data = 0.5 + 0.002 * torch.randn(8, 1, 8, 8), torch.zeros(8).long()
    sections = {"datasets": [{"use": data, "task": "classification"}], "models": [NarrowBand()]}
    rows = project.run(**sections, attacks=[{"use": "auto", "eps": [0.02, 0.3]}])
    assert select_rows(rows, attack="worst-case")["value"].tolist() == [0, 0]


def test_a_metric_of_the_outputs_gets_every_search(project):
    def confidence():
        return Metric(measure=lambda outcome: outcome.output.amax(1), better="higher")

    searched_eps = []
    project.run(attacks=[create_counting_attack(searched_eps)], metrics=[{"use": confidence}])
    assert len(searched_eps) == 6 * 36


def test_a_sample_that_the_audit_breaks_is_searched_at_its_smaller_budgets(project):
    def audit(target, inputs, eps, start, *, norm, **_):
        return auto(target, inputs, eps, norm=norm)

    @attack(pooled=True, screen=lambda target, inputs, eps, norm: inputs, audit=audit)
    def fail_at_large_eps(target, inputs, eps, *, norm):
        return torch.where(eps > 0.1, inputs, auto(target, inputs, eps, norm=norm))

    entry = {"use": fail_at_large_eps, "eps": BUDGETS}
    rows = project.run(attacks=[entry], metrics=["accuracy", "audit"])
    check_accuracies(project, rows, "fail_at_large_eps")
    assert (
        select_rows(rows, metric="audit-escalated", attack="fail_at_large_eps")["value"] > 0
    ).all()


def test_the_audit_of_a_few_large_samples_is_shorter(project):
    efforts = []

    def audit(target, inputs, eps, start, *, effort, **_):
        efforts.append(effort)
        return start

    @attack(pooled=True, audit=audit)
    def skip_search(target, inputs, eps):
        return inputs

    model = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(4), project.model)
    for scale in (1, 16):
        project.save_data(images=project.images.repeat(scale, 1).repeat(scale, 2))
        project.run(models=[{"use": model}], attacks=[{"use": skip_search, "eps": 0.01}])
    assert efforts == [1, 36 / 64]
