"""KITTI's precision curves, average precision and orientation similarity, from match events."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np

from harness_stereo.detection import matching
from harness_stereo.detection import objects as o
from harness_stereo.detection.matching import FALSE, HIT, LABELS, SCORE, SIMILARITY, TRUE, Frames
from harness_stereo.detection.objects import Array

CURVE_SIZE = 41
_RECALL_POINTS = {11: slice(0, None, 4), 40: slice(1, None)}


def compute_curve(events: Array, is_orientation: bool = False) -> Array:
    """Return the interpolated precision, or orientation similarity, at 41 recall points."""
    events = events[np.argsort(-events[:, SCORE])]
    hits, totals = events[events[:, HIT] > 0, SCORE], events.cumsum(0)
    ranks = _get_threshold_ranks(round(totals[-1, LABELS]))
    thresholds = np.append(hits[ranks[ranks < len(hits) - 1]], hits[-1:])
    sums = totals[np.searchsorted(-events[:, SCORE], -thresholds, "right") - 1]
    compute_curve = np.zeros(CURVE_SIZE)
    numerator = sums[:, SIMILARITY if is_orientation else TRUE]
    compute_curve[: len(sums)] = numerator / np.maximum(sums[:, TRUE] + sums[:, FALSE], 1)
    return np.maximum.accumulate(compute_curve[::-1])[::-1]


def average_curve(compute_curve: Array, points: int) -> float:
    """Return the mean of `curve` at 11 or 40 recall `points`, from 0 to 100."""
    return 100 * float(compute_curve[_RECALL_POINTS[points]].mean())


def get_warning(count: int) -> str:
    if count >= CURVE_SIZE:
        return ""
    return f"too few objects for AP ({count}); under {CURVE_SIZE}, a perfect detector is below 100"


@lru_cache(4096)
def _get_threshold_ranks(label_count: int) -> Array:
    """Return the 0-based ranks of the hits whose scores are thresholds, except for the last hit."""
    ranks, rank, recall = [], 1, 0.0
    while rank < label_count:
        rank = max(rank, int(recall * label_count) - 1)
        if (rank + 1) / label_count - recall >= recall - rank / label_count:
            ranks.append(rank - 1)
            recall += 1 / 40  # repeated addition reproduces the official rounding
        rank += 1
    return np.array(ranks, dtype=int)


def score_frames(frames: Frames) -> dict[str, dict[str, dict[str, dict[str, Any]]]]:
    """Return `R11`, `R40`, `curve` and the `objects` count by class, measure and difficulty."""
    scores: dict[str, dict[str, dict[str, dict[str, Any]]]] = {}
    has_angles = not (frames.detections[:, o.ALPHA] == o.NO_ANGLE).any()
    for category, iou in matching.OFFICIAL_IOU.items():
        for measure in _list_measures(frames.detections[frames.detections[:, o.TYPE] == category]):
            for difficulty in matching.DIFFICULTIES:
                events = np.concatenate(frames.compute_events(category, measure, difficulty, iou))
                for name in [measure, *(["aos"] if measure == "2d" and has_angles else [])]:
                    values = compute_curve(events, name == "aos")
                    scores.setdefault(o.TYPES[category], {}).setdefault(name, {})[difficulty] = {
                        **{f"R{n}": average_curve(values, n) for n in _RECALL_POINTS},
                        "curve": values.tolist(),
                        "objects": int(events[:, LABELS].sum()),
                    }
    return scores


def _list_measures(detections: Array) -> Iterator[str]:
    """Yield each measure for which some detection has the required fields."""
    if (detections[:, o.LEFT] >= 0).any():
        yield "2d"
    is_located = (detections[:, [o.X, o.Z]] != o.NO_LOCATION).all(1)
    is_located &= (detections[:, [o.WIDTH, o.LENGTH]] > 0).all(1)
    if is_located.any():
        yield "bev"
    if (is_located & (detections[:, o.Y] != o.NO_LOCATION) & (detections[:, o.HEIGHT] > 0)).any():
        yield "3d"
