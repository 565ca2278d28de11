"""The road ahead in KITTI 2015: a window on which RAFT can be attacked on a CPU."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from harness import Dataset, Sample, Split
from harness_stereo.data.kitti import kitti2015

WINDOW = ..., slice(152, 312), slice(300, 940)
CAMERA = torch.tensor([721.5 * 0.537, 0])  # nominal: focal length times baseline, and offset


def crop_split(split: Split) -> Split:
    def read_crop(index):
        views, truth = split.read(index)
        disparity = truth["disparity"] if isinstance(truth, dict) else truth
        return Sample(views[WINDOW], {"disparity": disparity[WINDOW], "camera": CAMERA})

    return replace(split, read=read_crop)


def kitti_road(*, root: Path, test: Sequence[int], train: Sequence[int]) -> Dataset:
    """`test` and `train` are the first and last scene number of each split."""
    splits = (
        kitti2015(root=root, test_scenes=[f"{n:06}" for n in range(first, last + 1)]).test
        for first, last in (test, train)
    )
    test_split, train_split = map(crop_split, splits)
    return Dataset("disparity", test_split, lambda: train_split, remark="160 x 640 window")
