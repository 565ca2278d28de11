"""An exported file reproduces the exported network, or is not written."""

import copy
import json

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn import functional as F

from harness import BadInput, Model
from harness.checkpoints.loading import apply_checkpoint, read_checkpoint
from harness.utils.hashing import compute_digest
from support.helpers import get_value

COMPONENTS = """
import torch
from torch import nn
import harness
from harness_smoothstereo.activations import Smoothed

def build():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 16), nn.ReLU(), nn.Linear(16, 10))

def build_wrapped():
    return harness.InputDefense(build(), torch.square)

def build_random():
    network = build()
    network.register_forward_pre_hook(lambda _, inputs: inputs[0].add_(torch.rand(8)))
    return network

class Undeclared(Smoothed):
    export_entry = None

class Scaled(harness.Wrapper):
    def forward(self, images):
        return 2 * self.model(images.flip(-1))

class Bypassing(harness.Wrapper):
    def forward(self, images):
        return self.model[3](self.model[:2](images))

def defend(model, training, kind: str):
    if kind == "module":
        model[2] = nn.Tanh()
    if kind == "saturation":
        model[2] = nn.ReLU6()
    if kind == "hook":
        model[1].register_forward_hook(lambda _, __, output: output.clamp(max=0.1))
    if kind == "dropout":
        model[2] = nn.Sequential(nn.ReLU(), nn.Dropout())
    wrappers = {
        "undeclared": lambda model: Undeclared(model, "elu", None),
        "scaled": Scaled,
        "bypassing": Bypassing,
        "keys": lambda model: nn.Sequential(model, nn.Linear(10, 10)),
    }
    return training.fit(wrappers.get(kind, lambda model: model)(model))
"""


def train_and_export(project, model, defenses):
    project.write("components.py", COMPONENTS)
    grid = {
        "datasets": [{"use": "digits", "limit": 8}],
        "models": [model],
        "train": {"epochs": 1, "limit": 16},
        "defenses": defenses,
    }
    rows = project.run(**grid)
    assert set(rows["error"]) == {""}
    result = project.run_cli("export", project.write("g.yaml", json.dumps(grid)), "--out", "files")
    return result, sorted((project.directory / "files").iterdir())


def test_only_files_that_reproduce_the_network_are_written(project):
    kinds = ["module", "saturation", "hook", "undeclared", "bypassing", "keys", "dropout", "scaled"]
    defenses = [{"use": "components.py:defend", "kind": kind, "label": kind} for kind in kinds]
    result, files = train_and_export(project, "components.py:build", defenses)
    assert [file.name.split("_")[2] for file in files] == ["dropout", "scaled"]
    message = " ".join(result.output.split())
    assert (result.exit_code, message.count("would give another model")) == (2, 5)
    assert "keys / seed 0: reloading it as 'weights' fails" in message


@pytest.mark.parametrize("function", ["build_wrapped", "build_random"])
def test_model_function_may_return_a_wrapper_or_a_random_network(project, function):
    result, files = train_and_export(project, f"components.py:{function}", ["standard"])
    assert (result.exit_code, len(files)) == (0, 1), result.output


def load_with_record(path, record, network=None):
    network = network or nn.Sequential(nn.ReLU(), nn.Linear(3, 2))
    metadata = None if record is None else {"harness.defenses": record}
    safetensors.torch.save_file(network.state_dict(), path, metadata)
    apply_checkpoint(Model(network), read_checkpoint(path), path)
    return network


def test_recorded_activation_is_copied_digested_and_reset(tmp_path):
    inputs, path = torch.randn(5, 3), tmp_path / "weights"
    network = load_with_record(path, '[{"use": "smooth-activations", "beta": 2}]')
    assert network(inputs).equal(network[1](F.softplus(inputs, beta=2)))
    duplicate, smooth_digest = copy.deepcopy(network), compute_digest(network)
    duplicate[1].weight.data.neg_()
    assert duplicate(inputs).equal(duplicate[1](F.softplus(inputs, beta=2)))
    load_with_record(path, None, network)
    assert network(inputs).equal(network[1](F.relu(inputs)))
    assert compute_digest(network) != smooth_digest


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ('[{"use": "components.py:defend"}]', "unknown defense"),
        ('[{"use": "jpeg"}]', "cannot be restored"),
        ('[{"use": "smooth-activations", "activation": "tanh"}]', "'activation'"),
        ('[{"use": "smooth-activations", "bet": 1}]', "did you mean 'beta'"),
        ('[{"use": "smooth-activations", "activation": "elu", "beta": 1}]', "belongs to softplus"),
        (json.dumps([{"use": "smooth-activations"}] * 33), "at most 32"),
        ("[" * 9999, "expected a JSON list"),
        (" " * 70_000, "exceed the limit"),
    ],
    ids=range(8),
)
def test_invalid_record_is_rejected(tmp_path, record, message):
    with pytest.raises(BadInput, match=f"weights: metadata 'harness.defenses': .*{message}"):
        load_with_record(tmp_path / "weights", record)


def test_v2_export_keeps_its_activation_through_further_training(project):
    scenes = {"use": "street-scenes", "scale": 0.06, "test": 2, "train": 2}
    v2_entry = {"use": "smoothstereo-v2", "attack": "fgsm", "eps": 0.01}
    model = {"use": "small-stereo"}
    for index, defense in enumerate([v2_entry | {"beta": 2}, "standard", v2_entry | {"beta": 5}]):
        grid = {"datasets": [scenes], "models": [model], "train": {"epochs": 1}}
        grid["defenses"] = [defense]
        rows = project.run(**grid)
        assert set(rows["error"]) == {""}
        result = project.run_cli(
            "export", project.write("g.yaml", json.dumps(grid)), "--out", index
        )
        assert result.exit_code == 0, result.output
        model = model | {"weights": result.output.strip()}
        assert get_value(project.run(datasets=[scenes], models=[model]), "epe") == get_value(
            rows, "epe"
        )
