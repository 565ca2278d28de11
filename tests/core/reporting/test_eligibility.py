"""A requirement passes, and an entry is ranked, only on evidence that is reliable."""

import json
import shutil

import numpy as np
import pytest

import harness
from harness import BadInput
from harness.evaluation.aggregation import SUMMARY_VERSION
from harness.evaluation.metric_estimation import MetricEstimator
from harness.reporting.results import load_results
from harness.reporting.row_checks import check_baseline, check_bounds
from support.interval_simulation import MEAN, POOLED, RATE
from support.leaderboards import NEGATED_MODEL, get_ranks, read_leaderboards
from support.project import ROOT

FGSM = {"use": "fgsm", "eps": 0.02}
CLEAN = {"metric": "accuracy", "min": 0}
ATTACKED = CLEAN | {"eps": 0.02}
ERRORS = np.linspace(1, 1.66, 12)
MASKED_MODEL = """
    from nets import linear

    def masked():
        net = linear()
        net.register_forward_pre_hook(lambda _, x: (255 * x[0]).round().byte() / 255 + 0 * x[0])
        return net
"""


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_rows(directory, changes, **labels):
    for path in (directory / "store/summaries").iterdir():
        rows = json.loads(path.read_text())["rows"]
        edit_json(path, rows=[r | changes if labels.items() <= r.items() else r for r in rows])


def get_reason(directory, requirement, **manifest_changes):
    """Return why the stored run misses `requirement`, or ""."""
    requirement = {"attack": "worst-case" if "eps" in requirement else "none"} | requirement
    edit_json(directory / "store/manifest.json", requirements=[requirement], **manifest_changes)
    verdict = load_results([directory]).verdict
    reason = verdict["requirements"][0]["reason"]
    assert (verdict["status"] == "passed") == (not reason)
    return reason


def run_requirement(project, requirement, **sections):
    [result] = project.run(require=[requirement], **sections).attrs["verdict"]["requirements"]
    assert (result["status"] == "met") == (not result["reason"])
    return result["reason"]


def create_row(statistics, metric=MEAN, groups=None, **changes):
    row = MetricEstimator(0, groups).estimate(metric, np.asarray(statistics, float), metric.reduce)
    labels = {"metric": "error", "attack": "none", "eps": 0, "how": "", "better": metric.better}
    return row | labels | {"summary_version": SUMMARY_VERSION} | changes


def downgrade_row(row):
    added = "summary_version", "statistics_digest", "unit_means", "is_exact"
    return {name: value for name, value in row.items() if name not in added}


def test_masked_model_is_unranked_and_meets_no_requirement(project):
    project.write("masked.py", MASKED_MODEL)
    metrics = ["accuracy", {"use": "latency", "repeats": 5}]
    project.run(models=["masked.py:masked", "nets.py:linear"], attacks=[FGSM], metrics=metrics)
    [board] = read_leaderboards(project.output_directory)
    assert get_ranks(board) == [("linear", 1), ("masked", None)]
    assert board["rows"][1]["value"] > board["rows"][0]["value"]
    assert "flagged dead-gradients" in (project.output_directory / "leaderboard.md").read_text()
    for attack in ("worst-case", "fgsm"):
        assert "run auto" in get_reason(project.output_directory, ATTACKED | {"attack": attack})
    assert not get_reason(project.output_directory, CLEAN)


def test_weak_attacks_meet_only_a_requirement_that_names_one(project):
    project.run(attacks=[FGSM])
    assert "add the attack auto" in get_reason(project.output_directory, ATTACKED)
    assert not get_reason(project.output_directory, ATTACKED | {"attack": "fgsm"})
    assert not run_requirement(project, ATTACKED, attacks=[FGSM, FGSM | {"use": "auto"}])


def test_unknown_flags_block_and_one_seed_suffices(project):
    project.run(models=["nets.py:linear", NEGATED_MODEL], seeds=[0, 1])
    for flag in ("seen-in-training", "future-flag", "undeclared-randomness"):
        edit_rows(project.output_directory, {"flags": flag}, model="linear", seed=1)
        is_blocking = flag != "undeclared-randomness"
        assert (flag in get_reason(project.output_directory, CLEAN)) == is_blocking
        assert project.run_cli("report", project.output_directory).exit_code == is_blocking
        expected = {"linear": None, "negated": 1} if is_blocking else {"linear": 1, "negated": 2}
        assert dict(get_ranks(read_leaderboards(project.output_directory)[0])) == expected


def test_masking_evidence_on_another_row_blocks_gradient_attacks(project):
    attacks = [{"use": "pgd", "eps": 0.03}, FGSM | {"use": "uniform-noise"}]
    project.run(attacks=[FGSM, *attacks])
    edit_rows(project.output_directory, {"flags": "black-box-wins"}, attack="pgd")
    reason = get_reason(project.output_directory, ATTACKED | {"attack": "fgsm"})
    assert "cell pgd linf 0.03 is flagged black-box-wins" in reason
    assert not get_reason(project.output_directory, ATTACKED | {"attack": "uniform-noise"})
    project.run_cli("report", project.output_directory)
    assert get_ranks(read_leaderboards(project.output_directory)[0]) == [("linear", None)]


def test_run_interrupted_before_its_flags_is_unfinished(project):
    project.run(require=[CLEAN])
    [path] = (project.output_directory / "store/summaries").iterdir()
    [row] = json.loads(path.read_text())["rows"]
    del row["flags"]
    edit_json(path, rows=[row], state=None)
    assert project.run_cli("report", project.output_directory).exit_code == 1
    assert load_results([project.output_directory]).verdict["status"] == "unfinished"
    assert get_ranks(read_leaderboards(project.output_directory)[0]) == [("linear", None)]


def test_output_directory_is_rejected_as_baseline(project):
    requirement = {"metric": "accuracy", "baseline": "out"}
    with pytest.raises(BadInput, match="own output directory"):
        project.run(require=[requirement])
    project.run()
    (project.directory / "link").symlink_to(project.output_directory)
    (project.directory / "alias").mkdir()
    (project.directory / "alias/store").symlink_to(project.output_directory / "store")
    for path in ("out", "link", "alias", "alias/../out", str(project.output_directory)):
        with pytest.raises(BadInput, match="own output directory"):
            project.run(require=[requirement | {"baseline": path}], out="out")


def test_report_rejects_a_stored_comparison_with_the_run_itself(project):
    project.run(out="before")
    assert not run_requirement(project, {"metric": "accuracy", "baseline": "before"})
    [stored] = json.loads((project.output_directory / "store/manifest.json").read_text())[
        "requirements"
    ]
    del stored["is_baseline_separate"]
    assert not get_reason(project.output_directory, stored)
    assert "own output directory" in get_reason(
        project.output_directory, stored | {"baseline": "out"}
    )


def test_baseline_rows_must_all_be_present_and_reliable(project):
    project.run(seeds=[0, 1], out="before")
    requirement = {"metric": "accuracy", "baseline": "before"}
    assert "missing the baseline's row for seed 1" in run_requirement(project, requirement)
    edit_rows(project.directory / "before", {"flags": "seen-in-training"})
    assert "baseline's row is unreliable" in run_requirement(project, requirement, seeds=[0, 1])


def test_released_store_is_a_baseline_and_keeps_its_exact_intervals(project):
    stores = ROOT / "tests/stores"
    shutil.copytree(stores / "0.2.0", "before")
    for name in ("grid.yaml", "net.py"):
        shutil.copy(stores / name, name)
    with (project.directory / "grid.yaml").open("a") as file:
        file.write("require: {metric: accuracy, baseline: before}\n")
    assert harness.run("grid.yaml", quiet=True).attrs["verdict"]["status"] == "passed"
    assert not get_reason(project.directory / "before", CLEAN | {"eps": 0.1, "attack": "fgsm"})
    edit_rows(project.directory / "before", {"ci_low": 0.5, "ci_high": 0.9})
    assert "run its grid again" in get_reason(project.directory / "before", CLEAN)


def test_incompatible_pair_misses_the_requirements_that_cover_it(project):
    datasets = [{"use": "arrays", "path": "data.npz", "label": name} for name in "ab"]
    project.run(datasets=datasets)
    pair = {"dataset": "b", "model": "Other(size=1)", "reason": "10 classes, expected 3"}
    for filters in ({}, {"dataset": "b"}, {"model": "other"}):
        assert "narrow the" in get_reason(
            project.output_directory, CLEAN | filters, incompatible=[pair]
        )
    for filters in ({"dataset": "a"}, {"model": "linear"}):
        assert not get_reason(project.output_directory, CLEAN | filters)
    edit_rows(project.output_directory, {"metric": "epe"}, dataset="b")
    assert not get_reason(project.output_directory, CLEAN)
    assert "narrow the" in get_reason(
        project.output_directory, CLEAN, incompatible=[pair | {"dataset": "c"}]
    )


def test_one_sample_shares_a_rank_and_prints_no_nan(project):
    rows = project.run(
        datasets=[{"use": "arrays", "path": "data.npz", "limit": 1}],
        defenses=["none", "bit-depth"],
        metrics=["accuracy", "seconds"],
        require=[CLEAN, {"metric": "seconds", "min": 0}],
    )
    statuses = [result["status"] for result in rows.attrs["verdict"]["requirements"]]
    assert statuses == ["missed", "met"]
    assert [row["rank"] for row in read_leaderboards(project.output_directory)[0]["rows"]] == [1, 1]
    assert "nan" not in (project.output_directory / "report.md").read_text().replace(
        "provenance", ""
    )


@pytest.mark.parametrize(
    ("candidate", "bounds", "expected"),
    [
        (ERRORS, {}, ""),
        (ERRORS * 1.002, {}, ""),
        (ERRORS * 0.8, {}, ""),
        (ERRORS * 1.05, {}, "worse than the baseline"),
        (ERRORS * 1.05, {"max": 0.1}, ""),
        (ERRORS, {"max": -0.1}, "out of bounds"),
        (ERRORS + 27.6 * (np.arange(12) < 2), {}, "inconclusive"),
        (np.append(ERRORS[1:], np.inf), {"min": 0}, "the value is not finite"),
        (ERRORS * np.nan, {}, "the value is not finite"),
    ],
)
def test_baseline_comparison_is_a_non_inferiority_test(candidate, bounds, expected):
    for baseline in (create_row(ERRORS), downgrade_row(create_row(ERRORS))):
        reason = check_baseline(bounds, create_row(candidate), baseline)
        assert reason.split(":")[0].split(",")[0] == expected


def test_infinite_baseline_and_missing_direction_do_not_pass():
    infinite = create_row(ERRORS * np.inf)
    assert "not finite" in check_baseline({}, infinite, infinite)
    assert "no direction" in check_baseline(
        {}, create_row(ERRORS / 2, better=None), create_row(ERRORS)
    )


@pytest.mark.parametrize(
    ("metric", "statistics"),
    [(MEAN, ERRORS), (RATE, ERRORS > 1.1), (POOLED, np.stack([ERRORS, ERRORS], 1))],
)
def test_one_group_passes_only_if_identical(metric, statistics):
    row, better_row = (create_row(s, metric, np.zeros(12)) for s in (statistics, statistics / 2))
    assert "one sample or group" in check_bounds({"max": 1000}, row)
    assert not check_baseline({}, row, row) and not check_baseline({}, row, downgrade_row(row))
    reason = check_baseline({"max": 1000}, better_row, row)
    assert reason.startswith("inconclusive") and "nan" not in reason


def test_rounding_differences_count_as_identical():
    row, baseline = (create_row(ERRORS * gain, groups=np.zeros(12)) for gain in (1 + 1e-7, 1))
    assert not check_baseline({}, row, baseline)


def test_outdated_grouped_rate_is_not_compared_by_its_replicates():
    row, baseline = (create_row(limit < ERRORS, RATE, np.arange(12) % 2) for limit in (0, 1.1))
    assert "run its grid again" in check_baseline({}, row, downgrade_row(baseline))
    assert "run its grid again" in check_bounds({"min": 0}, downgrade_row(row))
