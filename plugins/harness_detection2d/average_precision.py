"""COCO's average precision, from per-image records.

A bootstrap resample only changes how often each image counts. So the detections are sorted once,
and each resample is a few cumulative sums with the images' multiplicities as weights.
"""

import numpy as np

from harness_detection2d.matching import Array, Matches

_LABEL, _SCORE, _IMAGE_ID, _TRUE_BITS, _IGNORED_BITS = range(_COLUMN_COUNT := 5)
_OBJECT = -1  # in place of the bits, in the row of an object
_RECALL_POINTS = np.linspace(0, 1, 101)


def encode_matches(matches: Matches, area_index: int, thresholds: slice) -> Array:
    """Return a row per detection, with a bit per IoU threshold, and a row per counted object."""
    is_true, is_ignored = (m[area_index, thresholds] for m in (matches.is_true, matches.is_ignored))
    bits, image_ids = 1 << np.arange(len(is_true)), np.full(len(matches.labels), matches.image_id)
    columns = matches.labels, matches.scores, image_ids, bits @ is_true, bits @ is_ignored
    labels = matches.object_labels[matches.is_counted[area_index]]
    objects = np.full((len(labels), _COLUMN_COUNT), _OBJECT)
    objects[:, _LABEL] = labels
    return np.concatenate([np.stack(columns, 1)[~is_ignored.all(0)], objects])


class AveragePrecision:
    """Reduces the `encode_matches` of some images to their AP in percent; NaN without objects."""

    def __init__(self, threshold_count: int) -> None:
        self._threshold_count = threshold_count
        self._ranking: _Ranking | None = None

    def __call__(self, records: Array) -> float:
        ranking = self._ranking
        if ranking is None or (weights := ranking.count_images(records)) is None:
            merged = ranking.merge_records(records) if ranking else list(records)
            ranking = self._ranking = _Ranking(merged, self._threshold_count)
            weights = ranking.count_images(records)
        assert weights is not None
        return ranking.compute_ap(weights)


class _Ranking:
    """The detections of some images, sorted by class and score. A curve is the precision over
    recall of one class at one threshold; its points are the true positives."""

    def __init__(self, records: list[Array], threshold_count: int) -> None:
        # Holding the records keeps their ids unique.
        self._records = list({id(record): record for record in records}.values())
        self._indices = {id(record): index for index, record in enumerate(self._records)}
        rows = np.concatenate([r.ravel() for r in self._records]).reshape(-1, _COLUMN_COUNT)
        row_counts = [record.size // _COLUMN_COUNT for record in self._records]
        images = np.arange(len(row_counts)).repeat(row_counts)
        is_object = rows[:, _TRUE_BITS] == _OBJECT
        labels, self._object_classes = np.unique(rows[is_object, _LABEL], return_inverse=True)
        self._object_images, self._threshold_count = images[is_object], threshold_count
        order = np.flatnonzero(~is_object & np.isin(rows[:, _LABEL], labels))
        order = order[
            np.lexsort((rows[order, _IMAGE_ID], -rows[order, _SCORE], rows[order, _LABEL]))
        ]
        rows, self._images = rows[order], images[order]
        # An event is a detection at a threshold, numbered threshold * len(rows) + its row.
        shifts = np.arange(threshold_count)[:, None]
        true_events, ignored_events = (
            np.flatnonzero(rows[:, column].astype(np.int16) >> shifts.astype(np.int16) & 1)
            for column in (_TRUE_BITS, _IGNORED_BITS)
        )
        class_starts = np.searchsorted(rows[:, _LABEL], labels)
        curve_starts = (shifts * len(rows) + class_starts).ravel()
        self._bounds = np.append(np.searchsorted(true_events, curve_starts), len(true_events))
        self._point_counts, true_rows = np.diff(self._bounds), true_events % max(len(rows), 1)
        self._true_images = self._images[true_rows]
        self._ignored_images = self._images[ignored_events % max(len(rows), 1)]
        # For each curve and for each point: how many detections and ignored events precede it.
        self._starts = (
            np.tile(class_starts, threshold_count),
            ignored_events.searchsorted(curve_starts),
        )
        self._stops = true_rows + 1, ignored_events.searchsorted(true_events)

    def merge_records(self, records: Array) -> list[Array]:
        """Return `records`, with this ranking's if they overlap, as resamples of one cell do."""
        is_same_cell = any(id(record) in self._indices for record in records)
        return [*self._records, *records] if is_same_cell else list(records)

    def count_images(self, records: Array) -> Array | None:
        """Return how often each image is among `records`; None if one of those is unknown."""
        try:
            indices = list(map(self._indices.__getitem__, map(id, records)))
        except KeyError:
            return None
        return np.bincount(indices, minlength=len(self._records)).astype(np.int32)

    def compute_ap(self, weights: Array) -> float:
        class_sizes = np.bincount(self._object_classes, weights[self._object_images])
        if not class_sizes.any():
            return np.nan
        images = self._images, self._ignored_images, self._true_images
        total, ignored, true = (_accumulate(weights.take(indices)) for indices in images)
        starts, stops = (total.take(r) - ignored.take(e) for r, e in (self._starts, self._stops))
        offsets, bounds = true[self._bounds], self._bounds
        positives = np.maximum(stops - starts.repeat(self._point_counts), 1)
        precision = (true[1:] - offsets[:-1].repeat(self._point_counts)) / positives
        # The first point of each curve that reaches each recall, or else the end of the curve.
        required = np.tile(_count_required(class_sizes), (self._threshold_count, 1))
        first = true[1:].searchsorted((offsets[:-1, None] + required).astype(true.dtype))
        first = np.column_stack([np.minimum(first, bounds[1:, None]), bounds[1:]])
        maxima = np.maximum.reduceat(np.append(precision, 0), first.ravel()).reshape(first.shape)
        maxima[first == bounds[1:, None]] = 0
        envelope = np.maximum.accumulate(maxima[:, -2::-1], 1)
        return 100 * float(envelope[np.tile(class_sizes > 0, self._threshold_count)].mean())


def _accumulate(values: Array) -> Array:
    """Return the sums of the first 0, 1, ..., len(values) values."""
    sums = np.zeros(len(values) + 1, values.dtype)
    np.cumsum(values, out=sums[1:], dtype=values.dtype)
    return sums


def _count_required(class_sizes: Array) -> Array:
    """Return the fewest true positives, at least 1, at which a class reaches each recall point.

    The comparison is in floating point, as COCO's is: 0.35 is above 7 / 20 there.
    """
    sizes = np.maximum(class_sizes, 1)[:, None]
    counts = np.round(_RECALL_POINTS * sizes)
    return np.maximum(counts + (counts / sizes < _RECALL_POINTS), 1)
