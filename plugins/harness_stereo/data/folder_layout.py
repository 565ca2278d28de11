"""Finds the files of the `stereo-folder` dataset, in directories or in a list file."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from harness import IMAGE_SUFFIXES, BadInput
from harness_stereo.data.disparity_io import MAP_SUFFIXES
from harness_stereo.file_lists import create_layout_error, read_lines, walk_directories

_SUFFIXES = {
    **dict.fromkeys(["left", "right"], IMAGE_SUFFIXES),
    **dict.fromkeys(["disparity", "depth"], MAP_SUFFIXES),
}
_LAYOUT = "the directories left, right, and disparity or depth, or one such directory per drive"


class SceneFiles(NamedTuple):
    name: str
    left: Path
    right: Path
    ground_truth: Path
    left_key: str  # the left view's path relative to the root, without its suffix
    is_depth: bool
    drive: str


def find_scenes(root: Path) -> list[SceneFiles]:
    """Match files by their paths without the role directory: DRIVE/left/0 or left/DRIVE/0."""
    files: dict[tuple[str, str], dict[str, Path]] = defaultdict(dict)  # by drive and role, by stem
    directories: dict[tuple[str, str], Path] = {}
    for drive, role, directory, file_names in _list_role_directories(root):
        if (other := directories.setdefault((drive, role), directory)) != directory:
            problem = (
                "differ only in case"
                if str(other).lower() == str(directory).lower()
                else "are for the same drive"
            )
            raise BadInput(f"{other} and {directory} {problem}; keep one")
        for file_name in file_names:
            stem, _, suffix = file_name.rpartition(".")
            if f".{suffix.lower()}" in _SUFFIXES[role]:
                path = directory / file_name
                if (other := files[drive, role].setdefault(stem, path)) is not path:
                    raise BadInput(f"{other} and {path} are for the same scene; keep one")
    scenes = []
    for drive in sorted({drive for drive, _ in files}):
        has_disparity = (drive, "disparity") in files or (drive, "depth") not in directories
        roles = "left", "right", "disparity" if has_disparity else "depth"
        if missing := [role for role in roles if (drive, role) not in directories]:
            if not drive:
                raise create_layout_error(root, _LAYOUT)
            raise BadInput(f"{root}: the drive '{drive}' has no directory '{missing[0]}'")
        left, right, ground_truth = (directories[drive, role] for role in roles)
        if (drive, "left") not in files:
            raise create_layout_error(left, "images")
        key_prefix = left.relative_to(root).as_posix()
        scenes += [
            SceneFiles(
                f"{drive}/{stem}" if drive else stem,
                path,
                files[drive, "right"].get(stem) or right / path.name,
                files[drive, roles[2]].get(stem) or ground_truth / f"{stem}.png",
                *(f"{key_prefix}/{stem}", not has_disparity, drive),
            )
            for stem, path in files[drive, "left"].items()
        ]
    if not scenes:
        raise create_layout_error(root, _LAYOUT)
    return scenes


def _list_role_directories(root: Path) -> Iterator[tuple[str, str, Path, list[str]]]:
    """Yield the drive, role, path and file names. Beside a top-level `left`, nothing is a drive."""
    tops = [path for path in sorted(root.glob("[!.]*/")) if path.name.lower() in _SUFFIXES]
    for top in tops if any(path.name.lower() == "left" for path in tops) else [root]:
        for subdirectory, file_names in walk_directories(top):
            parts = top.relative_to(root).parts + subdirectory
            if indices := [index for index, part in enumerate(parts) if part.lower() in _SUFFIXES]:
                drive = "/".join(parts[: indices[0]] + parts[indices[0] + 1 :])
                yield drive, parts[indices[0]].lower(), root.joinpath(*parts), file_names


def read_scene_list(root: Path, path: Path, is_depth: bool) -> list[SceneFiles]:
    """Read lines of three paths relative to `root`: left view, right view and ground truth."""
    scenes: dict[str, SceneFiles] = {}
    for number, line in enumerate(read_lines(path, "pair list"), 1):
        if not line:
            continue
        separator = next((character for character in "\t," if character in line), None)
        columns = [column.strip() for column in line.replace("\\", "/").split(separator)]
        if len(columns) != 3:
            raise BadInput(
                f"{path}, line {number}: expected 3 paths (left view, right view and ground "
                f"truth), got {len(columns)}"
            )
        left, right, ground_truth = (root / column for column in columns)
        if not left.is_file():
            raise BadInput(f"{path}, line {number}: {left} is missing; paths start at 'root'")
        if (name := str(PurePosixPath(columns[0]).with_suffix(""))) in scenes:
            raise BadInput(f"{path}, line {number}: {columns[0]} is listed twice")
        scenes[name] = SceneFiles(name, left, right, ground_truth, name, is_depth, "")
    if not scenes:
        raise BadInput(f"{path} lists no pairs")
    return list(scenes.values())
