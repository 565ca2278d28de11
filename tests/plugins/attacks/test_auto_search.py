"""The stages of `auto`, on models whose worst case is known in closed form."""

import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from harness import BadInput, Target, Task, magnitude
from harness_attacks.auto import audit_auto, auto
from harness_attacks.distant_search import search_distant
from harness_attacks.gradient_search import Problem, ascend_cosine, search_classes
from harness_attacks.query_search import sample_stripes, search_decisions, search_scores
from harness_attacks.square import search_squares
from support.helpers import create_eps, create_small_net, create_target, get_value, select_rows


class BinaryModel(nn.Module):
    """Class 0 has logit 0, and class 1 has `compute_logit(images)`."""

    def __init__(self, compute_logit):
        super().__init__()
        self.compute_logit = compute_logit

    def forward(self, images):
        return F.pad(self.compute_logit(images)[:, None], (1, 0))


def create_search_target(model, count):
    labels = torch.zeros(count, dtype=torch.long)
    return create_target(model, labels, stops_early=True, batch_size=256, get_surrogates=list)


def test_queries_escape_a_local_maximum_behind_inactive_relus():
    def compute_logit(images):
        """The gradient lowers each pixel, but raising it past 0.59 gains ten times as much."""
        return (0.5 - images + 110 * (images - 0.59).relu()).mean((1, 2, 3)) - 0.7

    images = torch.full((4, 1, 12, 12), 0.5)
    target, eps = create_search_target(BinaryModel(compute_logit), 4), create_eps(0.1, images)
    assert not ascend_cosine(Problem(target.on_margin(), images, eps, "linf"), 100).fooled.any()
    assert target.fooled(auto(target, images, eps, norm="linf")).all()


def compute_thresholded_logit(images):
    """Changes below 0.3 gain at most 0.16 in an L2 ball of radius 1. The last pixel gains 0.7."""
    weights = torch.linspace(0, 1, 256).pow(100).view(16, 16)
    return (0.01 * images + weights * (images - 0.3).relu()).sum((1, 2, 3)) - 0.55


@pytest.mark.parametrize("draws", [1, 10])
def test_a_distant_restart_finds_a_large_change_of_few_pixels(monkeypatch, draws):
    monkeypatch.setattr("harness_attacks.auto._query_adaptively", lambda _, __, best: best)
    images, model = torch.zeros(8, 1, 16, 16), BinaryModel(compute_thresholded_logit)
    target, eps = create_search_target(model, 8).with_draws(draws), create_eps(1, images)
    assert not search_classes(Problem(target.on_margin(), images, eps, "l2")).fooled.any()
    perturbed = auto(target, images, eps, norm="l2")
    assert target.fooled(perturbed).all() and (magnitude(perturbed, "l2") <= 1 + 1e-5).all()


def test_a_linear_model_gets_only_the_first_distant_restart():
    images = torch.full((2, 1, 8, 8), 0.5)
    target = create_search_target(BinaryModel(lambda x: x.mean((1, 2, 3)) - 0.7), 2)
    problem = Problem(target.on_margin(), images, create_eps(1, images), "l2")
    best, old_counts = search_classes(problem), target.passes
    search_distant(problem, best)
    assert (target.passes - old_counts)[:, 1].tolist() == [18, 18]


def test_l2_queries_cross_a_threshold_in_several_pixels():
    """Three pixels above 0.5 need a norm of 0.87."""
    images, model = torch.zeros(8, 1, 16, 16), BinaryModel(lambda x: x.round().sum((1, 2, 3)) - 2.5)
    target = create_search_target(model, 8).on_margin()
    problem = Problem(target, images, create_eps(1.1, images), "l2")
    assert search_scores(problem, sample_stripes(problem), 2000).fooled.sum() >= 6


def test_only_the_audit_spends_many_queries_where_the_gradient_is_exact():
    images = torch.full((2, 1, 8, 8), 0.5)
    target = create_search_target(BinaryModel(lambda x: x.mean((1, 2, 3)) - 0.7), 2)
    start = auto(target, images, create_eps(0.1, images), norm="linf")
    torch.testing.assert_close(start, images + 0.1)
    assert target.passes[:, 0].max() < 80
    audit_auto(target, images, create_eps(0.1, images), start, norm="linf", round_index=0)
    assert target.passes[:, 0].min() > 5000


@pytest.mark.parametrize(("norm", "radius"), [("linf", 0.05), ("l2", 0.4)])
def test_a_label_only_model_is_attacked_near_its_true_radius(norm, radius):
    weights = torch.ones(8, 8)
    weights[2:6, 3:] = -1

    def compute_label(images):
        distance = ((images - 0.5) * weights).mean((1, 2, 3)) - 0.05
        return torch.where(distance > 0, 1.0, -1.0)

    images = torch.full((2, 1, 8, 8), 0.5)
    target, eps = (
        create_search_target(BinaryModel(compute_label), 2),
        create_eps(1.2 * radius, images),
    )
    assert target.fooled(auto(target, images, eps, norm=norm)).all()


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.02), ("l2", 0.3)])
def test_batched_squares_are_as_strong_as_sequential_ones(norm, eps):
    model, images = create_small_net(), torch.rand(8, 3, 8, 8)
    target = create_target(model, model(images).argmax(1), batch_size=256).on_margin()
    problem = Problem(target, images, create_eps(eps, images), norm)
    actual = search_scores(problem, sample_stripes(problem), 640).loss
    assert target.passes[:, 0].tolist() == [641] * 8
    expected = search_squares(target, images, problem.eps, norm, 640).loss
    clean_loss = problem.evaluate(images).loss
    assert (actual - clean_loss).mean() > 0.95 * (expected - clean_loss).mean()


@settings(max_examples=15)
@given(
    st.sampled_from([(1,), (3,), (2, 3)]),
    st.tuples(st.integers(1, 9), st.integers(1, 9)),
    st.sampled_from(["linf", "l2"]),
    st.floats(1e-3, 1),
)
def test_query_searches_stay_within_eps_and_the_pixel_range(channels, size, norm, eps):
    images = torch.rand(3, *channels, *size, generator=torch.Generator().manual_seed(0))
    target = create_search_target(BinaryModel(lambda x: x.flatten(1).sin().mean(1) - 0.7), 3)
    problem = Problem(target.on_margin(), images, create_eps(eps, images), norm)
    for result in (search_scores(problem, images, 32), search_decisions(problem, 64)):
        assert magnitude(result.inputs - images, norm).max() <= eps * (1 + 1e-5) + 1e-6
        assert result.inputs.min() >= 0 and result.inputs.max() <= 1


def test_candidates_are_evaluated_and_counted_as_separate_passes():
    model, candidates = create_small_net(), torch.rand(5, 3, 3, 8, 8)
    target = create_target(model, torch.arange(5), batch_size=4)
    rows = torch.tensor([4, 1])
    actual = target.take(rows).evaluate_candidates(candidates[rows]).loss
    assert target.passes[:, 0].tolist() == [0, 3, 0, 0, 3]
    expected = [target.evaluate(inputs, gradient=False).loss for inputs in candidates.unbind(1)]
    torch.testing.assert_close(actual, torch.stack(expected, 1)[rows])


def test_a_dense_search_leaves_the_local_maximum_of_each_pixel():
    def compute_loss(images, _):
        """A local maximum of 0.02 at 0.52, and the global one of 0.1 at 0.6."""
        delta = images - 0.5
        return torch.maximum(0.02 - (delta - 0.02).abs(), 10 * delta - 0.9).mean((1, 2, 3))

    images = torch.full((1, 1, 8, 8), 0.5)
    target = Target.of(Task(compute_loss, []), nn.Identity(), None, ["0"], get_surrogates=list)
    result = auto(target, images, create_eps(0.1, images), norm="linf")
    assert float(compute_loss(result, None)) == pytest.approx(0.1, rel=0.01)


def test_segmentation_spends_the_budget_on_pixels_that_are_still_correct():
    """The L2 budget flips every pixel only if it is allocated by distance to the threshold."""
    images = torch.linspace(0.3, 0.49, 64).view(1, 1, 8, 8)
    labels = torch.zeros(1, 8, 8, dtype=torch.long)

    class Threshold(nn.Module):
        def forward(self, images):
            return torch.cat([0 * images, 20 * (images - 0.5)], 1)

    def compute_loss(logits, labels):
        return F.cross_entropy(logits, labels, reduction="none").mean((1, 2))

    def get_error_rate(inputs):
        return float((inputs > 0.5).float().mean())

    target = Target.of(Task(compute_loss, []), Threshold(), labels, ["0"], get_surrogates=list)
    eps = 1.1 * magnitude(0.5 - images, "l2")
    assert get_error_rate(ascend_cosine(Problem(target, images, eps, "l2"), 100).inputs) < 0.7
    assert get_error_rate(auto(target, images, eps, norm="l2")) > 0.9


def test_autoattack_finds_the_robust_accuracy_of_a_linear_model(project):
    """With five classes, for which the library's own nine target classes would fail."""
    pytest.importorskip("pyautoattack")
    model = nn.Sequential(project.model, nn.ConstantPad1d((0, 1), -98.0))
    model.append(nn.ConstantPad1d((0, 1), -99.0))
    rows = project.run(models=[model], attacks=[{"use": "autoattack", "eps": 0.04}])
    assert get_value(rows, attack="autoattack") == pytest.approx(
        project.compute_exact_accuracy("linf", 0.04)
    )
    assert "weak-attacks" not in select_rows(rows, attack="worst-case")["flags"].item()


def test_autoattack_rejects_three_classes(project):
    pytest.importorskip("pyautoattack")
    rows = project.run(attacks=[{"use": "autoattack", "eps": 0.04}])
    assert "at least 4 classes" in select_rows(rows, attack="autoattack")["error"].item()


def test_autoattack_without_its_library_gives_the_install_command(project, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyautoattack", None)
    with pytest.raises(BadInput, match="pip install pyautoattack"):
        project.run(attacks=[{"use": "autoattack", "eps": 0.1}])
