"""The `street-scenes` dataset: seeded random layouts of cars and houses along a road."""

import math
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field, NonNegativeInt, PositiveInt

from harness import Dataset, Sample, Split
from harness_stereo.data import rendering
from harness_stereo.data.rendering import BASELINE, ROAD_Y, Box, Intrinsics
from harness_stereo.detection import geometry
from harness_stereo.detection import objects as o
from harness_stereo.detection import task as detection_task
from harness_stereo.detection.geometry import compute_area

_LANES = -5.4, -2.7, 0.0, 2.7, 5.4
# While these source files are unchanged, a rerun does not render the scenes to validate them.
_SOURCES = [*(Path(str(m.__file__)) for m in (rendering, geometry, detection_task)), Path(__file__)]
_OCCLUSION_LIMITS = 0.1, 0.5, 0.85  # upper bounds of occlusion levels 0, 1 and 2


def street(
    *,
    task: Literal["disparity", "detection3d"] = "disparity",
    scale: Annotated[float, Field(ge=0.05, le=2)] | None = None,
    test: PositiveInt = 100,
    train: PositiveInt = 400,
    seed: NonNegativeInt = 0,
) -> Dataset:
    """Synthetic cars on a road, rendered with KITTI's cameras at `scale` times 1242 x 375 pixels.

    `test` and `train` are scene counts. `scale` defaults to 0.25, or 0.5 for detection. Disparities
    are exact and below 192 times `scale`. Their ground truth also has `boxes`: each car's height,
    width, length, x, y, z and rotation as in KITTI's labels, in the left camera's frame.
    """
    image_scale = scale or (0.25 if task == "disparity" else 0.5)

    def create_split(split_index: int, count: int) -> Split:
        ids = [f"{('test', 'train')[split_index]}-{index:06}" for index in range(count)]

        def read_sample(index: int) -> Sample:
            rng = np.random.default_rng([seed, split_index, index])
            return _render_sample(rng, image_scale, task)

        return Split(ids, read_sample, _SOURCES)

    train_split = partial(create_split, 1, train)
    return Dataset(task, create_split(0, test), train_split, remark="synthetic", is_public=True)


def _render_sample(rng: np.random.Generator, scale: float, task: str) -> Sample:
    cars, intrinsics = _sample_cars(rng), Intrinsics.from_kitti(scale)
    car_boxes = [box for car in cars for box in _split_body_and_cabin(car)]
    views, depth, box_index = rendering.render_views(
        [*car_boxes, *_sample_houses(rng)], intrinsics, rng
    )
    if task == "detection3d":
        cameras = intrinsics.get_projections()
        labels = _create_labels(cars, box_index.numpy(), cameras[0])
        return Sample(views, detection_task.create_ground_truth(labels, cameras, scale))
    focal_baseline = intrinsics.focal_length * BASELINE
    ground_truth = {
        "disparity": focal_baseline / depth,
        "foreground": (box_index >= 0) & (box_index < len(car_boxes)),
        "camera": torch.tensor([focal_baseline, 0]),
        "boxes": [list(car[:7]) for car in cars],
    }
    return Sample(views, ground_truth)


def _create_labels(cars: list[Box], box_index: Any, camera: Any) -> Any:
    """Return KITTI labels for the visible cars. Each car is two boxes in `box_index`."""
    labels = rendering.to_label_rows(cars)
    labels[:, o.ROTATION] = geometry.wrap_angle(labels[:, o.ROTATION])
    labels[:, o.ALPHA] = geometry.compute_alpha(*labels[:, [o.ROTATION, o.X, o.Z]].T)
    pixels = geometry.project_points(geometry.compute_corners(labels), camera)
    boxes = geometry.enclose_pixels(pixels)
    labels[:, o.BOX] = geometry.clip_boxes(boxes, box_index.shape)
    labels[:, o.TRUNCATION] = 1 - compute_area(labels[:, o.BOX]) / compute_area(boxes)
    is_visible = np.zeros(len(cars), dtype=bool)
    for index, (left, top, right, bottom) in enumerate(labels[:, o.BOX].round().astype(int)):
        window = box_index[top : bottom + 1, left : right + 1]
        counts = np.bincount(window[window >= 0] // 2, minlength=len(cars))[: len(cars)]
        occluded = counts[labels[:, o.Z] < labels[index, o.Z]].sum()
        fraction = occluded / max(1, occluded + counts[index])
        labels[index, o.OCCLUSION] = np.searchsorted(_OCCLUSION_LIMITS, fraction)
        is_visible[index] = counts[index] > 0
    return labels[is_visible]


def _sample_cars(rng: np.random.Generator) -> list[Box]:
    cars: list[Box] = []
    for _ in range(rng.integers(5, 13)):
        size = (np.array([1.53, 1.63, 3.9]) * rng.uniform(0.88, 1.12, 3)).tolist()
        x = float(rng.choice(_LANES)) + rng.uniform(-0.4, 0.4)
        z = 5.5 * 8 ** rng.random()  # log-uniform, to balance near and far cars
        along_road = float(rng.choice([-1, 1])) * math.pi / 2 + rng.normal(0, 0.08)
        rotation = along_road if rng.random() < 0.75 else rng.uniform(-math.pi, math.pi)
        car = Box(size[0], size[1], size[2], x, ROAD_Y, z, rotation, _sample_color(rng))
        if not any(_has_overlap(car, existing) for existing in cars):
            cars.append(car)
    return cars


def _has_overlap(first: Box, second: Box) -> bool:
    half_widths = np.abs(first.get_corners()[:, ::2] - (first.x, first.z)).max(0)
    half_widths += np.abs(second.get_corners()[:, ::2] - (second.x, second.z)).max(0)
    return bool((np.abs([first.x - second.x, first.z - second.z]) < half_widths).all())


def _split_body_and_cabin(car: Box) -> tuple[Box, Box]:
    """Return a car's two boxes. The cabin is offset to the rear, so that the heading is visible."""
    body_height, offset = 0.6 * car.height, 0.12 * car.length
    cabin = car._replace(
        height=car.height - body_height,
        width=0.9 * car.width,
        length=0.55 * car.length,
        x=car.x - offset * math.cos(car.rotation),
        y=car.y - body_height,
        z=car.z + offset * math.sin(car.rotation),
        color=[0.15 + 0.3 * channel for channel in car.color],
    )
    return car._replace(height=body_height), cabin


def _sample_houses(rng: np.random.Generator) -> list[Box]:
    height, z = rng.uniform(8, 25), rng.uniform(60, 78)
    houses = [Box(height, 5, 200, 0, ROAD_Y, z, 0, _sample_color(rng))]
    for side in (-1, 1):
        z = 3.0
        while z < 55:
            width, height, x = rng.uniform([5, 3, 12], [16, 14, 18]).tolist()
            color = _sample_color(rng)
            houses.append(Box(height, width, 8, side * x, ROAD_Y, z + width / 2, 0, color))
            z += width + rng.uniform(0, 5)
    return houses


def _sample_color(rng: np.random.Generator) -> list[float]:
    return (rng.uniform(0.25, 0.7) + rng.uniform(-0.2, 0.2, 3)).tolist()
