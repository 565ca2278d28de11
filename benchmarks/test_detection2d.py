"""2D detection: AP's speed, the attack loss's strength, and DETR on real images."""

import json
import time
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

import harness
from harness import Outcome, Target
from harness.stats.intervals import compute_replicates
from harness_detection2d.coco import coco
from harness_detection2d.metrics import coco_ap, coco_ar
from harness_detection2d.task import detection2d
from support import coco as support

TASK, DETR = detection2d(), "facebook/detr-resnet-50"


pytestmark = pytest.mark.usefixtures("use_one_thread")


def measure_cpu_seconds(function):
    start = time.process_time()
    return function(), time.process_time() - start


def compute_values(outcome, *metrics):
    parts = support.list_parts(*metrics)
    return [part.reduce(support.measure_records(part, outcome)) for part in parts]


def test_ap_on_5000_images(benchmark, compare_times, record_row):
    outcome = support.sample_scenes(0, 5000, class_count=80, max_objects=14, max_detections=100)
    evaluator = support.create_evaluator(outcome)
    expected, theirs = measure_cpu_seconds(lambda: support.run_evaluator(evaluator))
    actual, ours = benchmark.pedantic(
        measure_cpu_seconds, (lambda: compute_values(outcome, coco_ap(), coco_ar()),)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-9)
    compare_times("COCO's 12 metrics, 5,000 images", ours, "pycocotools", theirs, 2)
    parts = {p.reduce: support.measure_records(p, outcome) for p in support.list_parts(coco_ap())}
    _, seconds = measure_cpu_seconds(
        lambda: [compute_replicates(records, reduce, 0, None) for reduce, records in parts.items()]
    )
    detection_count = sum(len(output["scores"]) for output in outcome.output)
    record_row(detections=detection_count, seconds_for_6_intervals=seconds)


def compute_native_losses(model, images, truth):
    """torchvision's training loss of each image, with batch norm in eval mode."""
    harness.freeze_statistics(model.train().requires_grad_())
    losses = [TASK.output(model, x[None], [t]) for x, t in zip(images, truth, strict=True)]
    model.eval().requires_grad_(False)
    return torch.cat(losses)


@pytest.mark.parametrize("family", support.FAMILIES)
def test_the_attack_loss_against_the_training_loss(benchmark, record_row, tmp_path, family):
    torch.manual_seed(0)
    dataset = coco(root=support.write_coco(tmp_path, 264, 0, [(40, 40)])["root"])
    pixels, objects = zip(*map(dataset.test.read, range(264)), strict=True)
    images, truth = torch.from_numpy(np.stack(pixels)) / 255, TASK.collate(objects)
    model = support.create_tiny_detector(dataset, family=family).network
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(250):
        optimizer.param_groups[0]["lr"] = 4e-3 * min((step + 1) / 20, 1 - step / 250)
        rows = torch.randint(64, 264, (8,)).tolist()
        optimizer.zero_grad()
        TASK.output(model, images[rows], [truth[row] for row in rows]).mean().backward()
        optimizer.step()
    model.eval().requires_grad_(False)
    images, truth, eps = images[:64], truth[:64], torch.full((64, 1, 1, 1), 8 / 255)

    def compute_ap(task, steps=10):
        target = Target.of(task, model, truth, list(map(str, range(64))))
        result = harness.ascend(target, images, eps, norm="linf", steps=steps, step_size=eps / 4)
        return compute_values(Outcome(model(result.inputs), truth, None, None), coco_ap())[0]

    ours = benchmark.pedantic(compute_ap, (TASK,))
    native = compute_ap(replace(TASK, forward=compute_native_losses))
    record_row(family=family, clean=compute_ap(TASK, 0), training_loss=native, attack_loss=ours)
    assert ours < native


@torch.no_grad()
def test_detr_against_its_pipeline(benchmark, data_directory, record_row):
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    from harness_detection2d.models.transformers import transformers_detector

    dataset = coco(root=(root := data_directory / "coco"))
    model = transformers_detector(dataset, name=DETR).network.eval()
    network, processor = model.model.model, model.model.processor
    pixels, objects = zip(*map(dataset.test.read, range(len(dataset.test.ids))), strict=True)
    raw_outputs = []  # with the model's own labels, which are COCO's category ids
    model.model.register_forward_hook(lambda _, __, output: raw_outputs.extend(output))
    outputs = benchmark.pedantic(lambda: [model(torch.tensor(x)[None] / 255)[0] for x in pixels])
    expected = []
    for name in dataset.test.ids:
        image = Image.open(root / f"val2017/{name:0>12}.jpg").convert("RGB")
        output = network(**processor(images=image, return_tensors="pt"))
        expected += processor.post_process_object_detection(output, 0, [image.size[::-1]])

    def evaluate(detections):
        reference, results = COCO(root / "annotations/instances_val2017.json"), []
        for name, item in zip(dataset.test.ids, detections, strict=True):
            columns = (item[key].tolist() for key in ("boxes", "scores", "labels"))
            for (x, y, right, bottom), score, label in zip(*columns, strict=True):
                ids = {"image_id": int(name), "category_id": label}
                results.append(ids | {"bbox": [x, y, right - x, bottom - y], "score": score})
        return support.run_evaluator(COCOeval(reference, reference.loadRes(results), "bbox"))

    ours = compute_values(Outcome(outputs, TASK.collate(objects), None, None), coco_ap(), coco_ar())
    np.testing.assert_allclose(ours, evaluate(raw_outputs), atol=1e-9)
    pipeline = evaluate(expected)
    a, b = ({k: torch.cat([o[k] for o in v]) for k in v[0]} for v in (raw_outputs, expected))
    mask = b["scores"] >= 0.5
    errors = {
        key: (a[key] - b[key])[mask].abs().float().quantile(torch.tensor([0.5, 1])).tolist()
        for key in a
    }
    record_row(ap=ours[0], ap50=ours[1], pipeline_ap=pipeline[0], pipeline_ap50=pipeline[1])
    record_row("median and largest errors", count=int(mask.sum()), errors=json.dumps(errors))
    assert abs(ours[0] - pipeline[0]) < 1


def test_detr_under_attack(benchmark, data_directory, record_row, tmp_path):
    grid = {
        "datasets": [
            {"use": "coco", "root": data_directory / "coco", "limit": 8, "pictures": True}
        ],
        "models": [{"use": "transformers-detector", "name": DETR, "image_size": 256}],
        "attacks": [
            {"use": "uniform-noise", "eps": "4/255"},
            {"use": "pgd", "eps": "4/255", "steps": 10, "relative_step_size": 0.25},
        ],
    }
    rows = benchmark.pedantic(harness.run, (grid,), {"out": tmp_path, "quiet": True})
    values = rows.pivot(index="attack", columns="metric", values="value")
    for attack, row in values.iterrows():
        flags = rows[rows["attack"] == attack]["flags"].iloc[0]
        names = ["coco-ap", "coco-ap-50", "missed-objects", "false-detections"]
        record_row(attack=attack, **row[names], flags=flags)
    assert values["coco-ap"]["pgd"] < values["coco-ap"]["uniform-noise"] / 2
