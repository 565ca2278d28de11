"""A model's output with the wrong sign or unit is rejected, and a merely poor one is not."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from harness import BadInput, Dataset, Sample, Split
from harness_stereo.data.synthetic_street import street
from harness_stereo.disparity.task import disparity

VIEWS, GROUND_TRUTH = street(scale=0.125, test=1).test.read(0)
EXPECTED = GROUND_TRUTH["disparity"][None]
NOISE = torch.randn(EXPECTED.shape, generator=torch.Generator().manual_seed(0))
ESTIMATE = EXPECTED * (1 + 0.05 * NOISE)


def validate_output(output, expected=EXPECTED):
    dataset = Dataset("disparity", Split(["a"], lambda _: Sample(VIEWS, expected[0])))
    disparity().check(output, expected, dataset)


def test_negative_output_stops_the_run(project):
    class Flow(nn.Module):
        def forward(self, left, right):
            return -1 - 30 * left[:, 0]

    with pytest.raises(BadInput, match=r"wrong sign.*negative"):
        project.run(datasets=[{"use": "street-scenes", "test": 1, "scale": 0.1}], models=[Flow()])


@pytest.mark.parametrize(
    ("output", "message"),
    [
        (-ESTIMATE, "wrong sign"),
        (ESTIMATE / 4, r"output has the wrong scale.* about (4|3\.9\d|4\.0\d) times"),
        (-ESTIMATE / 155, r"negative and has the wrong scale.* about -15\d times"),
        (48 / ESTIMATE, "one of them is a depth"),
    ],
)
def test_error_names_the_convention(output, message):
    with pytest.raises(BadInput, match=message):
        validate_output(output)


@given(st.floats(1.6, 1000), st.sampled_from([-1, 1]))
def test_views_decide_which_side_has_the_wrong_scale(factor, exponent):
    with pytest.raises(BadInput, match="the model's output has the wrong scale"):
        validate_output(ESTIMATE * factor**exponent)
    with pytest.raises(BadInput, match="the ground truth has the wrong scale"):
        validate_output(ESTIMATE, EXPECTED * factor**exponent)


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        (ESTIMATE / 1.3, EXPECTED),
        (0.1 * NOISE - 0.5, EXPECTED),  # an untrained network
        (100 * NOISE.abs(), EXPECTED),
        (0 * NOISE, EXPECTED),
        (NOISE * torch.nan, EXPECTED),
        (ESTIMATE + 20, EXPECTED),
        (30 + 0 * NOISE, 10 + 0.1 * NOISE),  # a wrong match on a wall
    ],
)
def test_poor_estimate_is_accepted(output, expected):
    assert validate_output(output, expected) is None


def test_negative_ground_truth_counts_only_with_a_mask():
    task, signed = disparity(), EXPECTED - 3
    with pytest.raises(BadInput, match=r"both signs.*'valid'"):
        validate_output(signed, signed)
    is_valid = (EXPECTED > 0) & (NOISE > 0)
    ground_truth = {"disparity": signed, "valid": is_valid}
    task.check(signed, ground_truth, None)
    loss = task.loss(0 * signed, ground_truth)
    assert float(loss) == pytest.approx(float(signed[is_valid].abs().mean()))
