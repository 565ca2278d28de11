"""Fog and rain that depend on the scene's depth, and are consistent between the views."""

import math
from collections.abc import Mapping
from typing import Literal, get_args

import torch
from pydantic import PositiveFloat
from torch import Tensor

from harness import Batch, Corruptions, corruption
from harness_stereo.corruptions.rain_streaks import render_streaks
from harness_stereo.corruptions.sensor import check_pairs, to_linear, to_pixels
from harness_stereo.scene_depth import compute_view_depths, get_calibration

Condition = Literal["fog", "rain"]

VISIBILITIES = 600, 300, 150, 75, 40  # meters at which 5% of the contrast remains
RAIN_RATES = 10, 25, 50, 100, 200  # mm/h
AIRLIGHT = 0.8  # the pixel value of opaque fog, and of a raindrop


def weather() -> Corruptions:
    """The mean over depth-dependent weather conditions, at each of five severities."""
    return Corruptions()


@corruption(norms=["weather"], needs=["views"], names=get_args(Condition))
def depth_weather(
    batch: Batch, severity: int, *, name: Condition, focal_baseline: PositiveFloat | None = None
) -> Tensor:
    """Fog and rain, rendered from the ground truth's depth; both unless `name` selects one.

    Severities 1 to 5 are visibilities of 600, 300, 150, 75 and 40 m, and rain rates of 10, 25, 50,
    100 and 200 mm/h. `focal_baseline`, in pixels times meters, is for a dataset without a
    calibration; it is about 387 for KITTI.
    """
    check_pairs(batch.inputs)
    size = batch.inputs.shape[-2:]
    truth = batch.truth if isinstance(batch.truth, Mapping) else {"disparity": batch.truth}
    if focal_baseline:
        truth = {"camera": batch.inputs.new_tensor([[focal_baseline, 0]] * len(batch.ids)), **truth}
    depths = compute_view_depths(truth, size).to(batch.inputs)
    if name == "fog":
        optical_depths = depths * (math.log(20) / VISIBILITIES[severity - 1])
    else:
        rate = RAIN_RATES[severity - 1]
        extinction = 0.312e-3 * rate**0.67  # per meter
        calibration = get_calibration(truth).flatten(1).T
        optical_depths = depths * extinction + render_streaks(depths, calibration, rate)
    airlight = to_linear(batch.inputs.new_tensor(AIRLIGHT))
    transmission = optical_depths.neg().exp()[:, :, None]  # Koschmieder's law
    return to_pixels(torch.lerp(airlight, to_linear(batch.inputs), transmission))
