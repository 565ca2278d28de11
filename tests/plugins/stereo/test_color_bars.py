"""A map's values can be read from its color bar."""

import pytest
import torch

from harness_stereo.disparity.visualization import render_panels


@pytest.mark.parametrize(("size", "low"), [((6, 8), 0), ((375, 1242), -8)])
def test_a_pixel_has_the_color_of_its_value_on_the_bar(size, low):
    expected = torch.full(size, 12.0)
    expected[0, 0], expected[-1, :2] = 40, torch.tensor([0, low])
    panels = render_panels(expected + 5, expected)
    limits = {"true disparity": (12, low, 40), "disparity": (17, low, 40)}
    for name, (value, start, end) in (limits | {"error up to 20 px": (5, 0, 20)}).items():
        panel = panels[name]
        bar, color = panel[:, -35], panel[:, 60, 320]
        position = (bar - color[:, None]).norm(dim=0).argmin() / (panel.shape[2] - 1)
        assert start + (end - start) * position == pytest.approx(value, abs=0.1)
        assert panel.shape[2] == 640 and panel[:, -24:].min() == 0  # the labels
