"""Stereo frames on which the error of a model is known exactly."""

import numpy as np
import torch
from torch import nn

from harness import Dataset, Sample, Split

FRAME_COUNT, GAIN, EPS = 80, 40, 0.01
IDS = [f"frame,{index:02}" for index in range(FRAME_COUNT)]
WEATHER = np.array(["day", "day", "day", "night"] * (FRAME_COUNT // 4))
ERRORS = np.random.default_rng(0).uniform(0.5, 1.5, FRAME_COUNT) + 3 * (WEATHER == "night")
FRAME_REQUIREMENTS = [
    {"metric": "epe", "model": "exact", "max": 2.5},
    {"metric": "epe", "model": "exact", "slice": {"weather": "night"}, "max": 2.5},
    {"metric": "epe", "model": "exact", "statistic": "max", "max": 4.3},
]


class Brightness(nn.Module):
    """Its disparity is proportional to the left view, so FGSM adds GAIN * eps to each error."""

    def __init__(self, offset=0.0):
        super().__init__()
        self.offset = offset

    def forward(self, left, right):
        return GAIN * left[:, 0] + 0 * right[:, 0] + self.offset


def create_frames():
    """The left half of each frame is 5 m away, and the right half 15 m."""
    disparity = torch.tensor([30.0, 10.0]).repeat_interleave(36).expand(12, -1)

    def read_sample(index):
        views = ((disparity + float(ERRORS[index])) / GAIN).expand(2, 3, -1, -1)
        return Sample(views, {"disparity": disparity, "camera": torch.tensor([150.0, 0])})

    split = Split(IDS, read_sample, tags={"weather": WEATHER.tolist()})
    return Dataset("disparity", split, is_public=True)


def run_frames(project, **sections):
    defaults = {
        "datasets": [{"use": create_frames, "label": "frames", "slice_by": "weather"}],
        "models": [
            {"use": Brightness(), "label": "exact"},
            {"use": Brightness(0.25), "label": "biased"},
        ],
        "attacks": [{"use": "fgsm", "eps": EPS}],
        "metrics": ["epe", {"use": "depth-error", "ranges": [0, 10, 20]}],
    }
    return project.run(**defaults | sections)
