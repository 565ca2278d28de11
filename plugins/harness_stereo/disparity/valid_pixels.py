"""Each frame's valid pixels, gathered once and shared by all disparity metrics."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from torch import Tensor

from harness import Outcome
from harness_stereo.disparity.ground_truth import get_true_disparity


class ValidPixels:
    """Flat arrays with one value for each pixel that has ground truth."""

    def __init__(self, predicted: Tensor, expected: Tensor, ground_truth: Any, row: int) -> None:
        self._ground_truth, self._row = ground_truth, row
        self._indices = np.flatnonzero(expected.float().numpy(force=True) != 0)
        self.predicted, self.expected = (self._gather(x.float()) for x in (predicted, expected))
        self._depths: dict[float, tuple[Any, Any]] = {}

    def _gather(self, image: Tensor) -> Any:
        return image.numpy(force=True).take(self._indices)

    @cached_property
    def error(self) -> Any:
        return np.abs(self.predicted - self.expected)

    @cached_property
    def is_foreground(self) -> Any:
        return self._gather(self._ground_truth["foreground"][self._row]) != 0

    @property
    def threshold_scale(self) -> float:
        fields = self._ground_truth if isinstance(self._ground_truth, Mapping) else {}
        return float(fields["threshold_scale"][self._row]) if "threshold_scale" in fields else 1

    def compute_depths(self, max_depth: float) -> tuple[Any, Any]:
        """Return the true depths and the absolute depth errors, in meters."""
        if max_depth not in self._depths:
            focal_baseline, offset = map(float, self._ground_truth["camera"][self._row])
            predicted, expected = (
                (focal_baseline / (disparity + offset).clip(min=0)).clip(max=max_depth)
                for disparity in (self.predicted, self.expected)
            )
            self._depths[max_depth] = expected, np.abs(predicted - expected)
        return self._depths[max_depth]


_cache: WeakKeyDictionary[Outcome, list[ValidPixels]] = WeakKeyDictionary()


def get_valid_pixels(outcome: Outcome) -> list[ValidPixels]:
    if outcome not in _cache:
        pairs = enumerate(zip(outcome.output, get_true_disparity(outcome.truth), strict=True))
        _cache[outcome] = [ValidPixels(*pair, outcome.truth, row) for row, pair in pairs]
    return _cache[outcome]
