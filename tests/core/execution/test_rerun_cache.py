"""A finished run of built-in components is repeated without planning, until anything changes."""

import os
import subprocess
import sys

import pytest
import safetensors.torch
import torch

from harness.execution import run_context

GRID = """
datasets: [{use: arrays, path: data/data.npz}]
models: [{use: small-cnn, weights: weights/model.safetensors}]
attacks: [{use: fgsm, eps: 0.1}]
"""
ARGUMENTS = "run", "grid.yaml", "--out", "out"


def save_weights(project, seed):
    torch.manual_seed(seed)
    shapes = {"0": (16, 3, 4, 4), "2": (32, 16, 4, 4), "5": (100, 32), "7": (3, 100)}
    state = {f"{name}.weight": torch.randn(shape) for name, shape in shapes.items()}
    state |= {f"{name}.bias": torch.zeros(shape[0]) for name, shape in shapes.items()}
    safetensors.torch.save_file(state, project.directory / "weights/model.safetensors")


@pytest.fixture
def rerun(project, monkeypatch):
    """Return whether the command had to plan the grid, and its output."""
    project.write("grid.yaml", GRID)
    for name in ("data", "weights"):
        (project.directory / name).mkdir()
    project.save_data("data/data.npz")
    save_weights(project, 0)
    plans, open_plan = [], run_context.open_plan
    monkeypatch.setattr(run_context, "open_plan", lambda *a: plans.append(a) or open_plan(*a))

    def run_command(*extra_arguments):
        plans.clear()
        result = project.run_cli(*ARGUMENTS, *extra_arguments)
        assert result.exit_code == 0, result.output
        return bool(plans), result.stdout

    return run_command


CHANGES = {
    "grid": lambda project: project.write("grid.yaml", GRID.replace("0.1", "0.2")),
    "data": lambda project: project.save_data("data/data.npz", labels=project.labels[::-1]),
    "weights": lambda project: save_weights(project, 1),
    "new file": lambda project: project.write("data/classes.txt", "a"),
    "report": lambda project: (project.output_directory / "report.md").unlink(),
    "cell": lambda project: next(project.directory.glob("out/store/cells/*.parquet")).write_text(
        ""
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_any_change_is_noticed(project, rerun, change):
    _, expected = rerun()
    assert rerun() == (False, expected)
    CHANGES[change](project)
    assert rerun()[0]


def test_options_and_variables_are_noticed(rerun, monkeypatch):
    rerun()
    assert rerun("--force")[0] and rerun("--batch-size", "3")[0]
    monkeypatch.setenv("HARNESS_DISABLED_PASSES", "all")
    assert rerun("--batch-size", "3")[0]


def test_a_users_model_is_always_probed(project, rerun):
    project.write(
        "grid.yaml", GRID.replace("small-cnn, weights: weights/model.safetensors", "nets.py:linear")
    )
    assert rerun()[0] and rerun()[0]


def test_an_unknown_name_is_rejected_before_torch_is_imported(project):
    project.write("grid.yaml", GRID.replace("fgsm", "fgms"))
    command = [sys.executable, "-X", "importtime", "-m", "harness", *ARGUMENTS]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ)
    assert result.returncode == 2
    assert "unknown attack 'fgms'" in result.stderr and "torch" not in result.stderr.split()
