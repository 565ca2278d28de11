"""KITTI's two stereo benchmarks. Only their `training` directories have ground truth."""

from pathlib import Path
from typing import NamedTuple

from harness import BadInput, Dataset
from harness_stereo.data.calibration import read_kitti_camera
from harness_stereo.data.pair_io import DATASET_NOTES, Coverage, Pair
from harness_stereo.data.splits import split_pairs
from harness_stereo.file_lists import create_layout_error, list_files
from harness_stereo.scene_lists import Scenes

_MAX_DEPTH = 3


class _Layout(NamedTuple):
    benchmark: str
    left: str
    right: str
    disparities: dict[Coverage, str]
    calibration: str
    matrix_keys: tuple[str, str]


_2015 = _Layout(
    "kitti2015",
    "image_2",
    "image_3",
    {"occ": "disp_occ_0", "noc": "disp_noc_0"},
    "calib_cam_to_cam",
    ("P_rect_02", "P_rect_03"),
)
_2012 = _Layout(
    "kitti2012",
    "colored_0",
    "colored_1",
    {"occ": "disp_occ", "noc": "disp_noc"},
    "calib",
    ("P2", "P3"),
)


def kitti2015(
    *,
    root: Path,
    truth: Coverage | None = None,
    test_scenes: Scenes = None,
    train_scenes: Scenes = None,
) -> Dataset:
    """KITTI stereo 2015. `truth` is `occ` (all pixels, if available) or `noc` (non-occluded)."""
    return _load_dataset(_2015, root, truth, test_scenes, train_scenes)


def kitti2012(
    *,
    root: Path,
    truth: Coverage | None = None,
    test_scenes: Scenes = None,
    train_scenes: Scenes = None,
) -> Dataset:
    """KITTI stereo 2012. `truth` is `occ` (all pixels, if available) or `noc` (non-occluded)."""
    return _load_dataset(_2012, root, truth, test_scenes, train_scenes)


def _load_dataset(
    layout: _Layout, root: Path, coverage: Coverage | None, test: Scenes, train: Scenes
) -> Dataset:
    directory = _find_directory(layout, root)
    if not (directory / layout.left).is_dir():
        raise create_layout_error(directory, f"the left views in {layout.left}")
    available = [kind for kind, name in layout.disparities.items() if (directory / name).is_dir()]
    if not available:
        names = " or ".join(layout.disparities.values())
        raise create_layout_error(directory, f"the ground truth in {names}")
    if (coverage := coverage or available[0]) not in available:
        missing = directory / layout.disparities[coverage]
        raise BadInput(f"{missing} is missing; this dataset has only 'truth: {available[0]}'")
    images = list_files(directory / layout.left, {".png"})
    if not (left_paths := [path for path in images if path.stem.endswith("_10")]):
        raise create_layout_error(directory / layout.left, "images named like 000000_10.png")
    pairs = [_create_pair(layout, directory, left, coverage) for left in left_paths]
    # KITTI's `testing` directory has other scenes with the same file names.
    keys = {f"{d}/{layout.left}/{p.left.stem}": p.name for d in ("training", "") for p in pairs}
    note = DATASET_NOTES[coverage]
    return split_pairs(pairs, test, train, note, benchmark=layout.benchmark, left_paths=keys)


def _find_directory(layout: _Layout, root: Path) -> Path:
    """Find `training`, which in AANet's layout is KITTI/kitti_2015/data_scene_flow/training."""
    if (root / layout.left).is_dir() and not (root / "training").is_dir():
        return root
    for depth in range(_MAX_DEPTH + 1):
        matches = [
            directory
            for directory in sorted(root.glob("[!._]*/" * depth + "training"))
            if any((directory / name).is_dir() for name in layout.disparities.values())
        ]
        if len(matches) > 1:
            raise BadInput(f"{root} contains {matches[0]} and {matches[1]}; set 'root' to one")
        if matches:
            return matches[0]
    return root / "training" if (root / "training").is_dir() else root


def _create_pair(layout: _Layout, directory: Path, left: Path, coverage: Coverage) -> Pair:
    name, object_maps = left.stem.removesuffix("_10"), directory / "obj_map"
    calibration = directory / layout.calibration / f"{name}.txt"
    is_calibrated = calibration.parent.is_dir()
    return Pair(
        name,
        left,
        directory / layout.right / left.name,
        directory / layout.disparities[coverage] / left.name,
        foreground=object_maps / left.name if object_maps.is_dir() else None,
        camera=read_kitti_camera(calibration, *layout.matrix_keys) if is_calibrated else None,
        calibration=calibration if is_calibrated else None,
    )
