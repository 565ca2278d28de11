"""Requirements, and the status that they give a run."""

import json

import pytest

from harness import BadInput
from harness.reporting.flag_descriptions import describe_flag
from harness.reporting.results import load_results

FGSM = {"use": "fgsm", "eps": 0.02}


def run_requirements(project, *require, **sections):
    return project.run(**{"attacks": [FGSM], "require": list(require)} | sections).attrs["verdict"]


@pytest.mark.parametrize(
    ("requirement", "status"),
    [
        # 36 of 40 are correct: 0.763 to 0.972.
        ({"min": 0.76}, "passed"),
        ({"min": 0.77}, "missed"),
        ({"max": 0.98, "model": "LINEAR"}, "passed"),
        ({"max": 0.95}, "missed"),
        ({"min": 0.76, "eps": 0.02, "attack": "fgsm"}, "missed"),
        ({"min": 0, "eps": "5.1/255", "attack": "fgsm", "norm": "Linf"}, "passed"),
        ({"min": 0, "eps": 0.03}, "missed"),
    ],
)
def test_a_requirement_is_checked_against_the_conservative_bound_of_the_interval(
    project, requirement, status
):
    assert run_requirements(project, {"metric": "accuracy"} | requirement)["status"] == status


def test_status_distinguishes_a_missed_requirement_from_a_failed_cell(project):
    project.write("bad.py", "def exceed_eps(target, inputs, eps): return inputs + 1")
    require = [{"metric": "accuracy", "eps": 0.02, "min": 0.99}]
    for attack, status in (("fgsm", "missed"), ("bad.py:exceed_eps", "failed")):
        grid = project.create_grid(attacks=[FGSM | {"use": attack}], require=require)
        result = project.run_cli(
            "run", project.write("g.yaml", json.dumps(grid)), "--out", project.output_directory
        )
        verdict = json.loads((project.output_directory / "verdict.json").read_text())
        assert (
            result.exit_code == project.run_cli("report", project.output_directory).exit_code == 1
        )
        assert verdict["status"] == verdict["requirements"][0]["status"] == status
        assert len(verdict["failed_cells"]) == (status == "failed")
        assert f"{status}: attack worst-case, metric accuracy" in result.stdout


def test_a_baseline_is_compared_per_sample_and_only_under_the_same_attacks(project):
    project.run(attacks=[FGSM], out=project.directory / "before")
    requirement = {"metric": "accuracy", "eps": 0.02, "attack": "fgsm", "baseline": "before"}
    assert run_requirements(project, requirement, requirement | {"min": -0.1})["status"] == "passed"
    clean = {"metric": "accuracy", "baseline": "before"}
    worse = run_requirements(project, clean, models=[{"use": "nets.py:linear", "gain": -1}])
    assert "worse than the baseline" in worse["requirements"][0]["reason"]
    weaker = run_requirements(
        project, requirement, attacks=[FGSM | {"use": "uniform-noise", "label": "fgsm"}]
    )
    assert "with other attacks" in weaker["requirements"][0]["reason"]


def test_a_partial_run_does_not_pass(project):
    grid = project.create_grid(seeds=[0, 1], require={"metric": "accuracy", "min": 0})
    path = project.write("g.yaml", json.dumps(grid))
    assert (
        project.run_cli(
            "run", path, "--out", project.output_directory, "--only", "seed=0"
        ).exit_code
        == 1
    )
    assert (
        json.loads((project.output_directory / "verdict.json").read_text())["status"]
        == "unfinished"
    )


@pytest.mark.parametrize(
    ("requirement", "cause"),
    [
        ({"metric": "accuracy"}, "needs 'min', 'max' or 'baseline'"),
        ({"metric": "accuracy", "mni": 1}, "did you mean 'min'"),
        ({"metric": "accuracy", "baseline": "nowhere"}, "holds no run"),
        ({"metric": "accuracy", "min": 0.9, "max": 0.1}, "min <= max"),
        ("accuracy", "a requirement is like"),
    ],
)
def test_an_invalid_requirement_is_rejected_before_the_run(project, requirement, cause):
    with pytest.raises(BadInput, match=cause):
        run_requirements(project, requirement)
    assert not project.output_directory.exists()


def test_the_worst_case_disproves_a_requirement_on_a_weaker_attack(project):
    noise, exact = FGSM | {"use": "uniform-noise"}, project.compute_exact_accuracy("linf", 0.02)
    requirement = {"metric": "accuracy", "eps": 0.02, "attack": "uniform-noise"}
    bounds = {"min": exact + 0.01}, {"min": exact - 0.01}
    requirements = [requirement | bound for bound in bounds]
    assert run_requirements(project, *requirements, attacks=[noise])["status"] == "passed"
    verdict = run_requirements(project, *requirements, attacks=[noise, FGSM | {"use": "auto"}])
    disproved, met = verdict["requirements"]
    assert (disproved["status"], met["status"]) == ("missed", "met")
    assert f"the worst case within this budget is {exact:.4g}" in disproved["reason"]
    [variant] = load_results([project.output_directory]).runs[0].variants
    adaptive_rows = [row for row in variant.rows if row["is_adaptive"]]
    assert [row["attack"] for row in adaptive_rows] == ["auto", "worst-case"]
    assert "run auto" not in describe_flag("gradient-mismatch", adaptive_rows[0], variant.rows)
