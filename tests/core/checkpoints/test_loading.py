import argparse

import pytest
import safetensors.torch
import torch

from harness import BadInput, Dataset, Sample, Split
from harness_classification.models.timm import timm_model
from support.helpers import get_value


def run_with_weights(project, saved, **entry):
    torch.save(saved, project.directory / "w.pt")
    return project.run(models=[{"use": "nets.py:linear", "gain": 0, "weights": "w.pt"} | entry])


@pytest.mark.parametrize(
    "wrap_state",
    [
        lambda state: state,
        lambda state: {"state_dict": {f"module.{k}": v for k, v in state.items()}, "epoch": 3},
        lambda state: {"custom": state, "args": argparse.Namespace(lr=1), "best": torch.ones(())},
        lambda state: {"model": state, "optimizer": {"state": {0: state}, "param_groups": []}},
        lambda state: {f"_orig_mod.{k}": v.double() for k, v in state.items()},
    ],
)
def test_common_checkpoint_layouts_load(project, wrap_state):
    assert get_value(run_with_weights(project, wrap_state(project.model.state_dict()))) == 0.9


def test_safetensors_file_loads(project):
    safetensors.torch.save_file(project.model.state_dict(), project.directory / "w.safetensors")
    entry = {"use": "nets.py:linear", "gain": 0, "weights": "w.safetensors"}
    assert get_value(project.run(models=[entry])) == 0.9


@pytest.mark.parametrize(
    ("wrap_state", "message"),
    [
        (lambda state: {"1.weight": state["1.weight"]}, "missing keys: 1.bias"),
        (lambda state: state | {"extra": torch.ones(1)}, "unexpected keys: extra"),
        (lambda state: state | {"1.bias": torch.ones(4)}, r"1.bias is \(4,\), not \(3,\)"),
        (lambda state: {"student": state, "teacher": state}, "several state dicts"),
        (lambda state: {"epoch": 3}, "no weights"),
        (lambda state: torch.nn.Linear(1, 1), "pickled Python objects"),
    ],
)
def test_mismatched_weights_are_rejected(project, wrap_state, message):
    with pytest.raises(BadInput, match=message):
        run_with_weights(project, wrap_state(project.model.state_dict()))


@pytest.mark.parametrize("name", ["w.pt", "w.safetensors"])
def test_truncated_checkpoint_error_names_the_file(project, name):
    torch.save(project.model.state_dict(), project.directory / "full.pt")
    (project.directory / name).write_bytes((project.directory / "full.pt").read_bytes()[:900])
    with pytest.raises(BadInput, match=f"{name} is truncated"):
        project.run(models=[{"use": "nets.py:linear", "weights": name}])


def test_normalization_is_applied_inside_the_model(project):
    # The same function of the pixels, written for inputs normalized to (x - 0.5) / 0.25.
    state = {"1.weight": project.model[1].weight / 4, "1.bias": torch.zeros(3)}
    assert (
        get_value(run_with_weights(project, state, normalize={"mean": 0.5, "std": [0.25] * 3}))
        == 0.9
    )
    with pytest.raises(BadInput, match="did you mean 125/255"):
        run_with_weights(project, state, normalize={"mean": 125, "std": 63})
    with pytest.raises(BadInput, match="each of 3 channels"):
        run_with_weights(project, state, normalize={"mean": [0.5, 0.5], "std": 1})


def test_timm_model_uses_the_input_size_and_class_count_of_the_dataset():
    split = Split(["0"], lambda index: Sample(torch.zeros(1, 32, 48), 0))
    dataset = Dataset("classification", split, classes=list("abc"))
    model = timm_model(dataset, None, name="vit_tiny_patch16_224", pretrained=False)
    assert model.network(torch.zeros(2, 1, 32, 48)).shape == (2, 3)
    assert (model.mean, model.trained) == ([0.5], False)
    with pytest.raises(BadInput, match="did you mean 'resnet50'"):
        timm_model(dataset, None, name="resnett50")
