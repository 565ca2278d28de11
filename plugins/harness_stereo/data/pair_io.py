"""Reading a stereo pair and its ground truth from files."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from harness import BadInput, Sample, Split, read_image
from harness_stereo.data.calibration import Camera
from harness_stereo.data.disparity_io import MapEncoding, read_disparity

Coverage = Literal["occ", "noc"]
DATASET_NOTES = {"occ": "", "noc": "non-occluded pixels"}


@dataclass(frozen=True)
class Pair:
    name: str
    left: Path
    right: Path
    disparity: Path  # or a depth map, if `encoding` says so
    visible: Path | None = None  # a mask; only pixels equal to 255 are valid
    foreground: Path | None = None
    camera: Camera | None = None
    calibration: Path | None = None  # the file that `camera` was read from
    group: str | None = None
    max_disparity: float | None = None
    encoding: MapEncoding = MapEncoding()  # noqa: RUF009 (it is frozen)
    threshold_scale: float = 1
    tags: Mapping[str, str] = field(default_factory=dict)

    @property
    def files(self) -> list[Path]:
        paths = self.left, self.right, self.disparity, self.visible, self.foreground
        return [path for path in (*paths, self.calibration) if path]

    def read(self) -> Sample:
        views = read_views(self.left, self.right)
        validate_size = partial(_validate_size, self.left, views.shape[2:])
        disparity = read_disparity(self.disparity, self.encoding, self.camera)
        validate_size(self.disparity, disparity)
        if self.visible:
            disparity[validate_size(self.visible, read_image(self.visible, "L")) != 255] = 0
        if self.max_disparity:
            disparity[disparity >= self.max_disparity] = 0
        ground_truth: dict[str, Any] = {"disparity": torch.from_numpy(disparity)}
        if self.encoding.sign == "both":
            ground_truth["valid"] = ground_truth["disparity"] != 0
        if self.foreground:
            objects = validate_size(self.foreground, read_image(self.foreground))
            ground_truth["foreground"] = torch.from_numpy(np.atleast_3d(objects).any(2))
        if self.camera:
            ground_truth["camera"] = torch.tensor(self.camera, dtype=torch.float32)
        if self.threshold_scale != 1:
            ground_truth["threshold_scale"] = self.threshold_scale
        return Sample(views, ground_truth)


def read_views(left: Path, right: Path) -> Any:
    """Return the left and right images as a (2, 3, H, W) uint8 array."""
    left_image = np.asarray(read_image(left, "RGB"))
    right_image = _validate_size(left, left_image.shape[:2], right, read_image(right, "RGB"))
    return np.stack([left_image, right_image]).transpose(0, 3, 1, 2)


def _validate_size(left: Path, size: tuple[int, ...], path: Path, image: Any) -> Any:
    array = np.asarray(image)
    if array.shape[:2] != size:
        actual, expected = ("{1} x {0}".format(*shape) for shape in (array.shape, size))
        raise BadInput(f"{path} is {actual}, but the left view {left} is {expected}")
    return array


def create_split(pairs: list[Pair]) -> Split:
    for pair in pairs:
        roles = {"right view": pair.right, "disparity": pair.disparity}
        for role, path in (roles | {"mask": pair.visible, "object map": pair.foreground}).items():
            if path and not path.is_file():
                raise BadInput(f"{path} is missing; it is the {role} of {pair.left}")
    has_groups = any(pair.group for pair in pairs)
    # Shuffle the order, or a `limit` would select near-identical frames of one sequence.
    shuffled = np.random.default_rng(0).permutation(len(pairs)).tolist()
    return Split(
        ids=[pair.name for pair in pairs],
        read=lambda index: pairs[index].read(),
        files=[file for pair in pairs for file in pair.files],
        order=shuffled if has_groups else None,
        tags={tag: [pair.tags[tag] for pair in pairs] for tag in pairs[0].tags},
        groups=[str(pair.group) for pair in pairs] if has_groups else None,
        is_thread_safe=True,
    )
