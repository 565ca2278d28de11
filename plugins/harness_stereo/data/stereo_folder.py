"""The `stereo-folder` dataset: a user's own stereo pairs."""

from functools import cache
from pathlib import Path

from pydantic import PositiveFloat

from harness import BadInput, Dataset
from harness_stereo.data.calibration import Camera, read_camera
from harness_stereo.data.disparity_io import MapEncoding, Sign
from harness_stereo.data.folder_layout import SceneFiles, find_scenes, read_scene_list
from harness_stereo.data.pair_io import Pair
from harness_stereo.data.scene_tags import read_tags
from harness_stereo.data.splits import split_pairs
from harness_stereo.file_lists import walk_directories
from harness_stereo.scene_lists import SceneIndex, Scenes

_CALIBRATION_NAMES = "calib.txt", "calib_cam_to_cam.txt"


def stereo_folder(
    *,
    root: Path,
    png_scale: PositiveFloat = 256,
    focal_length: PositiveFloat | None = None,
    baseline: PositiveFloat | None = None,
    test_scenes: Scenes = None,
    train_scenes: Scenes = None,
    depth_scale: PositiveFloat | None = None,
    disparity_sign: Sign | None = None,
    tags: Path | None = None,
    pairs: Path | None = None,
) -> Dataset:
    """Stereo pairs in `left`, `right`, and `disparity` or `depth`, optionally for each drive.

    A disparity file is a PFM, a .npy file, or a 16-bit PNG of `png_scale` times the disparity in
    pixels. A depth file has `depth_scale` units per meter. `focal_length` in pixels and `baseline`
    in meters override the calibration files. `tags` is a CSV file, by default root/tags.csv.
    `pairs` lists the three files of each scene, for any other layout.
    """
    if (focal_length is None) != (baseline is None):
        raise BadInput("set both 'focal_length' and 'baseline', or neither")
    camera = Camera(focal_length * baseline) if focal_length and baseline else None
    scenes = read_scene_list(root, pairs, bool(depth_scale)) if pairs else find_scenes(root)
    if test_scenes is None and train_scenes is None:
        _reject_train_directory(root, scenes)
    if depth_scale and not any(scene.is_depth for scene in scenes):
        raise BadInput(f"'depth_scale' is set, but the ground truth in {root} is disparity maps")
    left_paths = {scene.left_key: scene.name for scene in scenes}
    tags_path = tags or root / "tags.csv"
    index = SceneIndex([scene.name for scene in scenes], left_paths)
    scene_tags = read_tags(tags_path, index) if tags or tags_path.is_file() else {}
    calibrations = {} if camera else _find_calibrations(root, scenes)
    cameras = {path: read_camera(path) for path in dict.fromkeys(calibrations.values())}
    has_drives = any(scene.drive for scene in scenes)

    def create_pair(scene: SceneFiles) -> Pair:
        values = {"drive": scene.drive or "."} if has_drives else {}
        values |= scene_tags.get(scene.name, {})
        calibration = calibrations.get(scene.name)
        return Pair(
            *scene[:4],
            camera=cameras[calibration] if calibration else camera,
            calibration=calibration,
            group=values.get("drive"),
            encoding=MapEncoding(png_scale, disparity_sign, scene.is_depth, depth_scale),
            tags=values,
        )

    all_pairs = list(map(create_pair, scenes))
    return split_pairs(all_pairs, test_scenes, train_scenes, left_paths=left_paths)


def _reject_train_directory(root: Path, scenes: list[SceneFiles]) -> None:
    """Every drive is tested by default, which a directory named `train` is not meant for."""
    names = {scene.drive.partition("/")[0] for scene in scenes}
    for name in sorted(names):
        if name.lower() in ("train", "training") and len(names) > 1:
            raise BadInput(
                f"{root} has a directory '{name}'; set 'train_scenes: [{name}]' or 'test_scenes'"
            )


def _find_calibrations(root: Path, scenes: list[SceneFiles]) -> dict[str, Path]:
    """Return each scene's most specific calibration file, by scene name; or none at all.

    For the scene a/0 these are a/calib/0.txt, calib/a/0.txt, a/calib.txt, calib/a.txt, calib.txt.
    """

    @cache
    def list_calibration_files(directory: str) -> dict[str, Path]:
        """By the scene or drive that each is for, relative to `directory`; "" is all of them."""
        files = {
            "/".join((*parts, name[:-4])): root.joinpath(directory, "calib", *parts, name)
            for parts, names in walk_directories(root / directory / "calib")
            for name in names
            if name.lower().endswith(".txt")
        }
        paths = (root / directory / name for name in _CALIBRATION_NAMES)
        shared = next(filter(Path.is_file, paths), None)
        return files | {"": shared} if shared else files

    def find_calibration(name: str) -> Path | None:
        parts = name.lstrip("/").split("/")
        for end in range(len(parts), -1, -1):
            for start in range(min(end, len(parts) - 1), -1, -1):
                files = list_calibration_files("/".join(parts[:start]))
                if files and (path := files.get("/".join(parts[start:end]))):
                    return path
        return None

    paths = {scene.name: path for scene in scenes if (path := find_calibration(scene.name))}
    if paths and (missing := [scene.name for scene in scenes if scene.name not in paths]):
        raise BadInput(f"{root}: the scene '{missing[0]}' has no calibration file, but others do")
    return paths
