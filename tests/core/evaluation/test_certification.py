"""Certifiers in a grid: their rows, the check against attacks, reports and requirements."""

import json

import pandas as pd
import pytest
import torch

import harness
from harness import BadInput, Unsuitable, certifier
from support.helpers import get_value, select_rows

FGSM = {"use": "fgsm", "eps": [0.01, 0.03]}


def certify_linear(target, inputs, eps, *, norm, scale: float = 1, parity: int = -1):
    """Exact for scale 1, and unsound below it. With a `parity`, it covers only such labels."""
    weight, labels = target.real_model[1].weight, target.truth[:, None]
    logits = target.real_model(inputs)
    norms = (weight - weight[labels]).norm(1 if norm == "linf" else 2, dim=2)
    margins = logits.gather(1, labels) - logits - scale * eps.view(-1, 1) * norms
    is_covered = (labels[:, 0] % 2 == parity) | (parity < 0)
    return (margins.scatter(1, labels, 1) > 0).all(1) & is_covered


def create_entry(**options):
    return {"use": certify_linear, "label": "linear", "eps": [0.01, 0.03]} | options


def read_output(project, name):
    return (project.output_directory / name).read_text()


def test_certified_rows_stay_out_of_the_worst_case(project):
    metrics = ["accuracy", "success-rate", "perturbation-size"]
    expected = project.run(attacks=[FGSM], metrics=metrics)
    rows = project.run(attacks=[FGSM], certifiers=[create_entry(scale=2)], metrics=metrics)
    is_certificate = rows["attack"].isin(["linear", "certified"])
    pd.testing.assert_frame_equal(rows[~is_certificate], expected)
    assert set(rows["metric"][is_certificate]) == {"accuracy", "success-rate"}
    exact = project.compute_exact_accuracy("linf", 0.06)
    assert get_value(rows, attack="certified", eps=0.03) == exact
    assert get_value(rows, "success-rate", attack="certified", eps=0.03) == pytest.approx(
        1 - exact / 0.9
    )


def test_certified_row_combines_certifiers_and_larger_budgets(project):
    entries = [create_entry(parity=0, eps=0.01), create_entry(parity=1, eps=0.03, label="odd")]
    rows = project.run(certifiers=entries)
    even, odd = get_value(rows, attack="linear"), get_value(rows, attack="odd")
    assert min(even, odd) > 0
    assert select_rows(rows, attack="certified")["value"].tolist() == pytest.approx(
        [even + odd, odd]
    )


def test_cells_are_reused_and_independent_of_batch_size(project):
    project.write(
        "proofs.py",
        "def certify(target, inputs, eps): return inputs.flatten(1)[:, 0] < eps.flatten()",
    )
    grid = {"certifiers": [{"use": "proofs.py:certify", "eps": [0.4, 0.6]}]}
    rows = project.run(**grid)
    assert set(project.run(dry_run=True, **grid)["status"]) == {"done"}
    assert (
        project.run(batch_size=3, out="other", **grid)["value"].tolist() == rows["value"].tolist()
    )


def test_a_contradiction_fails_both_cells_also_in_a_rerun(project):
    grid = {"attacks": [FGSM], "certifiers": [create_entry(scale=0.3, eps=0.03)]}
    for _ in range(2):
        rows = project.run(**grid).query("eps == 0.03").set_index("attack")
        assert set(rows["status"]) == {"failed"} and len(rows) == 4
        for label in ("fgsm", "linear"):
            assert rows["error"][label].startswith("contradiction: linear linf 0.03 certifies")
    assert json.loads(read_output(project, "verdict.json"))["status"] == "failed"


@pytest.mark.parametrize(("error_rate", "status"), [(0, "failed"), (1e-6, "failed"), (0.2, "ok")])
def test_contradictions_within_the_error_rate_are_tolerated(project, error_rate, status):
    @certifier(error_rate=error_rate)
    def certify(target, inputs, eps):
        return certify_linear(target, inputs, eps, norm="linf", scale=0.3)

    rows = project.run(attacks=[FGSM], certifiers=[{"use": certify, "eps": 0.03}])
    assert select_rows(rows, attack="certified")["status"].tolist() == [status]


@pytest.mark.parametrize("result", [torch.ones(36), torch.ones(36, 1).bool(), True])
def test_a_malformed_result_fails_the_cell(project, result):
    rows = project.run(certifiers=[{"use": lambda target, inputs, eps: result, "eps": 0.1}])
    assert rows["status"].tolist() == ["ok", "failed", "failed"]
    assert "the certifier returned" in rows["error"][1]


def reject_model(target, inputs, eps):
    raise Unsuitable("it has no such layer")


def test_a_skipped_certifier_is_listed_and_meets_no_requirement(project):
    requirement = {"metric": "accuracy", "attack": "certified", "eps": 0.01, "min": 0}
    rows = project.run(certifiers=[{"use": reject_model, "eps": 0.01}], require=[requirement])
    assert rows["attack"].tolist() == ["none"]
    assert "it has no such layer" in read_output(project, "report.md")
    assert json.loads(read_output(project, "verdict.json"))["status"] == "missed"


def test_a_requirement_on_the_certified_row_needs_no_strong_attack(project):
    common = {"metric": "accuracy", "eps": 0.01, "min": 0.2}
    require = [
        common | {"attack": "certified"},
        common,
        common | {"attack": "certified", "min": 0.9},
    ]
    project.run(attacks=[FGSM], certifiers=[create_entry()], require=require)
    results = json.loads(read_output(project, "verdict.json"))["requirements"]
    assert [result["status"] for result in results] == ["met", "missed", "missed"]


def test_the_leaderboard_has_both_bounds_and_a_grid_that_reproduces_them(project):
    certifiers = [create_entry(scale=2, eps=[0.01, 0.02])]
    rows = project.run(attacks=[FGSM], certifiers=certifiers)
    document = json.loads(read_output(project, "leaderboard.json"))
    actual = [
        (b["is_certified"], b["rows"][0]["value"], b["rows"][0]["certified"])
        for b in document["boards"]
    ]
    certified, worst = (
        select_rows(rows, attack=a)["value"].tolist() for a in ("certified", "worst-case")
    )
    assert actual == [
        (False, worst[0], certified[0]),
        (True, certified[1], certified[1]),
        (False, worst[1], None),
    ]
    assert list(document["boards"][0]["rows"][0]["attacks"]) == ["fgsm"]
    assert document["entries"][0]["grid"]["certifiers"][0]["eps"] == [0.01, 0.02]
    assert "| certified" in read_output(project, "leaderboard.md")
    assert "linear / none, certified" in read_output(project, "figures/arrays_linf_budget.svg")


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"attacks": [FGSM | {"label": "certified"}], "certifiers": []}, "label is taken"),
        ({"attacks": [{"use": "crown", "eps": 0.1}]}, "it belongs in 'certifiers'"),
        ({"attacks": [FGSM | {"label": "linear"}]}, "an attack has the same label"),
        ({"metrics": ["perturbation-size"]}, "bounds none of the metrics"),
        ({"certifiers": [create_entry(eps=None)]}, "needs 'eps'"),
        ({"certifiers": [create_entry(eps=2)]}, "did you mean 2/255"),
    ],
)
def test_an_invalid_grid_is_rejected(project, sections, message):
    with pytest.raises(BadInput, match=message):
        project.run(**{"certifiers": [create_entry()]} | sections)


def test_latex_keeps_equal_bounds_in_separate_rows(project):
    project.run(
        attacks=[{"use": "apgd", "loss": "targeted", "eps": 0.01}],
        certifiers=[create_entry(eps=0.01)],
    )
    text = read_output(project, "tables.tex")
    assert "worst-case (apgd)" in text and "certified (linear)" in text


def test_only_a_derived_metric_can_be_certified():
    with pytest.raises(TypeError, match="needs derive"):
        harness.Metric(measure=lambda outcome: outcome.output, on_certificates=True)
