"""Disparity metrics over the valid pixels: those that have ground truth.

Pooled metrics record (mean, pixel count) for each frame, so that frames are weighted by count.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from harness import BadInput, Dataset, Metric, Outcome, Unsuitable
from harness_stereo.disparity.task import TASK
from harness_stereo.disparity.valid_pixels import ValidPixels, get_valid_pixels

PerPixel = Callable[[ValidPixels], Any]
"""Returns a value for each valid pixel of a frame."""


def epe() -> Metric:
    """End-point error: each frame's mean absolute disparity error, averaged over the frames."""
    return _average_frames(lambda pixels: pixels.error, unit="px", better="lower")


def disparity_bias() -> Metric:
    """Each frame's mean signed error, averaged over the frames. Positive means too near."""
    return _average_frames(lambda pixels: pixels.predicted - pixels.expected, unit="px")


def bad_1() -> Metric:
    """Each frame's fraction of pixels with an error above 1 px, averaged over the frames."""
    return _create_bad_pixel_metric(1)


def bad_2() -> Metric:
    """Each frame's fraction of pixels with an error above 2 px, averaged over the frames."""
    return _create_bad_pixel_metric(2)


def bad_3() -> Metric:
    """Each frame's fraction of pixels with an error above 3 px, averaged over the frames.

    This is the main metric of KITTI 2012.
    """
    return _create_bad_pixel_metric(3)


def _create_bad_pixel_metric(threshold: int) -> Metric:
    def is_bad(pixels: ValidPixels) -> Any:
        return pixels.error > threshold * pixels.threshold_scale

    return _average_frames(is_bad, better="lower", worst=1)


def d1(dataset: Dataset) -> Metric:
    """The fraction of all frames' pixels with an error above both 3 px and 5%, as in KITTI 2015.

    A dataset with object maps also gets `d1-fg` and `d1-bg`, for foreground and background.
    """

    def is_outlier(pixels: ValidPixels) -> Any:
        return (pixels.error > 3) & (pixels.error > 0.05 * np.abs(pixels.expected))

    total = _pool_frames(is_outlier, worst=1)
    if not _has_field(dataset, "foreground"):
        return total
    foreground = _pool_frames(lambda p: is_outlier(p).compress(p.is_foreground), worst=1)
    background = _pool_frames(lambda p: is_outlier(p).compress(~p.is_foreground), worst=1)
    return replace(total, parts={"fg": foreground, "bg": background})


def depth_error(
    dataset: Dataset,
    *,
    ranges: Sequence[NonNegativeFloat] = (0, 10, 20, 40, 80),
    farthest: PositiveFloat = 200,
) -> Metric:
    """The mean absolute depth error in meters over all frames' pixels, in total and by range.

    `ranges` are the bin edges, in meters of true depth; pixels outside them are ignored. Predicted
    depths are clipped at `farthest`, since zero disparity is infinite depth.
    """
    if len(ranges) < 2 or any(a >= b for a, b in itertools.pairwise([*ranges, farthest])):
        raise BadInput("'ranges' must be two or more increasing depths, all below 'farthest'")
    if not _has_field(dataset, "camera"):
        raise Unsuitable("depth requires a camera calibration, which this dataset does not have")

    def create_part(near: float, far: float) -> Metric:
        def select_errors(pixels: ValidPixels) -> Any:
            depth, error = pixels.compute_depths(farthest)
            return error.compress((depth > near) & (depth <= far))

        return _pool_frames(select_errors, unit="m")

    parts = {f"{a:g}-{b:g}m": create_part(a, b) for a, b in itertools.pairwise(ranges)}
    return replace(create_part(ranges[0], ranges[-1]), parts=parts if len(parts) > 1 else {})


def compute_pooled_mean(rows: Any) -> float:
    """Return the count-weighted mean of (N, 2) rows of (mean, count)."""
    return np.nansum(rows[:, 0] * rows[:, 1]) / np.nansum(rows[:, 1])


def _has_field(dataset: Dataset, name: str) -> bool:
    ground_truth = dataset.test.read(0).truth
    return isinstance(ground_truth, Mapping) and name in ground_truth


def _average_frames(values: PerPixel, **traits: Any) -> Metric:
    return Metric(measure=lambda batch: _measure_frames(values, batch)[:, 0], task=TASK, **traits)


def _pool_frames(values: PerPixel, **traits: Any) -> Metric:
    measure = partial(_measure_frames, values)
    return Metric(measure=measure, reduce=compute_pooled_mean, better="lower", task=TASK, **traits)


def _measure_frames(values: PerPixel, outcome: Outcome) -> Tensor:
    """Return (N, 2) rows of (mean, count), which are NaN for a frame without values."""
    with np.errstate(all="ignore"):  # the evaluator handles non-finite outputs
        rows = [_get_mean_and_count(values(pixels)) for pixels in get_valid_pixels(outcome)]
    return torch.from_numpy(np.array(rows, float))


def _get_mean_and_count(values: Any) -> tuple[float, float]:
    total = np.count_nonzero(values) if values.dtype == bool else values.sum()
    return (total / len(values), len(values)) if len(values) else (np.nan, np.nan)
