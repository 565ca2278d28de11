"""Matching of detections to labels by the rules of KITTI's official object evaluator.

The official evaluator repeats the matching at each of 41 score thresholds. Here each detection has
an event instead: the change in the counts when the threshold reaches its score. The events of any
frames, in any order, give their exact curve, so that confidence intervals can resample frames.
"""

import itertools
import math
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from harness_stereo.detection import objects as o
from harness_stereo.detection.geometry import compute_area
from harness_stereo.detection.iou import compute_ious, divide_or_zero, intersect_2d
from harness_stereo.detection.objects import Array

# The columns of an event. HIT marks a detection whose score may become a threshold.
SCORE, HIT, TRUE, FALSE, SIMILARITY, LABELS = range(6)
EVENT_COLUMNS = 6


class Difficulty(NamedTuple):
    height: float
    occlusion: int
    truncation: float


DIFFICULTIES = {
    "easy": Difficulty(40, 0, 0.15),
    "moderate": Difficulty(25, 1, 0.3),
    "hard": Difficulty(25, 2, 0.5),
}
OFFICIAL_IOU = {o.CAR: 0.7, o.PEDESTRIAN: 0.5, o.CYCLIST: 0.5}
_MATCHABLE_TYPES = {o.CAR: [o.CAR, o.VAN], o.PEDESTRIAN: [o.PEDESTRIAN, o.PERSON_SITTING]}


class _Pair(NamedTuple):
    label: int
    detection: int
    overlap: float
    score: float
    is_counted: bool  # the detection is not ignored
    is_true: bool  # neither the label nor the detection is ignored
    is_false: bool  # the detection is a false positive unless it is matched
    similarity: float


class Frames:
    """Labels and detections by frame. `scales`, relative to KITTI's images, scale height limits."""

    def __init__(
        self, labels: list[Array], detections: list[Array], scales: list[float] | None = None
    ) -> None:
        self.count = len(labels)
        self.labels, self.detections = np.concatenate(labels), np.concatenate(detections)
        self.label_frame, self.detection_frame = (
            np.repeat(np.arange(self.count), [len(rows) for rows in frames])
            for frames in (labels, detections)
        )
        self.scales = np.ones(self.count) if scales is None else np.asarray(scales)

    @cached_property
    def _overlapping_pairs(self) -> tuple[Array, Array, dict[str, Array]]:
        """Label index, detection index and IoUs of each overlapping pair, sorted by label."""
        starts = np.searchsorted(self.detection_frame, np.arange(self.count + 1))
        counts = np.diff(starts)[self.label_frame]
        label = np.repeat(np.arange(len(self.labels)), counts)
        offsets = starts[self.label_frame] - (counts.cumsum() - counts)
        detection = np.arange(len(label)) + np.repeat(offsets, counts)
        chunks = []
        for rows in np.array_split(np.arange(len(label)), len(label) // 2**16 + 1):
            pair = self.labels[label[rows]], self.detections[detection[rows]]
            covered = divide_or_zero(intersect_2d(*pair), compute_area(pair[1][:, o.BOX]))
            chunks.append(compute_ious(*pair) | {"covered": covered})
        ious = {name: np.concatenate([chunk[name] for chunk in chunks]) for name in chunks[0]}
        keep = (ious["2d"] > 0) | (ious["bev"] > 0)
        return label[keep], detection[keep], {name: values[keep] for name, values in ious.items()}

    def compute_events(self, category: int, measure: str, level: str, iou: float) -> list[Array]:
        """Return each frame's events: one with its label count, then one for each detection."""
        is_counted, pairs, is_false = self._find_candidates(category, measure, level, iou)
        events = np.zeros((len(self.detections), EVENT_COLUMNS))
        events[:, SCORE], events[:, FALSE] = self.detections[:, o.SCORE], is_false
        changes = [row for group in self._group_pairs(pairs) for row in _compute_changes(group)]
        table = np.array(changes).reshape(-1, 5)
        events[table[:, 0].astype(int), HIT:LABELS] += table[:, 1:]
        headers = np.zeros((self.count, EVENT_COLUMNS))
        headers[:, SCORE] = np.inf
        headers[:, LABELS] = np.bincount(self.label_frame[is_counted], minlength=self.count)
        is_nonzero = events[:, HIT:].any(1)
        starts = np.searchsorted(self.detection_frame[is_nonzero], np.arange(self.count))
        joined = np.insert(events[is_nonzero], starts, headers, 0)
        return np.split(joined, (starts + np.arange(self.count))[1:])

    def compute_depth_errors(
        self, category: int, difficulty: str, iou: float, score: float
    ) -> list[Array]:
        """Return each frame's z errors of the 2D true positives with at least this `score`."""
        _, pairs, _ = self._find_candidates(category, "2d", difficulty, iou)
        errors: list[list[float]] = [[] for _ in range(self.count)]
        for pair in _match_pairs([pair for pair in pairs if pair.score >= score], by_score=False):
            if pair.is_true:
                error = self.detections[pair.detection, o.Z] - self.labels[pair.label, o.Z]
                errors[self.label_frame[pair.label]].append(error)
        return list(map(np.array, errors))

    def _find_candidates(
        self, category: int, measure: str, difficulty: str, iou: float
    ) -> tuple[Array, list[_Pair], Array]:
        """Return the valid-label mask, the candidate pairs and the `is_false` mask."""
        labels, rows, limits = self.labels, self.detections, DIFFICULTIES[difficulty]
        is_valid = (
            (labels[:, o.TYPE] == category)
            & (_get_heights(labels) > limits.height * self.scales[self.label_frame])
            & (labels[:, o.OCCLUSION] <= limits.occlusion)
            & (labels[:, o.TRUNCATION] <= limits.truncation)
        )
        is_matchable = np.isin(labels[:, o.TYPE], _MATCHABLE_TYPES.get(category, category))
        is_small = np.abs(_get_heights(rows)) < limits.height * self.scales[self.detection_frame]
        is_counted = (rows[:, o.TYPE] == category) & ~is_small
        label, detection, ious = self._overlapping_pairs
        is_false = is_counted.copy()
        if measure == "2d":
            is_dont_care = (labels[label, o.TYPE] == o.DONT_CARE) & (ious["covered"] > iou)
            is_false[detection[is_dont_care]] = False
        keep = (ious[measure] > iou) & is_matchable[label] & (is_counted | is_small)[detection]
        label, detection = label[keep], detection[keep]
        columns = (
            *(label, detection, ious[measure][keep], rows[detection, o.SCORE]),
            *(is_counted[detection], is_counted[detection] & is_valid[label], is_false[detection]),
            (1 + np.cos(labels[label, o.ALPHA] - rows[detection, o.ALPHA])) / 2,
        )
        pairs = list(map(_Pair, *(column.tolist() for column in columns)))
        return is_valid, pairs, is_false

    def _group_pairs(self, pairs: list[_Pair]) -> list[list[_Pair]]:
        """Split `pairs` into connected components. Nearly all have a single label."""
        if not pairs:
            return []
        edges = [p.label for p in pairs], [len(self.labels) + p.detection for p in pairs]
        node_count = len(self.labels) + len(self.detections)
        graph = coo_array((np.ones(len(pairs)), edges), shape=(node_count, node_count))
        component = connected_components(graph, directed=False)[1].tolist()
        groups: dict[int, list[_Pair]] = {}
        for pair in pairs:
            groups.setdefault(component[pair.label], []).append(pair)
        return list(groups.values())


def _get_heights(objects: Array) -> Array:
    return objects[:, o.BOTTOM] - objects[:, o.TOP]


def _compute_changes(pairs: list[_Pair]) -> Iterator[tuple[float, ...]]:
    """Yield each detection's index, HIT, and increments of TRUE, FALSE and SIMILARITY."""
    hits = {pair.detection for pair in _match_pairs(pairs, by_score=True) if pair.is_true}
    active, before = set(), (0.0, 0.0, 0.0)
    for _, detection in sorted({(-pair.score, pair.detection) for pair in pairs}):
        active.add(detection)
        true = false = similarity = 0.0
        for pair in _match_pairs([p for p in pairs if p.detection in active], by_score=False):
            true += pair.is_true
            false -= pair.is_false
            similarity += pair.is_true * pair.similarity
        changes = true - before[0], false - before[1], similarity - before[2]
        yield detection, detection in hits, *changes
        before = true, false, similarity


def _match_pairs(pairs: list[_Pair], by_score: bool) -> Iterator[_Pair]:
    """Match labels greedily in file order: by score, or else to the counted detection by IoU."""
    matched = set()
    for _, candidates in itertools.groupby(pairs, lambda pair: pair.label):
        best, best_priority = None, -math.inf
        for pair in candidates:
            priority = pair.score if by_score else pair.overlap * pair.is_counted
            if priority > best_priority and pair.detection not in matched:
                best, best_priority = pair, priority
        if best:
            matched.add(best.detection)
            yield best
