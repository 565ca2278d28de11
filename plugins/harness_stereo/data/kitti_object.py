"""KITTI's 3D object benchmark. Only its `training` directory has labels."""

import hashlib
from pathlib import Path

import numpy as np

from harness import BadInput, Dataset, Sample, Split
from harness_stereo.data.calibration import read_kitti_matrices
from harness_stereo.data.pair_io import read_views
from harness_stereo.data.splits import split_names
from harness_stereo.detection.objects import read_objects
from harness_stereo.detection.task import TASK, create_ground_truth
from harness_stereo.file_lists import create_layout_error, list_files
from harness_stereo.scene_lists import SceneIndex, Scenes
from harness_stereo.training_data import SceneDataset

_SUFFIXES = {"image_2": ".png", "image_3": ".png", "calib": ".txt", "label_2": ".txt"}
# The SHA-256 of the standard split's sorted frame names, joined by spaces.
_TRAIN_DIGEST = "07b18310e543d30686593f7e81e16467cd9d82441e43076cb94c7b36387a0e08"
_VALIDATION_DIGEST = "8d4fe611fc45fac1219529b1a2c37979df1d008952c72789622e4e93c0adcfc3"
_LIST_PATTERNS = "train.txt", "val.txt", "*/train.txt", "*/val.txt"


def kitti_object(*, root: Path, test_scenes: Scenes = None, train_scenes: Scenes = None) -> Dataset:
    """KITTI 3D object detection. The standard split's two list files are a separate download."""
    directory = root / "training" if (root / "training").is_dir() else root
    for name in _SUFFIXES:
        if not (directory / name).is_dir():
            raise create_layout_error(directory, f"the directory {name}")
    if not (left_paths := list_files(directory / "image_2", {".png"})):
        raise create_layout_error(directory / "image_2", "images named like 000000.png")
    files = {
        name: {path.stem: path for path in list_files(directory / name, {suffix})}
        for name, suffix in _SUFFIXES.items()
    }

    def create_split(frames: list[str]) -> Split:
        for frame in frames:
            for name, suffix in _SUFFIXES.items():
                if frame not in files[name]:
                    raise BadInput(f"{directory / name / frame}{suffix} is missing")
        paths = [[files[name][frame] for name in _SUFFIXES] for frame in frames]
        all_paths = [path for frame_paths in paths for path in frame_paths]
        return Split(frames, lambda n: _read_sample(*paths[n]), all_paths, is_thread_safe=True)

    index = SceneIndex([left.stem for left in left_paths])
    test, train = split_names(index, test_scenes, train_scenes)
    return SceneDataset(
        TASK,
        create_split(test),
        (lambda: create_split(train)) if train else None,
        index=index,
        benchmark="kitti-object",
        held_out=_find_validation_frames(directory, index, [test, train]),
    )


def _find_validation_frames(
    directory: Path, index: SceneIndex, splits: list[list[str]]
) -> frozenset[str]:
    """Return the frames outside the standard train split, or none if no list of it is found.

    The split follows no formula, so it is recognized among `splits` and the nearby list files.
    """
    root = directory.parent if directory.name == "training" else directory
    paths = [path for pattern in _LIST_PATTERNS for path in root.glob(pattern)]
    for frames in (*splits, *(path.read_text("utf-8-sig", "replace").split() for path in paths)):
        digest = hashlib.sha256(" ".join(sorted(frames)).encode()).hexdigest()
        if digest == _VALIDATION_DIGEST:
            return frozenset(frames)
        if digest == _TRAIN_DIGEST:
            return frozenset(index.names) - set(frames)
    return frozenset()


def _read_sample(left: Path, right: Path, calibration: Path, labels: Path) -> Sample:
    cameras = np.reshape(read_kitti_matrices(calibration, "P2", "P3"), (2, 3, 4))
    objects = read_objects(labels, scored=False)
    return Sample(read_views(left, right), create_ground_truth(objects, cameras))
