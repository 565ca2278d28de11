"""Faults of a model end in a failed run, never in a skip or in exit status 0."""

import json
import subprocess
import sys

import numpy as np
import pytest

from harness import BadInput
from harness.execution import jobs
from support.helpers import select_rows
from support.project import MODEL_SOURCE

REQUIRE = [{"metric": "accuracy", "min": 0.5}]
EXITS = {
    "import": "sys.exit()",
    "build": "build = lambda: sys.exit(0)",
    "forward": "class build(nn.Module):\n    forward = lambda self, x: sys.exit()",
    "base_exception": "def build(): raise GeneratorExit",
}


def write_grid(project, **sections):
    return project.write("grid.yaml", json.dumps(project.create_grid(require=REQUIRE, **sections)))


def read_status(project):
    path = project.output_directory / "verdict.json"
    return json.loads(path.read_text())["status"] if path.exists() else None


@pytest.mark.parametrize("options", [[], ["--debug"]])
@pytest.mark.parametrize("source", EXITS.values(), ids=EXITS)
def test_an_exit_in_a_model_fails_and_leaves_no_passed_verdict(project, source, options):
    project.write("model.py", f"{MODEL_SOURCE}\nbuild = linear")
    path = write_grid(project, models=["model.py:build"])
    assert project.run_cli("run", path, "--out", project.output_directory).exit_code == 0
    project.write("model.py", f"import sys\n{MODEL_SOURCE}\n{source}")
    assert project.run_cli("run", path, "--out", project.output_directory, *options).exit_code != 0
    assert read_status(project) != "passed"


def test_a_grid_that_does_not_parse_leaves_no_verdict(project):
    path = write_grid(project)
    project.run_cli("run", path, "--out", project.output_directory)
    path.write_text("models: [")
    assert (
        project.run_cli("run", path, "--out", project.output_directory, "--dry-run").exit_code == 2
    )
    assert read_status(project) == "passed"
    assert project.run_cli("run", path, "--out", project.output_directory).exit_code == 2
    assert read_status(project) is None


def test_a_named_grid_that_does_not_parse_leaves_no_verdict(project):
    path = project.write("g.yaml", "name: ci  # the gate\ndatasets: digits\nmodels: [")
    project.run(out="reports/ci")
    assert project.run_cli("run", path).exit_code == 2
    assert not (project.directory / "reports/ci/verdict.json").exists()


def test_a_model_that_was_not_attacked_misses_the_requirement(project):
    models = [{"use": "nets.py:linear", "label": label} for label in "ab"]
    attacks = [{"use": "fgsm", "eps": 0.001, "only": {"model": "a"}}]
    for filters, expected in (({}, "missed"), ({"model": "a"}, "passed")):
        require = [REQUIRE[0] | {"attack": "fgsm"} | filters]
        rows = project.run(models=models, attacks=attacks, require=require)
        assert rows.attrs["verdict"]["status"] == expected


def test_a_bound_on_the_better_side_keeps_the_default_margin(project):
    project.run(out="before")
    require = [{"metric": "accuracy", "baseline": "before", "max": 0.02}]
    for gain, expected in ((2, "passed"), (-1, "missed")):
        rows = project.run(models=[{"use": "nets.py:linear", "gain": gain}], require=require)
        assert rows.attrs["verdict"]["status"] == expected


def test_os_exit_with_status_zero_fails_the_run(project):
    project.write("model.py", "import os\nos._exit(0)")
    command = [sys.executable, "-m", "harness", "run", write_grid(project, models="model.py:f")]
    process = subprocess.run(command, capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (1, "error: a component called os._exit(0)\n")


@pytest.fixture
def two_datasets(project):
    project.save_data("large.npz", images=np.tile(project.images, (1, 2, 2, 1)))
    return [{"use": "arrays", "path": f"{name}.npz", "label": name} for name in ("data", "large")]


def test_a_wrong_shape_on_one_dataset_fails_its_cells(project, two_datasets):
    source = "def build():\n    return nn.Sequential(nn.Conv2d(3, 3, 4), Squeezed())"
    squeezed = "class Squeezed(nn.Module):\n    forward = lambda self, x: x.squeeze((2, 3))"
    project.write("model.py", f"{MODEL_SOURCE}\n{squeezed}\n{source}")
    rows = project.run(datasets=two_datasets, models=["model.py:build"])
    assert rows["status"].tolist() == ["ok", "failed"]
    assert rows.attrs["verdict"]["status"] == "failed"
    with pytest.raises(BadInput, match="'build' on large"):
        project.run(datasets=two_datasets[1:], models=["model.py:build"])


def test_another_label_space_is_skipped_but_meets_no_requirement(project):
    project.save_data("five.npz", labels=np.full(40, 4))
    datasets = [
        {"use": "arrays", "path": f"{name}.npz", "label": name} for name in ("data", "five")
    ]
    models = ["nets.py:linear", {"use": "five.py:build", "only": {"dataset": "five"}}]
    project.write(
        "five.py", f"{MODEL_SOURCE}\nbuild = lambda: nn.Sequential(linear(), nn.Linear(3, 5))"
    )
    for filters, expected in (({}, "missed"), ({"dataset": "data"}, "passed")):
        require = [{"metric": "accuracy", "model": "linear", "min": 0.5} | filters]
        rows = project.run(datasets=datasets, models=models, require=require)
        assert rows.attrs["verdict"]["status"] == expected


def test_crashed_gradient_diagnostics_fail_the_attacked_cells(project, monkeypatch):
    attacks = [{"use": "fgsm", "eps": 0.02}]
    with monkeypatch.context() as patch:
        patch.setattr(jobs, "run_gradient_diagnostics", lambda *_: 1 / 0)
        rows = project.run(attacks=attacks)
    assert rows["status"].tolist() == ["ok", "failed", "failed"]
    assert (
        "diagnostics failed: ZeroDivisionError" in select_rows(rows, attack="fgsm")["error"].item()
    )
    assert project.run(attacks=attacks).attrs["verdict"]["status"] == "passed"
