"""Middlebury and ETH3D, which share a layout: one directory for each scene."""

from dataclasses import replace
from pathlib import Path
from typing import Literal, get_args

from harness import BadInput, Dataset
from harness_stereo.data.calibration import read_middlebury_camera
from harness_stereo.data.pair_io import DATASET_NOTES, Coverage, Pair
from harness_stereo.data.splits import split_pairs
from harness_stereo.file_lists import create_layout_error
from harness_stereo.scene_lists import Scenes

Resolution = Literal["full", "half", "quarter"]
_SCALES = {"full": 1, "half": 0.5, "quarter": 0.25}
_RESOLUTIONS: dict[str, Resolution] = {
    f"training{name[0].upper()}": name for name in get_args(Resolution)
}


def middlebury(
    *,
    root: Path,
    truth: Coverage = "occ",
    test_scenes: Scenes = None,
    train_scenes: Scenes = None,
    resolution: Resolution | None = None,
    scale_thresholds: bool = True,
) -> Dataset:
    """Middlebury 2014. `root` contains the scenes, or trainingQ, trainingH or trainingF.

    As in the benchmark, the thresholds of `bad-N` are in pixels at full resolution, unless
    `scale_thresholds` is false. The default `resolution` follows from the directory's name.
    """
    directories = sorted(root.glob("training[QHF]")) or [root]
    named = [
        (path, _RESOLUTIONS.get(path.name, _RESOLUTIONS.get(path.resolve().name)))
        for path in directories
    ]
    matches = [
        (path, size) for path, size in named if not (resolution and size) or size == resolution
    ]
    if len(matches) != 1:
        sizes = ", ".join(str(size) for _, size in named)
        problem = "several resolutions" if matches else f"no {resolution} resolution"
        raise BadInput(f"{root} has {problem}; set 'resolution' to one of: {sizes}")
    directory, resolution = matches[0][0], resolution or matches[0][1]
    scale = _SCALES[resolution] if resolution and scale_thresholds else 1
    pairs = [replace(p, threshold_scale=scale) for p in _list_pairs(directory, directory, truth)]
    size_note = f"{resolution} size, " if resolution else ""
    unit = "full-size" if resolution and scale_thresholds else "image"
    notes = DATASET_NOTES[truth], f"{size_note}bad-N in {unit} pixels" * (resolution != "full")
    return _split_scenes(pairs, test_scenes, train_scenes, ", ".join(filter(None, notes)))


def eth3d(
    *, root: Path, truth: Coverage = "occ", test_scenes: Scenes = None, train_scenes: Scenes = None
) -> Dataset:
    """ETH3D two-view. `root` contains the scenes, or two_view_training and two_view_training_gt."""
    views = root / "two_view_training" if (root / "two_view_training").is_dir() else root
    sibling = views.absolute().with_name("two_view_training_gt")
    # A sibling of `root` may belong to another dataset, so the scenes' own files take precedence.
    has_ground_truth = views == root and any(views.glob("[!.]*/disp0*.pfm"))
    disparities = sibling if sibling.is_dir() and not has_ground_truth else views
    pairs = _list_pairs(views, disparities, truth)
    return _split_scenes(pairs, test_scenes, train_scenes, DATASET_NOTES[truth])


def _split_scenes(pairs: list[Pair], test: Scenes, train: Scenes, note: str) -> Dataset:
    left_paths = {f"{pair.name}/im0": pair.name for pair in pairs}
    return split_pairs(pairs, test, train, note, left_paths=left_paths)


def _list_pairs(view_root: Path, disparity_root: Path, coverage: Coverage) -> list[Pair]:
    scenes = sorted({path.parent for path in view_root.glob("[!.]*/im[01].png")})
    if not scenes:
        raise create_layout_error(view_root, "a directory for each scene, with im0.png and im1.png")
    is_calibrated = any((scene / "calib.txt").is_file() for scene in scenes)
    return [_create_pair(s, disparity_root / s.name, coverage, is_calibrated) for s in scenes]


def _create_pair(scene: Path, gt_directory: Path, coverage: Coverage, is_calibrated: bool) -> Pair:
    # The ground truth is named disp0GT in the evaluation SDK and disp0 in the full dataset.
    sdk_path, full_path = gt_directory / "disp0GT.pfm", gt_directory / "disp0.pfm"
    return Pair(
        scene.name,
        scene / "im0.png",
        scene / "im1.png",
        full_path if full_path.is_file() and not sdk_path.is_file() else sdk_path,
        visible=gt_directory / "mask0nocc.png" if coverage == "noc" else None,
        camera=read_middlebury_camera(scene / "calib.txt") if is_calibrated else None,
        calibration=scene / "calib.txt" if is_calibrated else None,
    )
