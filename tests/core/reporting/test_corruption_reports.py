"""Means over corruptions in rows, tables, leaderboards and requirements."""

import json
import shutil

import numpy as np
import pytest
import torch

import harness
from harness import BadInput, Metric, testing
from harness.evaluation.corruption_means import average_metric
from harness.evaluation.metric_estimation import MetricEstimator
from harness.reporting.results import load_results
from harness.reporting.writer import write_report
from support.helpers import get_value, select_rows
from support.leaderboards import NEGATED_MODEL, get_ranks, read_leaderboards
from support.project import Project

SOURCE = """
from typing import Literal
import harness

@harness.corruption(
    names=["darken", "flip"],
    caveat="toy images",
    reference_errors=lambda dataset, **_: {"darken": 0.5, "flip": 0.8},
)
def toys(batch, severity, *, name: Literal["darken", "flip", "nan", "identity"]):
    inputs = batch.inputs
    flipped = inputs.flip(-1) if severity == 1 else inputs
    return {"darken": inputs**(1 + severity), "flip": flipped, "nan": inputs / 0}.get(name, inputs)
"""
TOYS = {"use": "toys.py:toys"}
ACCURACY = {"metric": "accuracy", "norm": "corruption", "model": "linear"}
REQUIREMENTS = [
    ACCURACY | {"min": 0.4},
    ACCURACY | {"min": 0.5},  # the value meets it, but its interval does not
    ACCURACY | {"eps": 2, "min": 0.45},
    ACCURACY | {"eps": 2, "attack": "flip", "min": 0.75},
    {"metric": "mce", "model": "linear", "max": 110},
    {"metric": "accuracy", "model": "linear", "min": 0.75},
]


@pytest.fixture
def project(project):
    project.write("toys.py", SOURCE)
    return project


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """A project, the rows of its run, and whether each sample is correct in each cell."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory := tmp_path_factory.mktemp("corruptions"))
        patch.setenv("HARNESS_CACHE", str(directory / "cache"))
        project = Project(directory)
        project.write("toys.py", SOURCE)
        attacks = [TOYS, {"use": "fgsm", "eps": 0.01}]
        rows = project.run(
            models=["nets.py:linear", NEGATED_MODEL], attacks=attacks, require=REQUIREMENTS
        )
    inputs = project.inputs
    cells = [[inputs ** (1 + s) for s in range(1, 6)], [inputs.flip(-1), *[inputs] * 4]]
    predictions = np.array([[project.model(x).argmax(1) for x in row] for row in cells])
    return project, rows, predictions == project.labels


def test_means_and_errors_match_a_direct_computation(finished):
    _, rows, is_correct = finished
    rows = select_rows(rows, model="linear", norm="corruption")
    for severity in range(1, 6):
        expected = is_correct[:, severity - 1].mean()
        assert get_value(rows, attack="mean", eps=severity) == pytest.approx(expected)
    assert get_value(rows, attack="darken", eps=-1) == pytest.approx(is_correct[0].mean())
    assert get_value(rows, attack="mean", eps=-1) == pytest.approx(is_correct.mean())
    errors = 1 - is_correct.mean((1, 2))
    assert get_value(rows, "mean-error") == pytest.approx(errors.mean())
    assert get_value(rows, "mce") == pytest.approx(100 * (errors / [0.5, 0.8]).mean())
    assert set(rows["flags"]) == {""} and set(rows["n"]) == {40}


def test_a_worst_case_covers_only_its_severity(finished):
    _, rows, is_correct = finished
    is_robust = is_correct.all(0) & is_correct[1, -1]  # the last is the clean input
    assert is_robust[1].mean() > is_robust[:2].all(0).mean()
    worst = select_rows(
        rows, model="linear", norm="corruption", attack="worst-case", metric="accuracy"
    )
    assert worst["value"].tolist() == pytest.approx(is_robust.mean(1))


def test_requirements_default_to_the_mean(finished):
    _, rows, _ = finished
    results = rows.attrs["verdict"]["requirements"]
    assert [result["status"] for result in results] == ["met", "missed", *["met"] * 4]
    selected = [[(row["attack"], row["eps"]) for row in result["rows"]] for result in results]
    overall = [("mean", -1)]
    assert selected == [overall, overall, [("mean", 2)], [("flip", 2)], overall, [("none", 0)]]


def test_the_report_has_the_means_and_is_rebuilt_from_the_store(finished, tmp_path):
    project, _, is_correct = finished
    directory = project.output_directory
    boards = [b for b in read_leaderboards(directory) if b["norm"] == "corruption"]
    expected = [("accuracy", b) for b in ("all", *"12345")] + [
        ("mean-error", "all"),
        ("mce", "all"),
    ]
    assert [(board["metric"], board["budget"]) for board in boards] == expected
    for board in boards[0], boards[-1]:
        assert get_ranks(board) == [("linear", 1), ("negated", 2)]
    assert boards[0]["rows"][0]["value"] == pytest.approx(is_correct.mean())
    report = (directory / "report.md").read_text()
    assert "arrays, corruption: toy images" in report
    assert f"{100 * is_correct.mean():.1f}" in (directory / "tables.tex").read_text()
    assert (
        "severity (corruption)" in (directory / "figures/arrays_corruption_budget.svg").read_text()
    )
    shutil.copytree(directory / "store", tmp_path / "store")
    write_report(load_results([tmp_path]), tmp_path)
    assert (tmp_path / "report.md").read_text() == report


def test_an_entry_with_fewer_corruptions_is_unranked_and_has_no_mce(project):
    attacks = [TOYS | {"name": "flip"}, TOYS | {"name": "darken", "only": {"model": "negated"}}]
    rows = project.run(models=["nets.py:linear", NEGATED_MODEL], attacks=attacks)
    assert select_rows(rows, metric="mce")["model"].tolist() == ["negated"]
    for board in read_leaderboards(project.output_directory)[:6]:
        assert get_ranks(board) == [("negated", 1), ("linear", None)]
        assert board["rows"][1]["unranked_because"].startswith("missing darken")
    assert "≤" not in (project.output_directory / "leaderboard.md").read_text()


def test_an_invalid_output_fails_the_means_that_include_it(project):
    attacks = [TOYS | {"eps": [1, 2]}, TOYS | {"name": "nan", "eps": 2}]
    rows = project.run(attacks=attacks, require=[ACCURACY | {"min": 0}])
    means = select_rows(rows, attack="mean", metric="accuracy")
    assert dict(zip(means["eps"], means["status"], strict=True)) == {
        1: "ok",
        2: "failed",
        -1: "failed",
    }
    assert select_rows(rows, metric="mce").empty  # three severities are missing
    verdict = json.loads((project.output_directory / "verdict.json").read_text())
    assert verdict["requirements"][0]["status"] == "failed"
    [cell] = verdict["failed_cells"]
    assert cell["attack"] == "nan" and "NaN or infinite" in cell["error"]
    [row] = read_leaderboards(project.output_directory)[0]["rows"]
    assert (row["rank"], row["value"]) == (None, None)


def test_a_baseline_must_have_the_same_corruptions(project):
    project.run(attacks=[TOYS | {"eps": 1}], out=project.directory / "base")
    for names, status in (["darken", "flip"], "met"), (["darken", "identity"], "missed"):
        attacks, require = [TOYS | {"name": names, "eps": 1}], [ACCURACY | {"baseline": "base"}]
        [result] = project.run(attacks=attacks, require=require).attrs["verdict"]["requirements"]
        assert result["status"] == status
    assert "with other attacks" in result["reason"]


def test_labels_of_a_set(project):
    attacks = [TOYS | {"label": "mine"}, TOYS | {"label": "one", "name": "flip"}, TOYS]
    labels = set(project.run(attacks=attacks, dry_run=True)["attack"])
    assert labels == {"none", "mine(name=darken)", "mine(name=flip)", "one", "darken", "flip"}
    with pytest.raises(BadInput, match="the label 'mean' is reserved"):
        project.run(attacks=[TOYS | {"label": "mean", "name": "flip"}])


def test_the_interval_of_a_mean_covers_although_cells_are_correlated():
    rng, estimator, hits = np.random.default_rng(0), MetricEstimator(0, None), []
    rate = Metric(derive=lambda _: None, is_rate=True, better="higher")
    for _ in range(300):
        outcomes = rng.random((15, 30)) < rng.beta(0.6, 0.2, 30)
        metric, statistics = average_metric(rate, list(outcomes.astype(float)))
        row = estimator.estimate(metric, statistics, metric.reduce, is_paired=False)
        hits.append(row["ci_low"] <= 0.75 <= row["ci_high"])
    assert np.mean(hits) >= 0.94


def test_a_pooled_metric_is_reduced_per_cell():
    pooled = Metric(derive=lambda _: None, reduce=lambda s: s[:, 0].sum() / s[:, 1].sum())
    cells = [np.array([[1.0, 2], [1, 8]]), np.array([[3.0, 4], [np.nan, np.nan]])]
    metric, statistics = average_metric(pooled, cells)
    assert metric.reduce(statistics) == pytest.approx((2 / 10 + 3 / 4) / 2)


def overwrite_labels(batch, severity):
    batch.truth.zero_()
    return batch.inputs / 2


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda batch, severity: batch.inputs, "never changes"),
        (lambda batch, severity: batch.inputs + 1, r"outside \[0, 1\]"),
        (lambda batch, severity: batch.inputs * torch.rand_like(batch.inputs), "second run"),
        (lambda batch, severity: batch.inputs * batch.inputs.mean(0), "on its batch"),
        (overwrite_labels, "modifies the ground truth"),
    ],
)
def test_a_broken_corruption_does_not_conform(function, message):
    with pytest.raises(AssertionError, match=message):
        testing.check_corruption({"use": harness.corruption()(function), "eps": 1})
