"""`interface:` and `trained_on:`, on networks with the signatures of RAFT-Stereo and OpenStereo."""

import copy
import inspect
import json
import re

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from ruamel.yaml import YAML
from torch import nn

from harness import BadInput
from harness.models.interface import InputConverter, Interface, OutputConverter
from harness.utils.attribute_dict import add_attribute_access
from support.helpers import get_value
from support.project import ROOT
from support.stereo import write_kitti

MATCHER = """
import torch
def match(left, right, sharpness):
    costs = [(left - right.roll(shift, -1)).abs().mean(1) for shift in range(8)]
    weights = (-sharpness * torch.stack(costs, 1)).softmax(1)
    return (weights * torch.arange(8.0).view(-1, 1, 1)).sum(1, keepdim=True)
"""
# Each mock undoes its input convention, so that all three networks compute the same function.
SOURCES = {
    "core/matcher.py": MATCHER,
    "core/raft_stereo.py": """
        import torch
        from core.matcher import match
        class RAFTStereo(torch.nn.Module):
            def __init__(self, args):
                super().__init__()
                self.args, self.sharpness = args, torch.nn.Parameter(torch.zeros(()))
            def forward(self, image1, image2, iters=12, flow_init=None, test_mode=False):
                assert (iters, test_mode, self.args.hidden_dims[2]) == (32, True, 128)
                assert image1.shape[2] % 32 == image1.shape[3] % 32 == 0
                flow = -match(image1 / 255, image2 / 255, self.sharpness)
                return flow[..., ::4, ::4].repeat(1, 2, 1, 1), flow
        """,
    "stereo/modeling/models/lightstereo/lightstereo.py": """
        import torch
        from core.matcher import match
        class LightStereo(torch.nn.Module):
            def __init__(self, cfgs):
                super().__init__()
                assert (cfgs.MAX_DISP, cfgs.get("BACKBONE", "default")) == (192, "default")
                self.sharpness = torch.nn.Parameter(torch.zeros(()))
            def forward(self, data):
                assert data["left"].shape[2] % 32 == 0
                std = torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)
                views = data["left"] * std, data["right"] * std
                return {"disp_pred": match(*views, self.sharpness), "disp_4": None}
        """,
    "plain.py": """
        import torch
        from core.matcher import match
        class Plain(torch.nn.Module):
            def forward(self, left, right):
                return match(left, right, 30)
        """,
}


class RecordingNetwork(nn.Module):
    def forward(self, left, right):
        self.left = left
        return [torch.stack([right[:, 0], left[:, 0]], 1)]


class ConstantDisparity(nn.Module):
    def forward(self, left, right):
        return 10 + 0 * left[:, 0]


def test_documented_entries_equal_a_network_with_the_conventions_of_the_task(project):
    for name, source in SOURCES.items():
        project.write(name, source)
    section = (ROOT / "docs/stereo.md").read_text().partition("### Your own network")[2]
    models = YAML(typ="safe").load(re.search(r"(?s)```yaml(.*?)```", section)[1])["models"]
    torch.save({"module.sharpness": torch.tensor(30.0)}, models[0]["weights"])
    torch.save({"model_state": {"sharpness": torch.tensor(30.0)}, "epoch": 9}, models[1]["weights"])
    views, expected = torch.rand(1, 2, 3, 21, 64), torch.full((1, 21, 64), 3.0)
    views[:, 0] = views[:, 1].roll(3, -1)
    rows = project.run(
        datasets=[{"use": lambda: (views, expected), "task": "disparity"}],
        models=[*models, "plain.py:Plain"],
        attacks=[{"use": "fgsm", "eps": 0.1}],
        metrics=["epe"],
    )
    values = rows.pivot(index="attack", columns="model", values="value")
    assert values["Plain"]["none"] < 0.1 < values["Plain"]["fgsm"]
    for name in ("RAFTStereo", "LightStereo"):
        assert values[name].tolist() == pytest.approx(values["Plain"].tolist(), rel=0.01)


@given(
    st.tuples(st.integers(1, 20), st.integers(1, 20)),
    st.integers(1, 9),
    st.sampled_from(["bottom-right", "top-right", "all"]),
    st.sampled_from(["replicate", "zeros"]),
)
def test_output_is_aligned_with_the_unpadded_input(size, multiple, sides, mode):
    padding = {"pad_multiple": multiple, "pad_sides": sides, "pad_mode": mode}
    interface = Interface(input_range=[-1, 3], output_channel=1, output_scale=-2, **padding)
    network, (left, right) = RecordingNetwork(), torch.rand(2, 2, 3, *size)
    [actual] = OutputConverter(InputConverter(network, interface), interface)(left, right)
    torch.testing.assert_close(actual, -2 * (4 * left[:, 0] - 1))
    for padded, side in zip(network.left.shape[2:], size, strict=True):
        assert padded % multiple == 0 <= padded - side < multiple


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (
            {"pad_sides": "top-right", "pad_mode": "zeros"},
            [[0] * 4, [0] * 4, [0] * 4, [1, 2, 0, 0]],
        ),
        ({"pad_sides": "all", "pad_mode": "zeros"}, [[0] * 4, [0, 1, 2, 0], [0] * 4, [0] * 4]),
        ({}, [[1, 2, 2, 2]] * 4),
    ],
)
def test_padding_sides_and_modes(options, expected):
    network, view = RecordingNetwork(), torch.tensor([[[[1.0, 2]]]])
    InputConverter(network, Interface(pad_multiple=4, **options))(view, view)
    assert network.left[0, 0].tolist() == expected


@pytest.fixture
def run_entry(project):
    project.write("constant.py", "from torch import nn\n" + inspect.getsource(ConstantDisparity))
    write_kitti(project.directory / "kitti")
    datasets = [{"use": "kitti2015", "root": "kitti", "test_scenes": "2-3", "label": "mine"}]

    def run_model(**options):
        models = [{"use": "constant.py:ConstantDisparity"} | options]
        return project.run(datasets=datasets, models=models, metrics=["disparity-bias"])

    return run_model


def test_changed_interface_is_recomputed(run_entry):
    runs = (run_entry(interface={"output_scale": scale}) for scale in (1, 1.5))
    first, second = (get_value(rows, "disparity-bias") for rows in runs)
    assert second - first == pytest.approx(5)


def test_trained_network_is_exported_without_its_interface(project):
    project.write(
        "bias.py",
        """
        import torch
        class Bias(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.value = torch.nn.Parameter(torch.zeros(()))
            def forward(self, data):
                return self.value + 0 * data["l"][:, 0]
        """,
    )
    write_kitti(project.directory / "kitti")
    interfaces = [{"input_keys": ["l", "r"], "pad_multiple": 5, "output_scale": s} for s in (1, -1)]
    models = [{"use": "bias.py:Bias", "interface": interfaces, "train": {"epochs": 2}}]
    datasets = [{"use": "kitti2015", "root": "kitti", "test_scenes": 0}]
    project.run(**(grid := {"datasets": datasets, "models": models, "metrics": ["epe"]}))
    result = project.run_cli(
        "export", project.write("grid.yaml", json.dumps(grid)), "--out", "weights"
    )
    assert result.exit_code == 0, result.output
    paths = (project.directory / "weights").glob("*.safetensors")
    low, high = sorted(float(safetensors.torch.load_file(path)["value"]) for path in paths)
    assert high == pytest.approx(-low) and high > 0


def test_declared_training_scenes_set_the_flag_of_stored_results(project, run_entry):
    project.write(
        "train.txt", "training/image_2/000003_10.png a b\ntraining/colored_0/000002_10.png"
    )
    project.write("other.txt", "training/image_2/000001_10.png\ntraining/colored_0/000002_10.png")
    cases = [
        (None, ""),
        ({"kitti2015": "2-159"}, "seen-in-training"),
        ({"kitti2015": "0-1, 100-99999999999", "kitti2012": "all"}, ""),
        ({"mine": "all"}, "seen-in-training"),
        ({"mine": "other.txt"}, ""),
        ({"mine": "train.txt"}, "seen-in-training"),
    ]
    for declaration, expected in cases:
        assert run_entry(trained_on=declaration)["flags"].tolist() == [expected], declaration


def test_declared_ids_of_another_task(project):
    models = [{"use": "nets.py:linear", "trained_on": {"arrays": [3, 7]}}]
    assert project.run(models=models)["flags"].tolist() == ["seen-in-training"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"interface": {"pad_multipel": 8}}, "did you mean 'pad_multiple'"),
        ({"interface": {"input_range": [255, 0]}}, "minimum must be less"),
        ({"interface": {"output_scale": 0}}, "must not be zero"),
        ({"interface": {"input_keys": ["left", "left"]}}, "a different key"),
        ({"interface": {"input_keys": "left"}}, "has 1 keys, but the task has 2 views"),
        ({"interface": {"output_channel": 0}}, r"output's shape is \(\d, 6, 8\)"),
        ({"interface": {"output_scale": -1}}, "wrong sign.*output_scale"),
        ({"interface": {"input_range": [0, 9]}, "normalize": {"mean": 0, "std": 1}}, "keep one"),
        ({"trained_on": {"mien": "all"}}, "did you mean 'mine'"),
        ({"trained_on": {"mine": ["city"]}}, "names no sample of the dataset 'mine'"),
        ({"trained_on": {"mine": "gone.txt"}}, "no such scene list file"),
        ({"trained_on": "kitti2015"}, "'trained_on'.*dictionary"),
    ],
)
def test_invalid_entry_is_rejected(run_entry, options, message):
    with pytest.raises(BadInput, match=message):
        run_entry(**options)


def test_mapping_option_is_still_a_dict():
    value = {"a": {"b": [{"c": 1}]}, "items": 2}
    converted = copy.deepcopy(add_attribute_access(value))
    assert (converted, dict(converted.items()), converted.a.b[0].c) == (value, value, 1)
    assert not hasattr(converted, "missing")
