"""AP and AR against pycocotools, and the bootstrap's weighted AP against a direct evaluation."""

import numpy as np
import pytest
import torch

from harness import Outcome
from harness_detection2d.ground_truth import collate_objects
from harness_detection2d.metrics import coco_ap, coco_ar, false_detections, missed_objects
from support.coco import create_evaluator, list_parts, measure_records, run_evaluator, sample_scenes


def compute_values(outcome):
    return [p.reduce(measure_records(p, outcome)) for p in list_parts(coco_ap(), coco_ar())]


@pytest.mark.parametrize("seed", range(24))
def test_ap_and_ar_equal_those_of_pycocotools(seed):
    pytest.importorskip("pycocotools")
    is_crowded = seed % 4 == 0  # over 100 detections of one class
    outcome = sample_scenes(seed, 4, 1, 12, 300) if is_crowded else sample_scenes(seed, 2 + seed)
    expected = run_evaluator(create_evaluator(outcome))
    np.testing.assert_allclose(compute_values(outcome), expected, atol=1e-9)


@pytest.mark.parametrize("seed", range(4))
def test_a_resample_has_the_ap_of_a_dataset_with_repeated_images(seed):
    pytest.importorskip("pycocotools")
    outcome, metric = sample_scenes(seed, 8, class_count=6), coco_ap()
    for output in outcome.output:  # the copies of tied detections would be ordered differently
        output["scores"] += torch.rand(len(output["scores"])) / 100
    metric.reduce(records := measure_records(metric, outcome))
    indices = np.random.default_rng(seed).integers(8, size=8).tolist()
    truths = [outcome.truth[index] | {"image_id": row} for row, index in enumerate(indices)]
    repeated = Outcome([outcome.output[index] for index in indices], truths, None, None)
    expected = run_evaluator(create_evaluator(repeated))[0]
    assert metric.reduce(records[indices]) == pytest.approx(expected, abs=1e-9)


def test_ap_is_independent_of_the_order_of_images_and_of_earlier_calls():
    metric = coco_ap()
    records = measure_records(metric, sample_scenes(0, 12))
    metric.reduce(records[:3])
    assert metric.reduce(records) == coco_ap().reduce(records[::-1])


def create_outcome(scores):
    boxes = [[0, 0, 10, 10], [20, 20, 30, 30], [50, 50, 90, 90]]
    truth = collate_objects([{"boxes": boxes, "labels": [0, 0, 0], "iscrowd": [0, 0, 1]}])
    boxes = torch.tensor([[0, 0, 10, 10], [0, 0, 10, 9], [60, 60, 70, 70], [20, 20, 30, 30.0]])
    output = {"boxes": boxes, "scores": torch.tensor(scores), "labels": torch.zeros(4).long()}
    count = len(scores)
    return Outcome([{name: values[:count] for name, values in output.items()}], truth, None, None)


def test_counts_apply_the_score_and_ignore_crowds():
    outcome = create_outcome([0.9, 0.8, 0.7, 0.3])
    assert [missed_objects(score=s).measure(outcome)[0] for s in (0.2, 0.5, 1)] == [0, 1, 2]
    assert [false_detections(score=s).measure(outcome)[0] for s in (0.5, 0.85)] == [1, 0]


@pytest.mark.parametrize("scores", [[], [0.9, 0.8, torch.nan, 0.3]])
def test_no_detections_or_a_non_finite_one_give_zero(scores):
    values = compute_values(create_outcome(scores))
    assert values[0] == values[6] == 0 and np.isnan(values[5])
