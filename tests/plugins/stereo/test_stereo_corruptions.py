"""Depth-dependent weather and rig faults, against their physical definitions."""

import math

import numpy as np
import pytest
import torch
from scipy import ndimage

from harness import BadInput, testing
from harness_stereo.corruptions.rain_streaks import render_streaks
from harness_stereo.corruptions.rig import rig_faults
from harness_stereo.corruptions.weather import depth_weather
from support.corruptions import call_corruption

FOCAL_BASELINE = 120
STREET = {"use": "street-scenes", "scale": 0.05, "test": 4, "train": 1}


def create_pairs(count=2):
    return torch.randint(256, (count, 2, 3, 24, 40)) / 255


def create_truth(disparity):
    return {
        "disparity": disparity,
        "camera": torch.tensor([[FOCAL_BASELINE, 0.0]] * len(disparity)),
    }


@pytest.mark.parametrize(("severity", "visibility"), [(4, 75), (5, 40)])
def test_fog_leaves_five_percent_of_the_contrast_at_the_visibility(severity, visibility):
    inputs = torch.zeros(1, 2, 1, 4, 16)
    inputs[..., :2, :] = 1
    truth = create_truth(torch.full((1, 4, 16), FOCAL_BASELINE / visibility))
    light = call_corruption(depth_weather, inputs, severity, truth, name="fog") ** 2.2
    assert (light[..., 0, :] - light[..., 3, :]).numpy() == pytest.approx(0.05, abs=0.006)


def test_fog_gives_a_scene_point_the_same_value_in_both_views():
    disparity = torch.full((1, 24, 40), 2.0)
    disparity[..., 20:30] = 8
    inputs = torch.full((1, 2, 3, 24, 40), 0.2)
    left, right = call_corruption(depth_weather, inputs, 3, create_truth(disparity), name="fog")[0]
    assert left[..., 20:30].equal(right[..., 12:22]) and left[..., 32:].equal(right[..., 30:38])
    assert left[..., 20:30].max() < left[..., 32:].min()


@pytest.mark.parametrize("rate", [10, 100])
def test_streaks_cover_the_cross_section_of_marshall_and_palmers_drops(rate):
    diameters = np.linspace(1, 12, 5000)
    densities = 8000 * np.exp(-4.1 * rate**-0.21 * diameters)
    per_meter = np.trapezoid(densities * math.pi / 4 * (diameters / 1000) ** 2, diameters)
    for depth, path_length in (50, 4.7), (2.3, 2):  # a wall hides the drops behind it
        depths = torch.full((4, 2, 60, 160), float(depth))
        coverage = render_streaks(depths, torch.tensor([[50.0, 0]]), rate)
        assert coverage.mean((0, 2, 3)).numpy() == pytest.approx(per_meter * path_length, rel=0.15)


def test_both_views_see_the_same_drops_at_their_disparities():
    depths = torch.full((1, 2, 60, 160), 50.0)
    left, right = render_streaks(depths, torch.tensor([[0.0, -7]]), 50)[0]
    assert left[:, 7:].allclose(right[:, :-7], atol=1e-5)
    left, right = render_streaks(depths, torch.tensor([[50.0, 0]]), 50)[0]
    assert not left.allclose(right, atol=1e-3)
    assert (
        np.corrcoef(left.sum(1), right.sum(1))[0, 1] > np.corrcoef(left.sum(0), right.sum(0))[0, 1]
    )


def test_misalignment_shifts_only_the_right_view_up_or_down():
    inputs = create_pairs(16)
    result = call_corruption(rig_faults, inputs, 4, name="vertical_misalignment")
    assert result[:, 0].equal(inputs[:, 0])
    shifts = {
        next(
            s
            for s in (-5, 5)
            if np.array_equal(new, ndimage.shift(old, (0, s, 0), None, 0, "nearest"))
        )
        for new, old in zip(result[:, 1].numpy(), inputs[:, 1].numpy(), strict=True)
    }
    assert shifts == {-5, 5}


def test_one_stop_halves_or_doubles_the_light():
    result = call_corruption(
        rig_faults, torch.full((16, 2, 1, 2, 2), 0.6), 2, name="exposure_mismatch"
    )
    ratios = ((result[:, 1] / result[:, 0]) ** 2.2).unique()
    assert ratios.tolist() == pytest.approx([0.5, 2], rel=0.01)


def test_camera_blur_is_scipys_gaussian():
    inputs = create_pairs()
    result = call_corruption(rig_faults, inputs, 5, name="camera_blur")
    expected = ndimage.gaussian_filter(inputs[:, 1].numpy(), (0, 0, 6, 6), mode="nearest")
    np.testing.assert_allclose(result[:, 1], expected, atol=0.51 / 255)


def test_one_view_is_rejected():
    with pytest.raises(BadInput, match="remove 'views'"):
        call_corruption(rig_faults, create_pairs()[:, :1], 1, name="camera_blur")


class ConstantModel(torch.nn.Module):
    def forward(self, left, right, cameras=None, objects=None):
        if cameras is None:
            return left.mean(1) + 1
        shapes = {
            "boxes": (4,),
            "dimensions": (3,),
            "locations": (3,),
            "rotations": (),
            "scores": (),
        }
        detections = {name: torch.zeros(0, *shape) for name, shape in shapes.items()}
        return [detections] * len(left) if objects is None else left.mean((1, 2, 3))


@pytest.mark.parametrize(
    ("use", "task"),
    [("weather", "disparity"), ("weather", "detection3d"), ("rig-faults", "disparity")],
)
def test_each_set_conforms(use, task):
    dataset = STREET | {"task": task}
    testing.check_corruption({"use": use, "eps": 2}, dataset=dataset, model=ConstantModel())


def test_weather_needs_a_calibration_or_the_option():
    inputs = create_pairs()
    disparity = torch.full((len(inputs), *inputs.shape[-2:]), 4.0)
    with pytest.raises(BadInput, match="focal_baseline"):
        call_corruption(depth_weather, inputs, 5, disparity, name="fog")
    options = {"name": "fog", "focal_baseline": FOCAL_BASELINE}
    expected = call_corruption(depth_weather, inputs, 5, create_truth(disparity), name="fog")
    assert call_corruption(depth_weather, inputs, 5, disparity, **options).equal(expected)
