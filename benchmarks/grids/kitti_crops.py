"""Small crops of KITTI 2015, on which long attacks are affordable on a CPU."""

from collections.abc import Sequence
from pathlib import Path

from harness import Dataset, Sample, Split
from harness_stereo.data.kitti import kitti2015

WINDOW = ..., slice(200, 328), slice(384, 896)


def kitti_crops(*, root: Path, scene_numbers: Sequence[int] = (13, 14, 15, 16)) -> Dataset:
    scenes = [f"{number:06}" for number in scene_numbers]
    frames = kitti2015(root=root, truth="noc", test_scenes=scenes).test

    def read_crop(index):
        views, truth = frames.read(index)
        disparity = truth["disparity"] if isinstance(truth, dict) else truth
        return Sample(views[WINDOW], disparity[WINDOW])

    return Dataset("disparity", Split(frames.ids, read_crop))
