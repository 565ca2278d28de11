"""The task's losses, validation and class mapping, and grids on it."""

import copy

import pytest
import torch
from torchvision import tv_tensors

import harness
from harness import BadInput, Batch, Dataset, Unsuitable
from harness_detection2d.coco import coco
from harness_detection2d.detector import Detector
from harness_detection2d.task import detection2d
from support.coco import (
    FAMILIES,
    ColorDetector,
    create_color_detector,
    create_tiny_network,
    write_coco,
)
from support.helpers import get_value

TASK = detection2d()
BOX = [4.0, 4, 20, 20]
LABELS = [{"boxes": [BOX], "labels": [1]}, {"boxes": [], "labels": []}]


def create_detections(box=BOX, score=0.9, label=1):
    values = {"boxes": [box], "scores": [score], "labels": [label]}
    return {name: torch.tensor(value) for name, value in values.items()}


def create_dataset(*classes):
    return Dataset("detection2d", None, classes=classes)


def test_every_kind_of_error_raises_the_loss():
    def compute_loss(**changes):
        return TASK.loss([create_detections(**changes)], TASK.collate(LABELS[:1]))

    for change in {"score": 0.5}, {"label": 2}, {"box": [4.0, 4, 20, 16]}:
        assert compute_loss(**change) > compute_loss()
    assert compute_loss(label=2, score=1.0) > compute_loss(label=2, score=0.0)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_loss_is_per_sample_and_deterministic_and_leaves_the_model_unchanged(family):
    model, truth = create_tiny_network(family).eval(), TASK.collate(LABELS)
    images = torch.rand(2, 3, 32, 48, requires_grad=True)
    state, before = copy.deepcopy(model.state_dict()), model(images)
    candidates = TASK.output(model, images, truth)
    loss = TASK.loss(candidates, truth)
    single = TASK.loss(TASK.output(model, images[:1], truth[:1]), truth[:1])
    [gradient] = torch.autograd.grad(loss.sum(), images)
    assert gradient.isfinite().all() and gradient.flatten(1).any(1).all()
    assert single.item() == pytest.approx(loss[0].item(), rel=1e-4)
    assert len(candidates[0]["scores"]) > len(before[0]["scores"])
    assert torch.isin(before[0]["scores"], candidates[0]["scores"]).all()
    torch.testing.assert_close((model(images), model.state_dict()), (before, state))
    assert TASK.output(model.train(), images, truth).shape == (2,)


def test_labels_are_mapped_by_name_in_both_directions():
    dataset, images = create_dataset("sky blue", "Crimson"), torch.rand(1, 3, 8, 8)
    names = ["red", "green", "sky_blue"]
    [actual] = Detector(ColorDetector(), names, dataset, {"red": "crimson"})(images)
    scores = ColorDetector()(images)[0]["scores"]
    assert actual["scores"][actual["labels"] == 0].equal(scores[2::3])
    assert actual["scores"][actual["labels"] == 1].equal(scores[::3]) and len(actual["boxes"]) == 8
    echo = Detector(
        lambda images, targets: targets[0]["labels"], names, dataset, {"red": "crimson"}
    )
    target = {"boxes": None, "labels": torch.tensor([0, 1])}
    assert echo(images, [target]).tolist() == [2, 0]
    assert echo(images, [target | {"names": ["Crimson", "sky blue"]}]).tolist() == [0, 2]


def test_a_class_mapping_that_may_be_wrong_is_rejected():
    for names, message in (["a"], "lacks 1 .*: b;"), (["a", "b", "B"], "'b' is ambiguous"):
        with pytest.raises(Unsuitable, match=message):
            Detector(ColorDetector(), names, create_dataset("a", "b"))
    with pytest.raises(BadInput, match="returned the label 2, but has 2 classes"):
        Detector(ColorDetector(), ["a", "b"], create_dataset("a"))(torch.rand(1, 3, 8, 8))


@pytest.mark.parametrize(
    ("output", "message"),
    [
        (torch.zeros(1, 4), "a list of 1 mappings, not Tensor"),
        ([{"boxes": torch.zeros(1, 4)}], "tensor 'scores'"),
        ([create_detections(box=[1, 2])], r"\(M, 4\)"),
        ([create_detections(label=1.0)], "integers"),
        ([create_detections(score=3.0)], r"\[0, 1\]"),
        ([create_detections(box=[9, 9, 2, 2])], "left, top, right, bottom"),
        ([create_detections(box=[0.1, 0.1, 0.9, 1.1])], "must be in pixels"),
        ([create_detections()], "does not declare what its labels mean"),
        ([create_detections() | {"classes": ["b", "a"]}], "another dataset's classes"),
    ],
)
def test_a_malformed_output_is_rejected(output, message):
    with pytest.raises(BadInput, match=message):
        TASK.check(output, TASK.collate(LABELS[:1]), create_dataset("a", "b"))


@pytest.mark.parametrize(
    ("item", "message"),
    [
        ([BOX], "must have 'boxes' and 'labels'; got list"),
        ({"boxes": [BOX], "labels": [1, 2]}, r"not \(1, 4\) and \(2,\)"),
        ({"boxes": [BOX], "labels": [-1]}, "nonnegative"),
        ({"boxes": [[9, 9, 2, 2]], "labels": [1]}, "left, top, right, bottom"),
        ({"boxes": [BOX], "labels": [1], "iscrowd": []}, "'iscrowd' must have shape"),
    ],
)
def test_malformed_ground_truth_is_rejected(item, message):
    with pytest.raises(BadInput, match=message):
        TASK.collate([item])


def test_boxes_are_converted_from_their_format_and_flipped_with_their_image():
    boxes = tv_tensors.BoundingBoxes([[1, 2, 3, 4]], format="XYWH", canvas_size=(8, 10))
    images = torch.zeros(8, 1, 8, 10)
    images[..., 2:6, 1:4] = 1
    batch = Batch([], [], images, TASK.collate([{"boxes": boxes, "labels": [0]}] * 8))
    batch = TASK.augmentations["flip"](batch)
    assert not batch.inputs.equal(images)
    for image, objects in zip(batch.inputs, batch.truth, strict=True):
        left, top, right, bottom = objects["boxes"][0].int().tolist()
        assert image[:, top:bottom, left:right].mean() == 1


def test_attacks_and_goals_in_a_grid(project):
    pgd = {"use": "pgd", "eps": 0.06, "steps": 3, "relative_step_size": 0.5}
    goals = [pgd | {"goal": goal, "label": goal} for goal in ("hide", "fabricate")]
    rows = project.run(
        datasets=[write_coco(project.directory / "coco") | {"pictures": True}],
        models=[create_color_detector],
        attacks=[pgd | {"save_inputs": True}, *goals, {"use": "uniform-noise", "eps": 0.06}],
    )
    assert (rows["status"] == "ok").all()
    ap = {n: get_value(rows, "coco-ap-50", attack=n) for n in ("none", "pgd", "uniform-noise")}
    assert ap["pgd"] < ap["uniform-noise"] / 2 and ap["none"] > 30
    for metric, goal in ("missed-objects", "hide"), ("false-detections", "fabricate"):
        assert get_value(rows, metric, attack=goal) > get_value(rows, metric, attack="none")
    assert "scores of 0.5 or more" in (project.output_directory / "index.html").read_text()


def test_run_attack_takes_torchvision_labels_and_auto_is_stronger_than_fgsm(tmp_path):
    split = coco(root=write_coco(tmp_path)["root"]).test
    pixels, objects = split.read(0)
    images, truth, model = torch.tensor(pixels)[None], TASK.collate([objects]), ColorDetector()
    results = [
        harness.run_attack(model, images, [objects], name, 0.01, task="detection2d").inputs
        for name in ("uniform-noise", "fgsm", "auto")
    ]
    noise, fgsm, auto = (TASK.loss(model(inputs), truth) for inputs in results)
    assert noise < fgsm <= auto
