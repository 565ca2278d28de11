"""The conformance tests, on built-in and broken components; the scaffolds and the JSON Schema."""

import json
import sys
from importlib import import_module

import jsonschema
import pytest
import torch
from ruamel.yaml import YAML
from torch import nn

import harness
from harness import Dataset, InputDefense, Metric, Sample, Split, testing
from harness.registry.discovery import Registry
from harness.testing._fixtures import create_toy_dataset, create_toy_model
from support.coco import create_color_detector, create_tiny_detector, write_coco
from support.helpers import get_value
from support.project import ROOT
from support.skip_policy import SLOW
from support.stereo import write_kitti

REGISTRATIONS = Registry().registrations
STREET = {"use": "street-scenes", "scale": 0.08, "test": 3, "train": 4}
CARS = STREET | {"task": "detection3d", "scale": 0.15}
LIGHT = {"use": "stereo-rcnn", "backbone": "light", "short_side": 56}
ONE_STEP = {"attack": {"use": "smoothstereo", "steps": 1}}


def list_built_ins(kind):
    items = REGISTRATIONS[kind].items()
    return [name for name, [(_, package), *_] in items if package.startswith("harness_")]


# AutoAttack needs four classes, and its random values depend on the batch. Corruptions are checked
# in their plugins' tests.
UNCHECKED = "autoattack", "common-corruptions", "cifar10-c", "imagenet-c", "weather", "rig-faults"


@pytest.mark.parametrize("name", [n for n in list_built_ins("attack") if n not in UNCHECKED])
def test_each_attack_conforms(name):
    options = {
        "foolbox": {"name": "LinfBasicIterativeAttack"},
        "torchattacks": {"name": "FGSM"},
        "square": {"queries": 30},
        "apgd": {"steps": 10},
        "smoothstereo": {"steps": 2},
        "patch": {"locations": 1, "steps": 4},
        "universal": {"steps": 3},
    }
    tapped = {"model": {"use": create_toy_model, "taps": {"fused": "1"}}}
    testing.check_attack({"use": name} | options.get(name, {}), **tapped)


@pytest.mark.parametrize("name", list_built_ins("defense"))
def test_each_defense_conforms(name):
    def create_relu_network():
        return nn.Sequential(nn.Conv2d(3, 4, 8), nn.ReLU(), nn.Flatten(), nn.Linear(4, 3))

    source = {"model": create_relu_network, "dataset": create_toy_dataset}
    options = {
        "chain": {"of": ["jpeg", "standard"]},
        "dda": {"upstream": source},
        "smoothing": {"votes": 16},
        "smoothing-training": {"votes": 16},
        "smoothstereo": ONE_STEP,
        "smoothstereo-v2": ONE_STEP,
    }
    model = {"use": create_relu_network, "taps": {"fused": "1"}}
    testing.check_defense({"use": name} | options.get(name, {}), model=model)


@pytest.mark.parametrize("name", list_built_ins("certifier"))
def test_each_certifier_conforms(name):
    if name == "smoothing":
        defense = {"use": "smoothing", "sigma": 0.1, "votes": 16}
        testing.check_certifier({"use": name, "norm": "l2", "samples": 100}, defense=defense)
    else:
        testing.check_certifier(name)


def test_an_unsound_certifier_does_not_conform():
    with pytest.raises(AssertionError, match="the certifier is unsound"):
        testing.check_certifier(lambda target, inputs, eps: eps.flatten() > 0)


def test_a_skipped_certifier_does_not_conform():
    with pytest.raises(AssertionError, match="last defense is not smoothing"):
        testing.check_certifier("smoothing")


class ConstantDetector(nn.Module):
    """Always detects the same large car."""

    def forward(self, left, right, *, cameras, objects=None):
        brightness = left.mean((1, 2, 3))
        if objects is not None:
            return brightness
        row = torch.tensor([[0, 0, 180, 55, 1.5, 1.6, 4, 0, 1.65, 9, 0, 1]])
        parts = (part.squeeze(1) for part in row.split([4, 3, 3, 1, 1], 1))
        detections = dict(
            zip(("boxes", "dimensions", "locations", "rotations", "scores"), parts, strict=True)
        )
        return [detections] * len(left)


class BrightnessDisparity(nn.Module):
    def forward(self, left, right):
        return 4 * (left + right).mean(1)


@pytest.mark.parametrize("name", list_built_ins("metric"))
def test_each_metric_conforms(name, tmp_path):
    function_path, options = REGISTRATIONS["metric"][name][0].component.function, {}
    is_stereo = function_path.startswith("harness_stereo")
    arguments = {"dataset": STREET, "model": BrightnessDisparity()} if is_stereo else {}
    if ".detection." in function_path:
        arguments = {"dataset": CARS, "model": ConstantDetector()}
        options = {"difficulty": "hard", "points": 11} if name.startswith("a") else {}
        options = {"iou": 1e-6, "difficulty": "hard"} if name == "car-depth-error" else options
    if function_path.startswith("harness_detection2d"):
        arguments = {"dataset": write_coco(tmp_path, 4), "model": create_color_detector}
    testing.check_metric({"use": name} | options, **arguments)


# These require a file, and are tested against their libraries in tests/plugins.
FILE_MODELS = {"onnx", "robustbench", "transformers", "transformers-detector"}
SLOW_MODELS = {
    "aanet",
    "aanet-plus",
    "psmnet",
    "raft",
    "resnet18",
    "stereo-rcnn",
    "torchvision-detector",
}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[SLOW] * (name in SLOW_MODELS))
        for name in sorted({*list_built_ins("model")} - FILE_MODELS)
    ],
)
def test_each_model_conforms(name, tmp_path):
    options = {
        "timm": {"name": "test_resnet", "pretrained": False},
        "resnet18": {"pretrained": False},
        "raft": {"size": "small", "iterations": 1, "pretrained": False},
        "stereo-rcnn": LIGHT,
    }
    is_stereo = REGISTRATIONS["model"][name][0].package == "harness_stereo"
    dataset = (
        CARS | {"test": 2, "train": 2} if name == "stereo-rcnn" else STREET if is_stereo else None
    )
    if name == "torchvision-detector":
        options[name] = {"name": "fcos_resnet50_fpn", "pretrained": False, "image_size": 48}
        dataset = write_coco(tmp_path, 4)
    testing.check_model({"use": name} | options.get(name, {}), dataset=dataset)


@pytest.mark.parametrize(
    ("dataset", "model"),
    [("digits", "small-cnn"), (STREET, "small-stereo"), pytest.param(CARS, LIGHT, marks=SLOW)],
)
def test_each_task_conforms(dataset, model):
    testing.check_task(dataset=dataset, model=model)


def test_the_2d_detection_task_and_its_dataset_conform(tmp_path):
    testing.check_dataset(dataset := write_coco(tmp_path, 4))
    testing.check_task(dataset=dataset, model=create_tiny_detector)


def test_datasets_that_need_no_download_conform(project):
    kitti = {"use": "kitti2015", "root": write_kitti(project.directory / "k")}
    for dataset in ("digits", STREET, CARS, kitti, {"use": "arrays", "path": "data.npz"}):
        testing.check_dataset(dataset)


def test_real_datasets_conform(data_directory):
    for name in ("imagenet", "kitti-object", "middlebury", "eth3d"):
        testing.check_dataset({"use": name, "root": data_directory / name.replace("-", "_")})
    testing.check_dataset({"use": "cifar10", "root": data_directory / "cifar10"})
    testing.check_dataset({"use": "parquet", "path": data_directory / "cifar10"})
    testing.check_dataset({"use": "image-folder", "root": data_directory / "imagenet"})


class BatchMixingConv(nn.Conv2d):
    def forward(self, images):
        return super().forward(images - images.mean(0)).mean((2, 3))


def create_unstable_dataset():
    return Dataset("classification", Split(["a", "b"], lambda _: Sample(torch.rand(3, 4, 4), 0)))


@pytest.mark.parametrize(
    ("kind", "component", "rule"),
    [
        ("attack", lambda t, x, eps: x, "never changes"),
        ("attack", lambda t, x, eps: x + 2 * eps, "exceeds eps"),
        ("attack", lambda t, x, eps: x + eps * (x - x.mean(0)).sign(), "depends on its batch"),
        ("defense", lambda m: InputDefense(m, lambda x: x + torch.rand_like(x) / 9), "is_random"),
        ("defense", lambda m: InputDefense(m, lambda x: (9 * x).round() / 9), "no gradient"),
        ("model", lambda: BatchMixingConv(3, 3, 1), "depends on its batch"),
        ("metric", lambda: Metric(measure=lambda o: torch.arange(len(o.inputs))), "other batches"),
        ("dataset", create_unstable_dataset, "a sample changes"),
    ],
)
def test_a_broken_component_fails_with_the_violated_rule(kind, component, rule):
    with pytest.raises(AssertionError, match=rule):
        getattr(testing, f"check_{kind}")(component)


def test_the_example_adds_a_task_that_attacks_and_defenses_work_on(project, monkeypatch):
    directory = ROOT / "examples/segmentation"
    assert sum(len(p.read_text().splitlines()) for p in directory.glob("*.*")) < 150
    monkeypatch.syspath_prepend(directory)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    plugins = [import_module("harness_segmentation")]
    testing.check_task(dataset="shapes", model="small-fcn", plugins=plugins)
    rows = harness.run(
        directory / "grid.yaml", out=project.output_directory, plugins=plugins, quiet=True
    )
    attacked = {"metric": "mean-iou", "attack": "worst-case", "eps": 0.1}
    standard, robust = (
        get_value(rows, **attacked, defense=d) for d in ("standard", "adversarial-training")
    )
    assert get_value(rows, "mean-iou", attack="none", defense="standard") > 0.85
    assert standard < 0.6 and robust > standard + 0.05


def test_scaffolds_overwrite_nothing(project):
    assert project.run_cli("new-plugin", "Harness_Ripple").exit_code == 0
    attack = project.directory / "Harness_Ripple/src/harness_ripple/attack.py"
    assert len(attack.read_text().splitlines()) < 20
    testing.check_attack(f"{attack}:halving_steps")
    assert project.run_cli("init").exit_code == 0
    for arguments in (
        ["init"],
        *(["new-plugin", n] for n in ("Harness_Ripple", "torch", "pgd", "a b")),
    ):
        assert project.run_cli(*arguments).exit_code == 2


def test_the_schema_accepts_valid_grids_and_rejects_invalid_ones(project):
    validator = jsonschema.Draft7Validator(json.loads(project.run_cli("schema").stdout))
    validator.check_schema(validator.schema)
    grids = [ROOT / "grid.yaml", ROOT / "harness/cli/templates/grid.yaml"]
    for path in [*grids, *(ROOT / "benchmarks/grids").glob("*.yaml")]:
        validator.validate(YAML(typ="safe").load(path))
    for invalid_entry in ("pdg", {"use": "pgd", "stepz": 3}, {"use": "pgd", "steps": 0.5}):
        assert not validator.is_valid(project.create_grid(attacks=[invalid_entry]))
    assert validator.is_valid(project.create_grid(seeds=1, require={"metric": "epe", "max": "1/2"}))
    for sections in (
        {"atacks": []},
        {"seeds": [-1]},
        {"name": "a/b"},
        {"train": {"epoch": 1}},
        {"require": [{"min": 0}]},
        {"require": {"metric": "epe", "max": "high"}},
        {"attacks": {"use": "pgd", "only": {"metric": "epe"}}},
    ):
        assert not validator.is_valid(project.create_grid(**sections)), sections
