"""A rerun reuses completed cells, and recomputes those whose inputs changed."""

import json
import subprocess
import sys

import pytest
import torch
from filelock import FileLock

import harness
from harness import BadInput, Component, hookimpl
from harness.data import sample_digests, subset
from support.helpers import get_value, select_rows

MODELS = [
    {"use": "nets.py:linear", "label": "a", "weights": "a.pt"},
    {"use": "scaled.py:build", "label": "b"},
]
ATTACKS = [{"use": "fgsm", "eps": [0.01, 0.02]}, {"use": "custom.py:identity", "eps": 0.01}]


@pytest.fixture
def completed(project):
    torch.save(project.model.state_dict(), project.directory / "a.pt")
    project.write("lib/sizes.py", "GAIN = 1")
    project.write(
        "scaled.py",
        "import nets\ndef build():\n from lib import sizes\n return nets.linear(sizes.GAIN)",
    )
    project.write("custom.py", "def identity(target, inputs, eps):\n    return inputs")
    project.run(models=MODELS, attacks=ATTACKS)
    return project


def list_pending(project, **changes):
    cells = project.run(dry_run=True, **{"models": MODELS, "attacks": ATTACKS} | changes)
    return {(c.model, c.attack, c.reason) for c in select_rows(cells, status="to run").itertuples()}


def list_all_cells(models, reason):
    return {(model, attack, reason) for model in models for attack in ("none", "fgsm", "identity")}


def test_completed_grid_reruns_with_only_the_probe_passes(completed):
    before = (completed.output_directory / "results.csv").read_text()
    assert list_pending(completed) == set()
    row_counts = []

    def count_rows(module, _, output):
        if isinstance(module, torch.nn.Linear):
            row_counts.append(len(output))

    with torch.nn.modules.module.register_module_forward_hook(count_rows):
        completed.run(models=MODELS, attacks=ATTACKS)
    assert row_counts == [4, 4] * len(MODELS)
    assert (completed.output_directory / "results.csv").read_text() == before


def test_new_weights_recompute_their_model(completed):
    torch.save(
        {k: -v for k, v in completed.model.state_dict().items()}, completed.directory / "a.pt"
    )
    assert list_pending(completed) == list_all_cells("a", "weights changed")
    assert get_value(completed.run(models=MODELS, attacks=ATTACKS), model="a", attack="none") < 0.2


def test_new_data_recomputes_everything(completed):
    completed.images[3, 0, 0, 0] += 1
    completed.save_data()
    assert list_pending(completed) == list_all_cells("ab", "data changed")


def test_an_edited_attack_recomputes_its_cells(completed):
    completed.write("custom.py", "def identity(target, inputs, eps):\n    return inputs + 0")
    assert list_pending(completed) == {(model, "identity", "attack changed") for model in "ab"}


def test_edited_sibling_module_is_detected_and_reloaded(completed):
    completed.write("lib/sizes.py", "GAIN = 0")
    assert list_pending(completed) == list_all_cells("b", "model and weights changed")
    assert get_value(completed.run(models=MODELS, attacks=ATTACKS), model="b", attack="none") == 0


def test_a_new_budget_or_option_adds_only_its_cells(completed):
    attacks = [{"use": "fgsm", "eps": [0.02, 0.03], "label": "renamed"}]
    cells = completed.run(dry_run=True, models=MODELS, attacks=attacks)
    assert select_rows(cells, status="to run")["eps"].tolist() == [0.03, 0.03]


def test_only_metrics_that_need_model_outputs_recompute_cells(completed):
    assert list_pending(completed, metrics=["success-rate", "passes"]) == set()
    completed.write(
        "top.py",
        "import harness\ndef top():\n return harness.Metric(measure=lambda o: o.output.amax(1))",
    )
    assert list_pending(completed, metrics=["top.py:top"]) == list_all_cells(
        "ab", "a metric is new or changed"
    )


def test_only_the_current_plan_is_reported(completed):
    rows = completed.run(models=MODELS[:1], attacks=ATTACKS[:1])
    assert set(rows["model"]) == {"a"}
    assert "identity" not in (completed.output_directory / "report.md").read_text()


def test_a_damaged_record_is_recomputed(completed):
    before = (completed.output_directory / "results.csv").read_text()
    for path in (completed.output_directory / "store" / "cells").glob("*.parquet"):
        path.write_bytes(path.read_bytes()[:100])
    assert list_pending(completed) == list_all_cells("ab", "its file is damaged")
    completed.run(models=MODELS, attacks=ATTACKS)
    assert (completed.output_directory / "results.csv").read_text() == before


def test_old_files_are_not_read_again_until_they_change(completed, monkeypatch):
    monkeypatch.setattr(sample_digests, "_MIN_FILE_AGE_NS", 0)
    assert list_pending(completed) == set()
    with monkeypatch.context() as patch:
        patch.setattr(subset.Subset, "_hash_samples", None)
        assert list_pending(completed) == set()
    completed.save_data(labels=completed.labels[::-1])
    assert list_pending(completed) == list_all_cells("ab", "data changed")


def test_module_instance_is_never_cached(project):
    project.run(models=[project.model])
    assert project.run(dry_run=True, models=[project.model])["status"].tolist() == ["to run"]


def test_a_released_component_is_keyed_by_its_version(project):
    def create_sections(version):
        class Plugin:
            @hookimpl
            def harness_attacks(self):
                return [Component("identity", "", lambda target, x, eps: x, version)]

        return {"plugins": [Plugin()], "attacks": [{"use": "identity", "eps": 0.1}]}

    project.run(**create_sections("1"))
    assert project.run(dry_run=True, **create_sections("1"))["status"].tolist() == ["done", "done"]
    assert project.run(dry_run=True, **create_sections("2"))["status"].tolist() == [
        "done",
        "to run",
    ]


def test_killed_run_keeps_its_completed_cells(project):
    project.write("custom.py", "import os\ndef crash(target, inputs, eps):\n    os._exit(9)")
    grid = project.create_grid(
        attacks=[{"use": "fgsm", "eps": 0.02}, {"use": "custom.py:crash", "eps": 0.02}]
    )
    project.write("grid.yaml", json.dumps(grid))
    command = [sys.executable, "-m", "harness", "run", "grid.yaml", "--out", "out"]
    assert subprocess.run(command, capture_output=True).returncode == 9
    report = project.run_cli("report", "out").output
    assert "fgsm" in report
    assert "worst-case" not in report
    assert "1 cells have not run" in report
    assert project.run(dry_run=True, **grid)["status"].tolist() == ["done", "done", "to run"]


def test_two_runs_cannot_share_an_output_directory(completed):
    with (
        FileLock(completed.output_directory / "store" / "lock"),
        pytest.raises(BadInput, match="another run"),
    ):
        completed.run()


def test_newer_store_format_is_rejected(completed):
    completed.write("out/store/manifest.json", '{"format": 99}')
    with pytest.raises(BadInput, match="newer release"):
        completed.run()


def test_the_store_has_only_json_and_parquet_and_no_path_of_this_machine(completed):
    files = [path for path in (completed.output_directory / "store").rglob("*.*") if path.is_file()]
    assert {path.suffix for path in files} == {".json", ".parquet"}
    assert not any(str(completed.directory).encode() in path.read_bytes() for path in files)


def test_filtered_runs_merge_into_the_full_grid(project):
    grid = project.create_grid(
        defenses=["none", {"use": "bit-depth", "bits": [2, 4]}], seeds=[0, 1]
    )

    def run_filtered(*only, out="partial", **options):
        return harness.run(grid, out=out, quiet=True, only=only, **options)

    first = run_filtered("Defense=bit-depth", "seed=1")
    assert first["defense"].tolist() == ["bit-depth(bits=2)", "bit-depth(bits=4)"]
    assert "4 cells have not run" in (project.directory / "partial" / "report.md").read_text()
    assert run_filtered("seed=0", dry_run=True)["status"].tolist() == ["to run"] * 3
    run_filtered("defense=none")
    assert run_filtered("seed=0").equals(run_filtered(out="full"))
    for invalid_filter, message in (("defense=nnoe", "did you mean 'none'"), ("pgd", "KIND=LABEL")):
        with pytest.raises(harness.BadInput, match=message):
            run_filtered(invalid_filter)
