"""Synthetic COCO datasets, tiny detectors, and pycocotools as the reference evaluator."""

import contextlib
import io
import json

import numpy as np
import torch
from PIL import Image
from torch import nn
from torchvision.models import detection
from torchvision.models.detection import anchor_utils, faster_rcnn, retinanet, ssd

from harness import Model, Outcome
from harness_detection2d.detector import Detector
from harness_detection2d.ground_truth import collate_objects

CATEGORIES = {3: "red", 7: "green", 90: "blue"}
FAMILIES = "faster-rcnn", "retinanet", "fcos", "ssd"


def write_coco(root, count=6, train_count=4, sizes=((32, 48), (48, 32))):
    """Write the official layout, with a colored rectangle in each of two quadrants of an image."""
    rng = np.random.default_rng(0)
    (root / "annotations").mkdir(parents=True)
    for split, image_count in ("val2017", count), ("train2017", train_count):
        (root / split).mkdir()
        images, annotations = [], []
        for index in range(image_count):
            height, width = sizes[index % len(sizes)]
            pixels = rng.integers(90, 130, (height, width, 3), dtype=np.uint8)
            for quadrant in rng.permutation(4)[:2]:
                w, h = rng.integers((10, 10), (width // 2, height // 2)).tolist()
                x = int(quadrant % 2 * (width // 2) + rng.integers(width // 2 - w))
                y = int(quadrant // 2 * (height // 2) + rng.integers(height // 2 - h))
                pixels[y : y + h, x : x + w, channel := rng.integers(3)] += 50
                ids = {"image_id": 10 + index, "category_id": list(CATEGORIES)[channel]}
                annotations.append(ids | {"bbox": [x, y, w, h]})
            Image.fromarray(pixels).save(root / split / (name := f"{index}.png"))
            images.append({"id": 10 + index, "file_name": name, "height": height, "width": width})
        categories = [{"id": key, "name": name} for key, name in CATEGORIES.items()]
        content = {"images": images, "annotations": annotations, "categories": categories}
        (root / f"annotations/instances_{split}.json").write_text(json.dumps(content))
    return {"use": "coco", "root": root}


class ColorDetector(nn.Module):
    """Detects the rectangles of `write_coco` by the excess of one channel, without training."""

    def forward(self, images):
        height, width = images.shape[-2:]
        corners = torch.cartesian_prod(torch.arange(2.0), torch.arange(2.0)).flip(1)
        excess = images - images.mean(1, keepdim=True)
        cells = excess.unflatten(2, (2, -1)).unflatten(4, (2, -1)).permute(0, 2, 4, 1, 3, 5)
        scores = (200 * cells.mean((4, 5)) - 3).sigmoid().flatten(1)
        size = torch.tensor([width, height]) / 2
        boxes = torch.cat([corners * size + 1, (corners + 1) * size - 1], 1).repeat_interleave(3, 0)
        return [{"boxes": boxes, "scores": s, "labels": torch.arange(12) % 3} for s in scores]


def create_color_detector(dataset):
    return Detector(ColorDetector(), list(CATEGORIES.values()), dataset)


def create_tiny_network(family):
    """A torchvision detector for images of about 48 pixels, with a background and 3 classes."""
    layers = [nn.Conv2d(3, 16, 4, 2, 1), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 32, 4, 2, 1)]
    backbone = nn.Sequential(*layers, nn.ReLU(), nn.Conv2d(32, 32, 5, 2, 2), nn.ReLU())
    backbone.out_channels = [32] if family == "ssd" else 32
    if family == "ssd":
        anchors = anchor_utils.DefaultBoxGenerator([[2]], scales=[0.3, 0.45])
        return ssd.SSD(backbone, anchors, (48, 48), 4)
    options = {"min_size": 40, "max_size": 64, "size_divisible": 8}
    anchors = anchor_utils.AnchorGenerator([[8 if family == "fcos" else 18]], [[1.0]])
    if family == "faster-rcnn":
        options |= {"box_batch_size_per_image": 16, "rpn_post_nms_top_n_test": 16}
        options["box_head"] = faster_rcnn.TwoMLPHead(32 * 49, 32)
        options["box_predictor"] = faster_rcnn.FastRCNNPredictor(32, 4)
        return detection.FasterRCNN(backbone, rpn_anchor_generator=anchors, **options)
    if family == "retinanet":
        options["head"] = retinanet.RetinaNetHead(32, 1, 4, lambda n: nn.GroupNorm(4, n))
    create = detection.FCOS if family == "fcos" else detection.RetinaNet
    return create(backbone, 4, anchor_generator=anchors, **options)


def create_tiny_detector(dataset, *, family: str = "retinanet"):
    classes = ["background", *CATEGORIES.values()]
    return Model(Detector(create_tiny_network(family), classes, dataset), trained=False)


def sample_scenes(seed, image_count, class_count=3, max_objects=8, max_detections=30):
    """Return random objects and detections, with crowds, empty images, and ties in score and IoU.
    Sides are multiples of 8, so areas and IoUs are often exactly at their limits."""
    rng, truths, outputs = np.random.default_rng(seed), [], []

    def sample_boxes(count):
        corners = 8.0 * rng.integers(0, 8, (count, 2))
        return np.hstack([corners, corners + 8 * rng.choice([1, 2, 4, 5, 10, 12, 16], (count, 2))])

    for image_id in rng.permutation(image_count).tolist():
        count = rng.integers(max_objects + 1)
        boxes, labels = sample_boxes(count), rng.integers(class_count, size=count)
        areas = (boxes[:, 2:] - boxes[:, :2]).prod(1) * rng.choice([0.5, 1], count)
        extras = {"area": areas, "iscrowd": rng.random(count) < 0.15, "image_id": image_id}
        truths.append({"boxes": boxes, "labels": labels} | extras)
        copies = rng.integers(max(count, 1), size=rng.integers(2 * count + 1))
        noise = rng.choice([-2, 0, 0, 4], (len(copies), 4))
        false_count = max(0, rng.choice([0, max_detections, max_detections]) - len(copies))
        boxes = np.vstack([boxes[copies] + noise, sample_boxes(false_count)])
        labels = np.append(labels[copies], rng.integers(class_count + 1, size=false_count))
        scores = np.append(rng.uniform(0.3, 1, len(copies)), rng.uniform(0, 0.7, false_count))
        arrays = {"boxes": boxes, "scores": scores.round(1), "labels": labels}
        outputs.append({name: torch.from_numpy(values) for name, values in arrays.items()})
    return Outcome(outputs, collate_objects(truths), None, None)


def measure_records(metric, outcome):
    return np.fromiter((row.ravel() for row in metric.measure(outcome)), object)


def create_evaluator(outcome):
    """Return pycocotools' evaluator for the result of `sample_scenes`."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    def list_rows(item, image_id, **columns):
        boxes = np.array(item["boxes"].tolist()).reshape(-1, 4)
        boxes[:, 2:] -= boxes[:, :2]
        columns |= {"bbox": boxes, "category_id": item["labels"]}
        rows = zip(*(column.tolist() for column in columns.values()), strict=True)
        return [dict(zip(columns, row, strict=True), image_id=image_id) for row in rows]

    objects, results = [], []
    for truth, output in zip(outcome.truth, outcome.output, strict=True):
        objects += list_rows(truth, truth["image_id"], area=truth["area"], iscrowd=truth["iscrowd"])
        results += list_rows(output, truth["image_id"], score=output["scores"])
    reference = COCO()
    reference.dataset = {
        "images": [{"id": truth["image_id"]} for truth in outcome.truth],
        "annotations": [row | {"id": index} for index, row in enumerate(objects, 1)],
        "categories": [{"id": key} for key in {row["category_id"] for row in objects + results}],
    }
    reference.createIndex()
    return COCOeval(reference, reference.loadRes(results), "bbox")


def run_evaluator(evaluator):
    """Return the 6 APs and the 6 ARs, in percent, in the order of `list_parts`."""
    with contextlib.redirect_stdout(io.StringIO()):
        evaluator.evaluate()
        evaluator.accumulate()
        evaluator.summarize()
    values = np.array(evaluator.stats)[[0, 1, 2, 3, 4, 5, 8, 6, 7, 9, 10, 11]]
    return np.where(values < 0, np.nan, 100 * values)


def list_parts(*metrics):
    return [part for metric in metrics for part in (metric, *metric.parts.values())]
