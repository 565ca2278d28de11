"""COCO's average precision and recall, and per-image error counts."""

from collections.abc import Callable
from dataclasses import replace
from typing import Annotated
from weakref import WeakKeyDictionary

import numpy as np
from pydantic import Field

from harness import Metric, Outcome
from harness_detection2d.average_precision import AveragePrecision, encode_matches
from harness_detection2d.matching import (
    AREA_RANGES,
    IOU_THRESHOLDS,
    MAX_DETECTIONS,
    Array,
    Matches,
    match_detections,
)
from harness_detection2d.task import TASK

Score = Annotated[float, Field(ge=0, le=1)]
_SIZES = list(enumerate(AREA_RANGES))[1:]
_cache: WeakKeyDictionary[Outcome, list[Matches]] = WeakKeyDictionary()


def coco_ap() -> Metric:
    """COCO's AP over the IoU thresholds 0.5 to 0.95, from 0 to 100, as pycocotools computes it.

    Its parts are `-50` and `-75` for one threshold, and `-small`, `-medium` and `-large`.
    """

    def create_part(area_index: int = 0, thresholds: slice = slice(None)) -> Metric:
        reduce = AveragePrecision(len(IOU_THRESHOLDS[thresholds]))
        return _create_metric(lambda m: encode_matches(m, area_index, thresholds), reduce)

    parts = {"50": create_part(0, slice(0, 1)), "75": create_part(0, slice(5, 6))}
    return replace(create_part(), parts=parts | {name: create_part(i) for i, name in _SIZES})


def coco_ar() -> Metric:
    """COCO's AR with 100 detections per image and class, from 0 to 100.

    Its parts are `-1` and `-10` for fewer detections, and `-small`, `-medium` and `-large`.
    """

    def create_part(area_index: int = 0, limit: int = MAX_DETECTIONS) -> Metric:
        return _create_metric(lambda m: _encode_recall(m, area_index, limit), _compute_recall)

    parts = {str(limit): create_part(0, limit) for limit in (1, 10)}
    return replace(create_part(), parts=parts | {name: create_part(i) for i, name in _SIZES})


def missed_objects(*, score: Score = 0.5) -> Metric:
    """False negatives per image: objects that no detection with `score` matches at IoU 0.5."""
    return _create_count(lambda m: m.is_counted[0].sum() - m.is_true[0, 0, m.scores >= score].sum())


def false_detections(*, score: Score = 0.5) -> Metric:
    """False positives per image: detections with `score` that match no object at IoU 0.5."""
    return _create_count(lambda m: (~(m.is_true | m.is_ignored)[0, 0, m.scores >= score]).sum())


def _create_metric(encode: Callable[[Matches], Array], reduce: Callable[[Array], float]) -> Metric:
    return Metric(
        measure=lambda outcome: list(map(encode, _get_matches(outcome))),
        reduce=reduce,
        unit="%",
        better="higher",
        splits_by_sample=False,
        is_ragged=True,
        task=TASK,
    )


def _create_count(count: Callable[[Matches], np.integer]) -> Metric:
    def measure(outcome: Outcome) -> Array:
        return np.array(list(map(count, _get_matches(outcome))), float)

    return Metric(measure=measure, unit="per image", better="lower", task=TASK)


def _encode_recall(matches: Matches, area_index: int, limit: int) -> Array:
    """Return a row per class: its label, its objects, and its mean number of true positives."""
    object_labels = matches.object_labels[matches.is_counted[area_index]]
    labels, counts = np.unique(object_labels, return_counts=True)
    fractions = matches.is_true[area_index].mean(0) * (matches.ranks < limit)
    return np.stack([labels, counts, (labels[:, None] == matches.labels) @ fractions], 1)


def _compute_recall(records: Array) -> float:
    labels, counts, true_counts = np.concatenate(records.tolist()).reshape(-1, 3).T
    totals, matched = (np.bincount(labels.astype(int), column) for column in (counts, true_counts))
    return 100 * float(np.mean(matched[totals > 0] / totals[totals > 0])) if len(labels) else np.nan


def _get_matches(outcome: Outcome) -> list[Matches]:
    if outcome not in _cache:
        pairs = zip(outcome.output, outcome.truth, strict=True)
        _cache[outcome] = [match_detections(*pair) for pair in pairs]
    return _cache[outcome]
