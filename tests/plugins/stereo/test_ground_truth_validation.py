import pytest
import torch
from torch import nn

from harness import BadInput, Dataset, Sample, Split
from support.helpers import get_value

VIEWS, DISPARITY = torch.rand(2, 3, 8, 16), torch.linspace(9, 11, 128).view(8, 16)


class ConstantDisparity(nn.Module):
    def forward(self, left, right):
        return 10 + 0 * left[:, 0]


def run_sample(project, ground_truth, views=VIEWS, metric="epe"):
    dataset = Dataset("disparity", Split(["a"], lambda _: Sample(views, ground_truth)))
    return project.run(datasets=[lambda: dataset], models=[ConstantDisparity()], metrics=[metric])


@pytest.mark.parametrize(
    ("ground_truth", "views", "message"),
    [
        (-DISPARITY, VIEWS, "negate it"),
        ({"disp": DISPARITY}, VIEWS, "no key 'disparity', only disp"),
        ({"disparity": DISPARITY, "camera": (1, 2, 3)}, VIEWS, "'camera' must be"),
        (DISPARITY, VIEWS.movedim(1, -1), r"\(2, C, H, W\), not \(2, 8, 16, 3\)"),
    ],
)
def test_malformed_sample_is_rejected_with_its_cause(project, ground_truth, views, message):
    with pytest.raises(BadInput, match=message):
        run_sample(project, ground_truth, views)


def test_frame_with_only_an_invalid_marker_is_accepted(project):
    assert run_sample(project, torch.full((8, 16), -1.0))["n"].tolist() == [0]


@pytest.mark.parametrize("create_pair", [tuple, list, torch.tensor])
def test_camera_may_be_any_pair(project, create_pair):
    ground_truth = {"disparity": DISPARITY, "camera": create_pair([100.0, 0.0])}
    rows = run_sample(project, ground_truth, metric="depth-error")
    assert get_value(rows, "depth-error") == pytest.approx((100 / DISPARITY - 10).abs().mean())
