"""Parsers for calibration files, whose lines are `name: numbers` or `name=numbers`."""

import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from harness import BadInput
from harness_stereo.file_lists import read_lines

_Fields = dict[str, list[float]]
_KITTI_MATRIX_KEYS = ("P_rect_02", "P_rect_03"), ("P2", "P3")


class Camera(NamedTuple):
    """Stereo calibration: the depth in meters is `focal_baseline / (disparity + offset)`."""

    focal_baseline: float
    offset: float = 0


def read_camera(path: Path) -> Camera:
    """Read a file in KITTI's or Middlebury's format, or with `focal_length` and `baseline`."""
    fields = _read_fields(path)
    for left_key, right_key in _KITTI_MATRIX_KEYS:
        if left_key.lower() in fields and right_key.lower() in fields:
            return read_kitti_camera(path, left_key, right_key)
    if "cam0" in fields:
        return read_middlebury_camera(path)
    if "focal_length" not in fields:
        raise BadInput(
            f"{path} has no lines 'focal_length' and 'baseline', and is in neither KITTI's nor "
            "Middlebury's format; correct it, or set those two options in the dataset's entry"
        )
    [focal_length], [baseline] = _read_numbers(path, {"focal_length": 1, "baseline": 1})
    return _validate_camera(path, Camera(focal_length * baseline))


def read_kitti_matrices(path: Path, left_key: str, right_key: str) -> list[list[float]]:
    """Return the two views' 3 x 4 projection matrices, flattened in row-major order."""
    left, right = _read_numbers(path, {left_key: 12, right_key: 12})
    _validate_camera(path, Camera(min(left[0], left[3] - right[3])))
    return [left, right]


def read_kitti_camera(path: Path, left_key: str, right_key: str) -> Camera:
    left, right = read_kitti_matrices(path, left_key, right_key)
    return Camera(left[3] - right[3], right[2] - left[2])


def read_middlebury_camera(path: Path) -> Camera:
    matrix, [baseline_mm], [offset] = _read_numbers(path, {"cam0": 9, "baseline": 1, "doffs": 1})
    return _validate_camera(path, Camera(matrix[0] * baseline_mm / 1000, offset))


def _validate_camera(path: Path, camera: Camera) -> Camera:
    if not 0 < camera.focal_baseline < float("inf"):
        raise BadInput(f"{path}: the focal length and the baseline must be positive and finite")
    return camera


def _read_numbers(path: Path, counts: dict[str, int]) -> list[list[float]]:
    fields = _read_fields(path)
    for name, count in counts.items():
        if len(fields.get(name.lower(), ())) != count:
            raise BadInput(f"{path} must have a line '{name}' with {count} numbers")
    return [fields[name.lower()] for name in counts]


def _read_fields(path: Path) -> _Fields:
    """Return the numbers by lowercase name; none for a line that has other text."""
    if not path.is_file():
        raise BadInput(f"{path} is missing, but other scenes have a calibration file")
    fields: _Fields = {}
    for line in read_lines(path, "calibration"):
        if match := re.match(r"(\w+)\s*[:=](.*)", line):
            fields[name := match[1].lower()] = []
            with suppress(ValueError):
                fields[name] = list(map(float, re.sub(r"[\[\];]", " ", match[2]).split()))
    return fields
