"""The audit of a cell, with attacks whose outcome on a linear model is known in closed form."""

import numpy as np
import pandas as pd
import pytest
import torch

from harness import ascend, attack
from harness_metrics.attack import audit
from support.helpers import get_value, select_rows

AUDIT_METRICS = ["audit", "audit-broken", "audit-escalated", "audit-escalated-broken"]


def audit_each_class(target, inputs, eps, start, *, norm, round_index, effort=1):
    """One step toward each class is optimal on a linear model."""
    best = ascend(target.on_margin(), inputs, eps, norm=norm, steps=0, start=start)
    for shift in (1, 2):
        objective = target.with_loss(
            lambda logits, labels, shift=shift: (
                logits.gather(1, (labels[:, None] + shift) % 3) - logits.gather(1, labels[:, None])
            ).squeeze(1)
        )
        result = ascend(objective, inputs, eps, norm=norm, steps=1)
        best.keep_stronger(torch.arange(len(inputs)), result)
    return best.inputs


@attack(pooled=True, audit=audit_each_class)
def skip_search(target, inputs, eps, *, norm):
    return inputs


@attack(pooled=True, audit=audit_each_class)
def solve_exactly(target, inputs, eps, *, norm):
    return audit_each_class(target, inputs, eps, inputs, norm=norm, round_index=0)


def audit_single_rows(target, inputs, eps, start, *, norm, round_index, effort=1):
    """Breaks the one sample of an audit, and no sample of an escalation."""
    is_audit = len(inputs) == 1
    return (
        audit_each_class(target, inputs, eps, start, norm=norm, round_index=0)
        if is_audit
        else start
    )


@attack(pooled=True, audit=audit_single_rows, strength="adaptive")
def never_converge(target, inputs, eps, *, norm):
    return inputs


def test_an_audit_that_never_passes_is_flagged(project):
    rows = project.run(attacks=[{"use": never_converge, "eps": 0.2}])
    assert "audit-failed" in select_rows(rows, attack="worst-case")["flags"].item()


@attack(audit=lambda target, inputs, eps, start, **_: (inputs + 2 * eps).clamp(0, 1))
def exceed_eps_in_audit(target, inputs, eps, *, norm):
    return inputs


def run_attack(project, function, eps, **options):
    entry = {"use": function, "label": "audited", "eps": eps}
    metrics = ["accuracy", "audit", "passes"]
    return select_rows(project.run(attacks=[entry], metrics=metrics, **options), attack="audited")


def get_counts(rows, **labels):
    return [get_value(rows, metric, **labels) for metric in AUDIT_METRICS]


def test_a_successful_audit_escalates_and_audits_a_fresh_sample(project):
    rows = run_attack(project, skip_search, 0.045)
    expected = project.compute_exact_accuracy("linf", 0.045)
    assert 0 < expected < 0.3
    assert get_value(rows) == pytest.approx(expected)
    assert get_counts(rows) == [2, 1, 35, 35 - round(40 * expected)]
    assert get_value(rows, "passes-backward") >= 2 * 37


def test_an_unsuccessful_audit_does_not_escalate(project):
    rows = run_attack(project, solve_exactly, 0.02)
    assert get_value(rows) == pytest.approx(project.compute_exact_accuracy("linf", 0.02))
    assert get_counts(rows) == [1, 0, 0, 0]


def test_audit_records_are_independent_of_batch_size_and_other_budgets(project):
    def read_records(name, eps, batch_size):
        run_attack(project, skip_search, eps, batch_size=batch_size, out=project.directory / name)
        cells = map(pd.read_parquet, (project.directory / name / "store/cells").glob("*.parquet"))
        [records] = [cell for cell in cells if "audited" in cell and cell["size"].max() > 0.04]
        return records.drop(columns="seconds")

    expected = read_records("single", 0.045, 64)
    assert expected["escalated"].any()
    pd.testing.assert_frame_equal(read_records("batched", [0, 0.001, 0.045], 3), expected)


def test_an_audit_that_exceeds_eps_fails_the_cell(project):
    rows = run_attack(project, exceed_eps_in_audit, 0.01)
    assert set(rows["status"]) == {"failed"}


def test_records_without_audit_columns_count_as_not_audited():
    metric = audit()
    assert metric.reduce(metric.derive({"id": np.array(["a", "b"], dtype=object)})) == 0
