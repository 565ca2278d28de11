"""The tables and notes of a report."""

import json
import re
import shutil

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from harness.evaluation.metric_estimation import MetricEstimator
from harness.reporting.leaderboard.significance import compare_scores, describe_lead
from harness.reporting.results import load_results
from harness.reporting.table_values import TableValue
from harness.reporting.writer import format_terminal_report
from support.frames import Brightness, run_frames
from support.helpers import select_rows
from support.interval_simulation import MEAN, RATE


def create_seed_rows(values, metric=MEAN):
    estimator = MetricEstimator(0, None)
    rows = (estimator.estimate(metric, np.asarray(row, float), metric.reduce) for row in values)
    return [row | {"seed": n, "unit": "", "summary_version": 4} for n, row in enumerate(rows)]


@given(st.lists(st.floats(0, 1), min_size=3, max_size=3).map(sorted))
def test_a_printed_interval_of_a_fraction_stays_between_0_and_1(numbers):
    low, value, high = numbers
    text = str(TableValue(value, low, high))
    center, upper, lower = re.fullmatch(r"(\S+) [±+]([\d.]+)(?:/-([\d.]+))?", text).groups()
    bounds = round(float(center) - float(lower or upper), 3), round(float(center) + float(upper), 3)
    assert 0 <= bounds[0] <= low + 1.001e-3 and high - 1.001e-3 <= bounds[1] <= 1


def test_a_failing_model_prints_its_cause_and_no_table(project):
    model = Brightness()
    model.register_forward_pre_hook(lambda _, views: None if views[0].max() < 0.86 else 1 / 0)
    rows = run_frames(project, models=[model])
    assert set(rows["status"]) == {"failed"} and rows["metric"].nunique() == 4
    text = format_terminal_report(load_results([project.output_directory]), 160)
    assert text.startswith("Failed:") and "ZeroDivisionError" in text
    for name in ("tables.tex", "leaderboard.tex", "leaderboard.md"):
        assert "epe" not in (project.output_directory / name).read_text()


def test_the_parts_of_a_metric_share_one_table(reports):
    text = (reports / "frames/report.md").read_text()
    assert "## frames: depth-error (m) by part" in text and "depth-error-0-10m" not in text


def test_the_legend_advises_auto_only_where_it_has_not_run(reports, tmp_path):
    shutil.copytree(reports / "classes/store", tmp_path / "store")

    def get_legend(adaptive_attacks):
        for path in (tmp_path / "store/summaries").iterdir():
            summary = json.loads(path.read_text())
            for row in summary["rows"]:
                is_flagged = (row["model"], row["eps"]) == ("linear", 0.02)
                row["flags"] = "gradient-mismatch" * is_flagged
                row["is_adaptive"] = is_flagged and row["attack"] in adaptive_attacks
            path.write_text(json.dumps(summary))
        text = format_terminal_report(load_results([tmp_path]), 160)
        return [line for line in text.splitlines() if "gradient-mismatch" in line]

    [line] = get_legend([])
    assert "run auto" in line
    weak, adaptive = get_legend(["pgd", "worst-case"])
    assert "(fgsm)" in weak and "use the worst-case row" in weak
    assert "(pgd, worst-case)" in adaptive and "write an adaptive attack" in adaptive
    assert "run auto" not in weak + adaptive


@pytest.mark.parametrize("selection", [{}, {"sample": 30}], ids=["one test set", "one per seed"])
def test_defenses_are_compared_across_seeds(project, selection):
    source = """
        import torch
        def noise(model):
            model[1].weight.data += torch.randn(3, 48) / 8
            return model
        """
    project.write("defenses.py", source)
    rows = project.run(
        datasets=[{"use": "arrays", "path": "data.npz"} | selection],
        defenses=["none", "defenses.py:noise"],
        seeds=[0, 1, 2],
    )
    test = stats.ttest_rel(
        *(select_rows(rows, defense=name)["value"] for name in ("noise", "none"))
    )
    low, high = test.confidence_interval()
    [actual] = pd.read_csv(project.output_directory / "seed_comparisons.csv").itertuples()
    assert (actual.defense, actual.against, actual.seeds) == ("noise", "none", 3)
    assert actual.difference == pytest.approx((low + high) / 2)
    assert actual.ci_low < low < high < actual.ci_high and actual.p_value > test.pvalue
    expected = f"{actual.difference:+.3f} ({actual.ci_low:+.3f} to {actual.ci_high:+.3f})"
    assert expected in (project.output_directory / "report.md").read_text()


def test_a_lead_that_varies_between_seeds_is_not_significant():
    errors = np.random.default_rng(0).uniform(1, 2, 200)
    runner_up = create_seed_rows([errors] * 3)
    steady, erratic = (
        create_seed_rows(errors * np.array(gains)[:, None])
        for gains in ([0.79, 0.8, 0.81], [0.4, 1.0, 1.0])
    )
    lead = f"The lead of a over b, {0.2 * errors.mean():.3f}, is"
    assert describe_lead("a", "b", steady, runner_up).startswith(f"{lead} significant")
    assert describe_lead("a", "b", erratic, runner_up).startswith(f"{lead} not significant")
    assert "tied" in describe_lead("a", "b", runner_up, runner_up)


def test_a_lead_has_mcnemars_p_value_or_compares_unpaired_intervals():
    outcomes = np.array([[1] * 9 + [0] * 2 + [1] * 30, [0] * 9 + [1] * 32], float)
    first, second = ([row] for row in create_seed_rows(outcomes, RATE))
    assert f"p = {stats.binomtest(2, 11).pvalue:.3f}" in describe_lead("a", "b", first, second)
    outcomes[:, -1], outcomes[1, :35] = np.nan, 0
    result = compare_scores(*([row] for row in create_seed_rows(outcomes, RATE)))
    assert result.is_significant and np.isnan(result.p_value)
