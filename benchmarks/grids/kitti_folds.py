"""Cross-validation on the first 20 scenes of KITTI 2015, at a size that a CPU can afford.

Training samples are small random windows, so that an epoch is a number of updates. A test sample is
the left half of an odd scene or the right half of an even one. Only the bottom 256 rows are used,
which hold 99.97% of the ground truth.
"""

from functools import cache
from pathlib import Path

import numpy as np
import torch
from constant_disparity import create_constant
from safetensors.torch import load_file
from torchvision.models.optical_flow import raft_small

from harness import Dataset, Sample, Split
from harness_stereo.data.kitti import kitti2015
from harness_stereo.data.kitti_object import kitti_object
from harness_stereo.data.synthetic_street import street

SCENES = [f"{number:06}" for number in range(1, 21)]
FOLD_SIZE = 10  # consecutive scenes, since neighbors can be from one drive
HEIGHT, TEST_WIDTH = 256, 624
WINDOW_HEIGHT, WINDOW_WIDTH = 128, 320
WINDOW_COUNT, RENDERED_SCENE_COUNT = 500, 20
MAX_INCONSISTENCY = 1  # pixels between the left and the right view's disparity


def fold(*, root: Path, index: int, rendered: float = 0):
    """Tests on the scenes of fold `index`. `rendered` is the fraction of synthetic windows."""
    test_scenes, train_scenes = split_scenes(index)
    frames = read_frames(root, test_scenes)

    def read_half(position):
        left = (frames[position].truth.shape[1] - TEST_WIDTH) * (position % 2)
        return crop_frame(frames[position], 0, left, HEIGHT, TEST_WIDTH)

    test = Split(test_scenes, read_half)
    return Dataset("disparity", test, lambda: sample_windows(root, train_scenes, rendered))


def validation(*, root: Path, rendered: float = 0):
    """Trains as fold 0 does, and tests on five other real scenes, model-labelled by RAFT."""
    frames = kitti_object(root=root / "kitti_object").test
    test = Split(frames.ids, label_frames(root).__getitem__)
    train_scenes = split_scenes(0)[1]
    return Dataset(
        "disparity",
        test,
        lambda: sample_windows(root, train_scenes, rendered),
        remark="model-labelled",
    )


def constant(*, root: Path, index: int):
    """Ignores the images, and predicts each row's median disparity in the training scenes."""
    frames = read_frames(root, split_scenes(index)[1])
    return create_constant([disparity for _, disparity in frames])


def split_scenes(index):
    test_scenes = SCENES[index * FOLD_SIZE :][:FOLD_SIZE]
    return test_scenes, [scene for scene in SCENES if scene not in test_scenes]


def read_frames(root, scenes):
    return read_bottom_rows(
        kitti2015(root=root / "kitti2015", truth="noc", test_scenes=scenes).test
    )


def read_bottom_rows(split):
    frames = []
    for views, truth in map(split.read, range(len(split.ids))):
        maps = views, truth["disparity"] if isinstance(truth, dict) else truth
        frames.append(Sample(*(torch.as_tensor(m)[..., -HEIGHT:, :] for m in maps)))
    return frames


def crop_frame(frame, top, left, height, width):
    """A pixel whose match is outside the crop becomes invalid, as an occluded one is."""
    views, disparity = (maps[..., top : top + height, left : left + width] for maps in frame)
    return Sample(views, disparity.where(disparity <= torch.arange(width), 0))


def sample_windows(root, scenes, rendered):
    real_frames = read_frames(root, scenes)

    def read_window(index):
        rng = np.random.default_rng(index)
        frames = render_frames() if rng.random() < rendered else real_frames
        frame = frames[rng.integers(len(frames))]
        top = rng.integers(HEIGHT - WINDOW_HEIGHT + 1)
        left = rng.integers(frame.truth.shape[1] - WINDOW_WIDTH + 1)
        return crop_frame(frame, top, left, WINDOW_HEIGHT, WINDOW_WIDTH)

    return Split([f"window-{index}" for index in range(WINDOW_COUNT)], read_window)


@cache
def render_frames():
    return read_bottom_rows(street(scale=1, test=RENDERED_SCENE_COUNT).test)


@cache
@torch.no_grad()
def label_frames(root):
    """Keep RAFT-small's disparity where the two views' estimates agree."""
    network, split = raft_small().eval(), kitti_object(root=root / "kitti_object").test
    network.load_state_dict(load_file(root / "weights/raft_small.safetensors"))
    frames = []
    for index in range(len(split.ids)):
        views = torch.as_tensor(split.read(index).inputs)[..., -HEIGHT:, :1216]
        pixels = views / 127.5 - 1
        leftward, rightward = network(pixels, pixels.flip(0))[-1][:, 0]
        columns = (torch.arange(views.shape[-1]) + leftward).round().long()
        inconsistency = (leftward + rightward.gather(1, columns.clamp(0, 1215))).abs()
        is_valid = (columns >= 0) & (inconsistency < MAX_INCONSISTENCY)
        frames.append(Sample(views, (-leftward).where(is_valid, 0)))
    return frames
