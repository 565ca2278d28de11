"""Per-sample values, and requirements on slices and on statistics of the samples."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

from harness import BadInput
from harness.reporting import samples
from harness.reporting.requirement_checks import compute_verdict, find_matching_rows
from harness.reporting.results import load_results
from harness.reporting.writer import write_report
from support.frames import EPS, ERRORS, GAIN, IDS, WEATHER, Brightness, run_frames
from support.helpers import select_rows

NIGHT, DAY = ({"slice": {"weather": name}} for name in ("night", "DAY"))
ATTACKED = {"eps": EPS, "attack": "fgsm"}
P95 = np.sort(ERRORS)[75]  # of 80 values


@pytest.fixture
def frames_run(reports):
    return load_results([reports / "frames"]).runs[0]


def check_requirement(run, **requirement):
    run.manifest["requirements"] = [
        {"metric": "epe", "attack": "none", "model": "exact"} | requirement
    ]
    [result] = compute_verdict([run])["requirements"]
    assert (result["status"] == "met") == (not result["reason"])
    return result


def test_every_sample_has_its_value_and_the_worst_are_listed(reports):
    rows = select_rows(pd.read_csv(reports / "frames/samples.csv"), model="exact")
    for attack, errors in (("none", ERRORS), ("worst-case", ERRORS + GAIN * EPS)):
        actual = select_rows(rows, attack=attack, metric="epe")
        assert actual["id"].tolist() == IDS
        assert actual["value"].tolist() == pytest.approx(errors, abs=1e-4)
        pooled = select_rows(rows, attack=attack, metric="depth-error-10-20m")["value"]
        assert pooled.tolist() == pytest.approx(15 - 150 / (10 + errors), abs=1e-4)
    expected = [f"{IDS[n]}: {ERRORS[n]:.2f}" for n in np.argsort(-ERRORS)[:5]]
    lines = (reports / "frames/report.md").read_text().splitlines()
    line = next(line for line in lines if expected[0] in line)
    assert [cell.strip() for cell in line.split("|")[1:-1]] == ["exact", "none", "clean", *expected]


@pytest.mark.parametrize("name", ["frames", "classes"])
def test_many_samples_are_written_as_parquet(reports, tmp_path, monkeypatch, name):
    monkeypatch.setattr(samples, "_MAX_CSV_ROWS", 100)
    [(file_name, content)] = samples.render_samples_file(
        load_results([reports / name]).runs
    ).items()
    (tmp_path / file_name).write_bytes(content)
    expected = pd.read_csv(reports / name / "samples.csv", keep_default_na=False, dtype={"id": str})
    expected["model"] = expected["model"].str.removeprefix("'")
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "samples.parquet"), expected)


def test_samples_that_a_metric_excludes_have_no_value(project):
    project.run(attacks=[{"use": "fgsm", "eps": 0.02}], metrics=["success-rate"])
    rows = select_rows(pd.read_csv(project.output_directory / "samples.csv"), attack="fgsm")
    assert rows["id"].tolist() == [index for index in range(40) if index % 10]


@pytest.mark.parametrize(
    ("requirement", "reason"),
    [
        ({"max": 2.5}, ""),
        (DAY | {"max": 1.2}, ""),
        (NIGHT | {"max": 2.5}, "weather=night: the interval is"),
        (NIGHT | {"max": 4.4}, ""),
        (NIGHT | ATTACKED | {"max": 4.4}, "the interval is"),
        ({"slice": "weather", "max": 2.5}, "weather=night"),
        ({"slice": {"weather": "snow"}, "max": 9}, "the slices are weather=day, weather=night"),
        ({"statistic": "max", "max": ERRORS.max() + 1e-3}, ""),
        (
            {"statistic": "max", "max": ERRORS.max() - 1e-3},
            f"1 of 80 samples, led by {IDS[ERRORS.argmax()]}",
        ),
        ({"statistic": "min", "min": ERRORS.min() + 1e-3}, IDS[ERRORS.argmin()]),
        (ATTACKED | {"statistic": "max", "max": ERRORS.max() + 0.3}, "out of bounds"),
        (DAY | {"statistic": "max", "max": 1.5}, ""),
        (NIGHT | {"statistic": "max", "max": 4}, f"of 20 samples, led by {IDS[ERRORS.argmax()]}"),
        ({"statistic": "p95", "max": 4.5}, ""),
        ({"statistic": "p95", "max": P95 + 1e-3}, "inconclusive"),
        ({"statistic": "p95", "max": P95 + 1e-3, "interval": False}, ""),
        ({"statistic": "p95", "max": P95 - 1e-3, "interval": False}, "5 of 80 samples"),
        ({"statistic": "p99", "max": 9}, "requires 368 or more samples, not 80"),
        ({"statistic": "median", "max": 1.5}, ""),
        ({"statistic": "max", "max": 9, "eps": EPS, "attack": "worst-case"}, "weak-attacks"),
    ],
)
def test_a_requirement_on_a_slice_or_a_statistic(frames_run, requirement, reason):
    actual = check_requirement(frames_run, **requirement)["reason"]
    assert reason in actual and bool(actual) == bool(reason)


def test_the_verdict_has_the_slice_the_statistic_and_the_violating_samples(reports):
    _, by_slice, by_frame = json.loads((reports / "frames/verdict.json").read_text())[
        "requirements"
    ]
    [row] = by_slice["rows"]
    assert (row["tag"], row["slice"]) == ("weather", "night")
    assert row["value"] == pytest.approx(ERRORS[WEATHER == "night"].mean(), abs=1e-4)
    [row] = by_frame["rows"]
    assert row["value"] == pytest.approx(ERRORS.max(), abs=1e-4)
    assert list(row["violations"]) == [IDS[n] for n in np.argsort(-ERRORS) if ERRORS[n] > 4.3]


def test_a_slice_is_compared_with_the_same_slice_of_the_baseline(frames_run):
    requirement = {"metric": "epe", "attack": "none", "model": "exact"} | NIGHT
    [exact] = find_matching_rows(requirement, frames_run)

    def get_reason(model, baseline, **bounds):
        stored = {"baseline": "before", "is_baseline_separate": True, "model": model}
        stored["baseline_rows"] = [baseline | {"model": model}]
        return check_requirement(frames_run, **NIGHT, **stored, **bounds)["reason"]

    assert not get_reason("exact", exact)
    assert "worse than the baseline" in get_reason("biased", exact)
    assert not get_reason("biased", exact, max=0.35)  # unpaired, the interval would be wider
    assert "other samples" in get_reason("exact", exact | {"slice_digest": "other"})


def test_the_worst_case_disproves_a_statistic_and_a_baseline_comparison(frames_run):
    exact, biased = (v.rows[-4] for v in frames_run.variants)
    assert (exact["attack"], exact["metric"]) == ("worst-case", "epe")
    exact["flags"] = ""
    stored = {"baseline": "before", "is_baseline_separate": True} | ATTACKED
    stored["baseline_rows"] = find_matching_rows(
        {"metric": "epe", "model": "exact"} | ATTACKED, frames_run
    )
    requirements = stored, ATTACKED | {"statistic": "max", "max": ERRORS.max() + 0.5}
    assert not any(check_requirement(frames_run, **item)["reason"] for item in requirements)
    exact.update(biased, model="exact", flags="")  # as if another attack had added 0.25 px
    for requirement in requirements:
        assert "holds against fgsm, but" in check_requirement(frames_run, **requirement)["reason"]


def test_a_non_finite_output_violates_a_maximum(project):
    model, limit = Brightness(), 30 + ERRORS.max() + GAIN * EPS - 1e-3
    model.register_forward_hook(lambda *args: args[2] / (args[2] < limit))
    requirement = {"metric": "epe", "statistic": "max", "max": 1e9} | ATTACKED
    rows = run_frames(project, models=[model], metrics=["epe"], require=[requirement])
    [result] = rows.attrs["verdict"]["requirements"]
    assert result["rows"][0]["violations"] == {IDS[ERRORS.argmax()]: np.inf}


def test_a_statistic_requires_per_sample_values(reports):
    [run] = load_results([reports / "classes"]).runs
    result = check_requirement(run, metric="latency", model="linear", statistic="max", max=1e9)
    assert "no per-sample values" in result["reason"]
    result = check_requirement(run, metric="accuracy", model="linear", slice="class", min=0)
    assert "set 'slice_by'" in result["reason"]


def test_a_report_needs_no_cells(reports, tmp_path):
    shutil.copytree(reports / "frames/store", tmp_path / "store", ignore=lambda *_: ["cells"])
    write_report(results := load_results([tmp_path]), tmp_path)
    assert results.verdict["status"] == "missed" and not (tmp_path / "samples.csv").exists()


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"statistic": "p101"}, "a percentile such as p95"),
        ({"statistic": "max", "baseline": "before"}, "cannot be combined"),
        ({"interval": False}, "applies only to a 'statistic'"),
        ({"slice": {"weather": ["rain", "fog"]}}, "takes one value"),
        ({"slice": {"weather": "rain", "time": "night"}}, "takes one value"),
    ],
)
def test_an_invalid_scope_is_rejected_before_the_run(project, keys, cause):
    with pytest.raises(BadInput, match=cause):
        project.run(require=[{"metric": "accuracy", "min": 0} | keys])
