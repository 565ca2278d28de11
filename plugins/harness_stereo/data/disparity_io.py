"""Reading a ground-truth disparity or depth map as disparities in pixels."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from harness import BadInput, read_image
from harness_stereo.data.calibration import Camera
from harness_stereo.disparity.validation import has_negative_disparities

Sign = Literal["positive", "negative", "both"]
MAP_SUFFIXES = {".png", ".pfm", ".npy", ".tif", ".tiff"}


@dataclass(frozen=True)
class MapEncoding:
    """How a file stores the ground truth. Zero and non-finite values are always invalid."""

    png_scale: float = 256
    sign: Sign | Literal["majority"] | None = None
    """The sign of the stored disparities. None is `positive`, but rejects a map with both."""
    is_depth: bool = False
    depth_scale: float | None = None  # stored units per meter


def read_disparity(path: Path, encoding: MapEncoding, camera: Camera | None) -> Any:
    """Return the (H, W) float32 disparity in pixels, with zero at invalid pixels."""
    values = _read_map(path)
    is_integer = values.dtype.kind != "f"
    if encoding.is_depth:
        if is_integer and encoding.depth_scale is None:
            raise BadInput(
                f"{path} holds integers, whose unit is unknown; set 'depth_scale' to the units "
                "per meter: 1000 for millimeters, or 256 for KITTI's depth maps"
            )
        values = _convert_depth(path, values / (encoding.depth_scale or 1), camera)
    elif is_integer and path.suffix.lower() != ".npy":
        values = values / encoding.png_scale
    disparity = np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0)
    if not disparity.any():
        raise BadInput(f"{path} has no valid pixel: every value is zero or not finite")
    return _apply_sign(path, disparity, encoding.sign)


def _read_map(path: Path) -> Any:
    if path.suffix.lower() == ".npy":
        values = np.load(path, allow_pickle=False).squeeze()
    elif (image := read_image(path)).mode == "F" or image.mode.startswith("I"):
        values = np.asarray(image)
    else:
        raise BadInput(
            f"{path} is an 8-bit or color image; the ground truth must be "
            "a 16-bit grayscale PNG, or floats in a PFM or .npy file"
        )
    if values.ndim != 2:
        raise BadInput(f"{path} must contain one (H, W) map, not {values.shape}")
    return values


def _convert_depth(path: Path, depth: Any, camera: Camera | None) -> Any:
    if camera is None:
        raise BadInput(
            f"{path} is a depth map, which requires a calibration; "
            "set 'focal_length' and 'baseline', or add a calib.txt"
        )
    is_valid = np.isfinite(depth) & (depth > 0)
    if not is_valid.any():
        raise BadInput(f"{path} has no valid pixel: no depth is positive and finite")
    disparity = camera.focal_baseline / np.where(is_valid, depth, np.nan) - camera.offset
    # No stereo rig measures a scene that is mostly below 0.1 px or beyond the image's width.
    median = float(np.median(depth[is_valid][::17]))
    if not 0.1 < camera.focal_baseline / median < max(1000, depth.shape[1]):
        raise BadInput(
            f"{path} has a median depth of {median:.3g} m, which is a disparity of "
            f"{camera.focal_baseline / median:.3g} px; check 'depth_scale', the stored units per "
            "meter, and that the baseline is in meters"
        )
    return disparity


def _apply_sign(path: Path, disparity: Any, sign: str | None) -> Any:
    if sign == "both" or (sign != "negative" and disparity.min() >= 0):
        return disparity
    if sign == "majority":
        is_negative = np.count_nonzero(disparity < 0) > np.count_nonzero(disparity > 0)
        sign = "negative" if is_negative else "positive"
    if sign == "negative":
        disparity = -disparity
    if not (disparity > 0).any():
        actual = "positive" if sign == "negative" else "negative"
        raise BadInput(
            f"{path} contains {actual} disparities only; if it is the left view's map, "
            f"read it with stereo-folder's 'disparity_sign: {actual}'"
        )
    if sign is None and has_negative_disparities(disparity):
        raise BadInput(
            f"{path} contains both positive and negative disparities; read it with stereo-folder's "
            "'disparity_sign': 'both' scores all of them, and 'positive' or 'negative' only those"
        )
    return disparity.clip(0)
