"""Checks of the ground truth, and of the sign and unit of a model's clean output."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from harness import BadInput, Dataset
from harness_stereo.disparity.ground_truth import get_true_disparity
from harness_stereo.nets.cost_volume import get_right_columns, sample_rows

_MAX_IGNORED_FRACTION = 0.01  # of negative values, which may be noise around zero
_PIXEL_COUNT, _MIN_PIXEL_COUNT = 4096, 32
_TOLERANCE = 0.1  # the relative error of an inlier
_MIN_INLIER_FRACTION = 0.6
_MIN_SCALE_ERROR = 1.5
_MIN_NEGATIVE_FRACTION = 0.9


def validate_output(output: Tensor, ground_truth: Any, dataset: Dataset) -> None:
    _validate_ground_truth(ground_truth, tuple(output.shape[1:]))
    step = output[0].numel() // _PIXEL_COUNT | 1
    maps = (item.flatten(1)[:, ::step] for item in (output, get_true_disparity(ground_truth)))
    for predicted, expected in zip(*(item.float().numpy(force=True) for item in maps), strict=True):
        is_counted = (expected != 0) & np.isfinite(predicted)
        if is_counted.sum() >= _MIN_PIXEL_COUNT:
            with np.errstate(all="ignore"):
                _validate_convention(predicted[is_counted], expected[is_counted], dataset)


def has_negative_disparities(values: Any) -> bool:
    """Whether an array's negative values are data. A single value, such as -1, marks invalid."""
    negative = values[values < 0]
    is_frequent = len(negative) > _MAX_IGNORED_FRACTION * np.count_nonzero(values)
    return bool(is_frequent and negative.min() != negative.max())


def _validate_ground_truth(ground_truth: Any, size: tuple[int, ...]) -> None:
    fields = ground_truth if isinstance(ground_truth, Mapping) else {"disparity": ground_truth}
    if "disparity" not in fields:
        raise BadInput(f"the ground truth has no key 'disparity', only {', '.join(fields)}")
    for name, description in {"disparity": "disparity", "valid": "mask 'valid'"}.items():
        maps = fields.get(name, fields["disparity"])
        actual = tuple(maps.shape[1:]) if isinstance(maps, Tensor) else type(maps).__name__
        if actual not in (size, (1, *size)):
            problem = f"must have the views' size {size}, not {actual}"
            raise BadInput(f"the ground-truth {description} {problem}")
    if any(len(torch.as_tensor(camera).flatten()) != 2 for camera in fields.get("camera", ())):
        raise BadInput("the ground truth's 'camera' must be (focal length times baseline, offset)")
    for values in fields["disparity"].float().nan_to_num(0, 0, 0).numpy(force=True):
        if values.min() >= 0 or not has_negative_disparities(values):
            continue
        if not (values > 0).any() and "valid" not in fields:
            raise BadInput("the ground-truth disparity is negative, as optical flow is; negate it")
        if "valid" not in fields:
            raise BadInput(
                "the ground-truth disparity has both signs; return a mapping with 'disparity' "
                "and a boolean mask 'valid' of the pixels to score"
            )


def _validate_convention(predicted: Any, expected: Any, dataset: Dataset) -> None:
    """Reject a frame only if a change of sign or unit explains it; a poor estimate passes."""
    scale = float(np.median(expected / predicted))
    if not 1 / _MIN_SCALE_ERROR < scale < _MIN_SCALE_ERROR and _fits(scale * predicted, expected):
        if scale > 0 or abs(np.log(-scale)) > np.log(_MIN_SCALE_ERROR):
            raise BadInput(_describe_scale_error(scale, dataset))
    elif _fits(np.median(expected * predicted) / predicted, expected):
        raise BadInput(
            "the model's output is inversely proportional to the true disparity; one of them is "
            "a depth, and both must be disparities in pixels"
        )
    # An untrained network's output may be negative too, but it is near zero.
    elif np.mean((predicted < -1) & (expected > 0)) < _MIN_NEGATIVE_FRACTION:
        return
    raise BadInput(
        f"the model's output has the wrong sign: its median is {np.median(predicted):.3g} px, and "
        f"the true disparity's is {np.median(expected):.3g} px. Optical flow is the negative "
        f"disparity; {_format_advice(-1)}"
    )


def _fits(predicted: Any, expected: Any) -> bool:
    """Whether most pixels are inliers, and twice as many as for a constant prediction."""

    def count_inliers(values: Any) -> int:
        return int(np.count_nonzero(np.abs(values - expected) < _TOLERANCE * np.abs(expected)))

    count = count_inliers(predicted)
    if count < _MIN_INLIER_FRACTION * len(expected):
        return False
    return count > 2 * max(map(count_inliers, np.quantile(expected, np.linspace(0.1, 0.9, 9))))


def _describe_scale_error(scale: float, dataset: Dataset) -> str:
    """The views decide which side is wrong: the true disparity warps one onto the other."""
    views, ground_truth = dataset.test.read(0)
    left, right = torch.as_tensor(views).float()[:, None]
    fields = ground_truth if isinstance(ground_truth, Mapping) else {"disparity": ground_truth}
    batch = {k: torch.as_tensor(fields[k])[None] for k in ("disparity", "valid") if k in fields}
    disparity = get_true_disparity(batch)[None]

    def compute_warp_error(factor: float) -> float:
        warped = sample_rows(right, get_right_columns(factor * disparity))[:, :, 0]
        return float((warped - left).abs().mean(1, keepdim=True)[disparity != 0].mean())

    if compute_warp_error(1 / scale) < compute_warp_error(1):
        return (
            f"the ground truth has the wrong scale: it is {scale:.3g} times the disparity that the "
            "model and the views agree on; check 'png_scale', 'depth_scale' and the calibration"
        )
    problem = "is negative and has the wrong scale" if scale < 0 else "has the wrong scale"
    return (
        f"the model's output {problem}: the true disparity, in pixels of the input, is "
        f"about {scale:.3g} times the output; {_format_advice(scale)}"
    )


def _format_advice(scale: float) -> str:
    if scale == -1:
        return "set 'interface: {output_scale: -1}' in its entry"
    return "set 'interface: {output_scale: ...}' in its entry to the exact factor"
