"""A third party's threat model, from a file and from a plugin."""

import runpy
from dataclasses import replace

import pytest
import torch

import harness
from harness import Component, attack, hookimpl
from harness.testing import check_threat_model
from support.helpers import get_value, select_rows
from support.project import ROOT

SOURCE = (ROOT / "examples/threat_model.py").read_text()
tint = runpy.run_path(ROOT / "examples/threat_model.py")["tint"]
ENTRY = {"use": "auto", "norm": "threats.py:tint", "eps": [0.05, 0.15]}


class Plugin:
    @hookimpl
    def harness_threat_models(self):
        return [Component("my-tint", "An offset per channel", tint, "1")]


def compute_exact_accuracy(project, eps):
    weight, labels = project.model[1].weight, torch.from_numpy(project.labels)
    slopes = (weight[None] - weight[labels][:, None]).unflatten(2, (3, 16)).sum(3)
    logits = project.model(project.inputs)
    margins = logits - logits.gather(1, labels[:, None]) + eps * slopes.abs().sum(2)
    return float((margins.scatter(1, labels[:, None], -1).amax(1) < 0).double().mean())


def test_auto_finds_the_exact_accuracy_and_a_changed_file_is_recomputed(project):
    project.write("threats.py", SOURCE)
    requirement = {"metric": "accuracy", "norm": "tint", "eps": 0.05, "min": 0}
    rows = project.run(attacks=[ENTRY], require=[requirement])
    assert rows.attrs["verdict"]["status"] == "passed"
    for eps in ENTRY["eps"]:
        actual = get_value(rows, attack="worst-case", norm="tint", eps=eps)
        assert actual == pytest.approx(compute_exact_accuracy(project, eps))
    assert set(project.run(attacks=[ENTRY], dry_run=True)["status"]) == {"done"}
    project.write("threats.py", SOURCE.replace("1e-6", "2e-6"))
    assert list(project.run(attacks=[ENTRY], dry_run=True)["status"]).count("to run") == 2


def test_the_evaluator_rejects_a_perturbation_outside_it(project):
    scale = attack(norms=["my-tint"])(lambda target, inputs, eps: inputs * 0.99)
    entry = {"use": scale, "label": "scale", "norm": "my-tint", "eps": 0.1}
    rows = project.run(attacks=[entry], plugins=[Plugin()])
    assert "exceeds eps" in select_rows(rows, attack="scale")["error"].item()


def test_run_attack_takes_its_function(project):
    result = harness.run_attack(project.model, project.inputs, project.labels, "pgd", 0.1, tint)
    assert (result.inputs - project.inputs).flatten(2).std(2).max() < 1e-6 < result.norms.max()


def test_it_conforms_in_at_most_40_lines():
    assert len(SOURCE.splitlines()) <= 40
    check_threat_model("my-tint", eps=0.1, plugins=[Plugin()])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"project": lambda inputs, clean, eps: inputs.clamp(0, 1)}, "exceeds eps"),
        ({"project": lambda inputs, clean, eps: clean}, "never changes"),
        ({"measure": lambda delta: delta[..., :1, :1, :1] * 0}, "unrelated image"),
        ({"measure": lambda delta: delta[..., :1, :1, :1] * torch.nan}, "exceeds eps"),
        ({"measure": lambda delta: delta.flatten(1).amax(1)}, "has the shape"),
    ],
)
def test_a_faulty_one_does_not_conform(changes, message):
    with pytest.raises(AssertionError, match=message):
        check_threat_model(lambda: replace(tint(), **changes), eps=0.1)


def test_a_built_in_name_cannot_be_reused(project):
    project.write("threats.py", SOURCE.replace("tint", "l2"))
    with pytest.raises(harness.BadInput, match="rename the function"):
        project.run(attacks=[ENTRY | {"norm": "threats.py:l2"}])
