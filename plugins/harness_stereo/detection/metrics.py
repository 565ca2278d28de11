"""KITTI's average precision, and per-frame error counts for cars."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal
from weakref import WeakKeyDictionary

import numpy as np
import torch
from pydantic import BeforeValidator, Field

from harness import Metric, Outcome, one_or_more
from harness_stereo.detection import matching
from harness_stereo.detection import objects as o
from harness_stereo.detection.average_precision import average_curve, compute_curve, get_warning
from harness_stereo.detection.matching import FALSE, LABELS, SCORE, TRUE, Frames
from harness_stereo.detection.objects import Array, as_objects, format_results
from harness_stereo.detection.task import TASK, to_object_rows
from harness_stereo.disparity.metrics import compute_pooled_mean

_TO_LIST = BeforeValidator(one_or_more)
Level = Literal["easy", "moderate", "hard"]
Levels = Annotated[Sequence[Level], Field(min_length=1), _TO_LIST]
Points = Annotated[Sequence[Literal[11, 40]], Field(min_length=1), _TO_LIST]
Overlap = Annotated[float, Field(gt=0, lt=1)]
Category = Literal["car", "pedestrian", "cyclist"]


def _define_ap_metric(measure: str, is_aos: bool, description: str) -> Callable[..., Metric]:
    def create_metric(
        *,
        difficulty: Levels = ("easy", "moderate", "hard"),
        points: Points = (11, 40),
        iou: Overlap | None = None,
        category: Category = "car",
    ) -> Metric:
        category_index = o.TYPES.index(category.title())
        rule = category_index, measure, iou or matching.OFFICIAL_IOU[category_index]

        def create_part(level: str, count: int) -> Metric:
            return Metric(
                measure=lambda outcome: _get_matches(outcome).get_events(level, *rule),
                reduce=lambda rows: average_curve(compute_curve(_join_events(rows), is_aos), count),
                caveat=_get_row_warning,
                unit="%",
                better="higher",
                splits_by_sample=False,
                is_ragged=True,
            )

        parts = {f"{level}-r{n}": create_part(level, n) for n in points for level in difficulty}
        return Metric(parts=parts, task=TASK)

    create_metric.__doc__ = (
        f"{description}, from 0 to 100, for each `difficulty` and number of recall `points`.\n\n"
        "`iou` defaults to KITTI's threshold: 0.7 for cars, and otherwise 0.5."
    )
    return create_metric


ap_2d = _define_ap_metric("2d", False, "KITTI's average precision in the left image")
aos = _define_ap_metric("2d", True, "KITTI's average orientation similarity")
ap_bv = _define_ap_metric("bev", False, "KITTI's average precision in the bird's-eye view")
ap_3d = _define_ap_metric("3d", False, "KITTI's average precision of 3D boxes")


def missed_cars(
    *, score: float = 0.5, iou: Overlap = 0.5, difficulty: Level = "moderate"
) -> Metric:
    """False negatives per frame: cars that no detection with at least `score` matches in 2D."""
    return _count_cars(lambda sums: sums[LABELS] - sums[TRUE], score, iou, difficulty)


def phantom_cars(
    *, score: float = 0.5, iou: Overlap = 0.5, difficulty: Level = "moderate"
) -> Metric:
    """False positives per frame: detections with at least `score` that match no car in 2D."""
    return _count_cars(lambda sums: sums[FALSE], score, iou, difficulty)


def car_depth_error(
    *, score: float = 0.5, iou: Overlap = 0.5, difficulty: Level = "moderate"
) -> Metric:
    """The mean absolute depth error, in meters, of the cars detected in the left image."""

    def measure(outcome: Outcome) -> Any:
        errors = _get_matches(outcome).frames.compute_depth_errors(o.CAR, difficulty, iou, score)
        rows = [(np.abs(e).mean(), len(e)) if len(e) else (np.nan,) * 2 for e in errors]
        return np.array(rows, dtype=float)

    return Metric(measure=measure, reduce=compute_pooled_mean, unit="m", better="lower", task=TASK)


def kitti_results() -> Metric:
    """Detections per frame. Also writes each cell's detections in KITTI's result file format."""

    def measure(outcome: Outcome) -> list[Array]:
        # The leading count delimits a random model's Monte Carlo samples; files get the first.
        return [np.append(len(rows), rows) for rows in map(to_object_rows, outcome.output)]

    return Metric(
        measure=measure,
        reduce=lambda rows: float(np.mean([row[0] for row in rows])),
        file=lambda row: format_results(as_objects(row[1 : 1 + int(row[0]) * o.COLUMNS])),
        unit="per frame",
        interval=False,
        is_ragged=True,
        task=TASK,
    )


def _count_cars(count: Callable[[Array], float], score: float, iou: float, level: str) -> Metric:
    def measure(outcome: Outcome) -> Any:
        frames = _get_matches(outcome).get_events(level, o.CAR, "2d", iou)
        return torch.tensor([count(rows[rows[:, SCORE] >= score].sum(0)) for rows in frames])

    return Metric(measure=measure, unit="per frame", better="lower", task=TASK)


def _join_events(rows: Array) -> Array:
    return np.concatenate(rows.tolist()).reshape(-1, matching.EVENT_COLUMNS)


def _get_row_warning(rows: Array) -> str:
    events = _join_events(rows)
    repeats = np.isinf(events[:, SCORE]).sum() / len(rows)
    return get_warning(round(events[:, LABELS].sum() / repeats))


class _BatchMatches:
    """The match events of one batch, cached for all detection metrics."""

    def __init__(self, outcome: Outcome) -> None:
        labels = list(map(as_objects, outcome.truth["objects"]))
        detections = list(map(to_object_rows, outcome.output))
        self.frames = Frames(labels, detections, outcome.truth["scale"].tolist())
        self._events: dict[tuple[Any, ...], list[Array]] = {}

    def get_events(self, level: str, category: int, measure: str, iou: float) -> list[Array]:
        if (rule := (category, measure, level, iou)) not in self._events:
            self._events[rule] = self.frames.compute_events(*rule)
        return self._events[rule]


_cache: WeakKeyDictionary[Outcome, _BatchMatches] = WeakKeyDictionary()


def _get_matches(outcome: Outcome) -> _BatchMatches:
    if outcome not in _cache:
        _cache[outcome] = _BatchMatches(outcome)
    return _cache[outcome]
