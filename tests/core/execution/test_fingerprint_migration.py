"""Results of a release without fingerprints are reused only where they are valid."""

import os
import sys

import pytest

from support.stale_results import (
    FGSM,
    RECIPE,
    SIGN_READERS,
    TRAINABLE,
    list_reasons,
    remove_fingerprints,
    write_model,
)


def test_results_without_fingerprints_are_reused_only_where_valid(project, set_sign, monkeypatch):
    source = "\ndef build():\n    net = linear()\n"
    source += (
        "    net.register_forward_hook(lambda m, i, o: sys.sign * get_sign() * o)\n    return net"
    )
    write_model(project, SIGN_READERS["sys_path"] + source)
    monkeypatch.setattr(sys, "sign", 1, raising=False)
    sections = {"datasets": TRAINABLE, "models": [{"use": "model.py:build", "train": RECIPE}]}
    sections["attacks"] = [FGSM]
    project.run(**sections)
    remove_fingerprints(project)
    monkeypatch.setattr(sys, "sign", -1)
    assert list_reasons(project, **sections) == {"the model's clean results changed"}
    monkeypatch.setattr(sys, "sign", 1)
    cell_files = {
        p: p.stat().st_mtime_ns
        for p in (project.output_directory / "store/cells").glob("*.parquet")
    }
    project.run(**sections)
    assert cell_files == {path: path.stat().st_mtime_ns for path in cell_files}
    os.utime("repo/helper.py")
    assert list_reasons(project, **sections) == {""}  # they now have fingerprints
    remove_fingerprints(project)
    assert list_reasons(project, **sections) == {
        "the model has to be trained again: repo/helper.py was modified"
    }


@pytest.mark.parametrize("is_run_before_edit", [True, False])
def test_custom_attacks_and_training_without_fingerprints_get_a_validation_pass(
    project, set_sign, is_run_before_edit
):
    write_model(
        project,
        f"""{SIGN_READERS["cached_config"]}
def step(target, inputs, eps):
    return inputs + get_sign() * eps * target.evaluate(inputs).gradient.sign()
def train(model, training):
    return training.fit(model, transform=lambda batch: get_sign() * batch.inputs)
""",
    )
    sections = {"datasets": TRAINABLE, "defenses": ["none", "model.py:train"], "train": RECIPE}
    sections["attacks"] = [{"use": "model.py:step", "eps": 0.02}]
    project.run(**sections)
    remove_fingerprints(project)
    if is_run_before_edit:
        assert list_reasons(project, **sections) == {""}
        project.run(**sections)
    set_sign(-1)
    statuses = project.run(dry_run=True, **sections)["status"].tolist()
    assert statuses == ["done", "to run", "to run", "to run"]
