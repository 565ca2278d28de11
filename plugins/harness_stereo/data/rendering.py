"""Ray casting of textured boxes on a flat road, for two rectified cameras.

Coordinates are KITTI's: x right, y down and z forward, in meters from the left camera.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from harness_stereo.detection import geometry, objects

BASELINE, ROAD_Y = 0.5327, 1.65  # meters; the road is the plane y = ROAD_Y
_ON_ROAD, _SKY = -1, -2
_ASPHALT, _BLUE = (0.4, 0.4, 0.42), (0.62, 0.75, 0.92)
_BRIGHTNESS = 0.8, 1.1, 0.95  # of the faces normal to a box's length, height and width
_NOISE_SCALES = 0.025, 0.07, 0.2, 0.6, 1.8  # of the noise octaves, in meters
_TILE_SIZE = 64


class Intrinsics(NamedTuple):
    width: int
    height: int
    focal_length: float
    center_x: float
    center_y: float

    @classmethod
    def from_kitti(cls, scale: float) -> Self:
        size = round(1242 * scale), round(375 * scale)
        return cls(*size, 721.5377 * scale, 609.5593 * scale, 172.854 * scale)

    def get_projections(self) -> Any:
        """Return the (2, 3, 4) projection matrices of the left and right views."""
        _, _, focal, x, y = self
        shifts = 0, -focal * BASELINE
        return np.array([[[focal, 0, x, s], [0, focal, y, 0], [0, 0, 1, 0]] for s in shifts])


class Box(NamedTuple):
    """A 3D box as in KITTI's labels: (x, y, z) is the center of the bottom face."""

    height: float
    width: float
    length: float
    x: float
    y: float
    z: float
    rotation: float
    color: Sequence[float]

    def get_axes(self) -> Any:
        """Return the (3, 3) unit vectors along the box's length, height and width, as rows."""
        cos, sin = math.cos(self.rotation), math.sin(self.rotation)
        return np.array([[cos, 0, -sin], [0, 1, 0], [sin, 0, cos]])

    def get_bounds(self) -> Any:
        """Return the (2, 3) lower and upper bounds in the box's frame."""
        half = self.length / 2, self.width / 2
        return np.array([[-half[0], -self.height, -half[1]], [half[0], 0, half[1]]])

    def get_corners(self) -> Any:
        return geometry.compute_corners(to_label_rows([self]))[0]


def to_label_rows(boxes: Sequence[Box]) -> Any:
    """Return rows of KITTI labels in which only the 3D box is set."""
    rows = np.zeros((len(boxes), objects.COLUMNS))
    rows[:, objects.HEIGHT : objects.ROTATION + 1] = [box[:7] for box in boxes]
    return rows


def render_views(
    boxes: Sequence[Box], intrinsics: Intrinsics, rng: np.random.Generator
) -> tuple[Tensor, Tensor, Tensor]:
    """Return both uint8 views, and the left view's depth map and per-pixel box index."""
    tile_shape = len(_NOISE_SCALES), 1, _TILE_SIZE, _TILE_SIZE
    tiles = torch.from_numpy(rng.standard_normal(tile_shape, np.float32))
    colors = torch.tensor([*(box.color for box in boxes), _BLUE, _ASPHALT])
    exposure, views = rng.uniform(0.8, 1.2), []
    casts = [_cast_rays(boxes, intrinsics, camera_x) for camera_x in (0, BASELINE)]
    for depth, box_index, brightness, uv in casts:
        texture = _sample_texture(tiles, uv, depth / intrinsics.focal_length)
        shade = exposure * brightness * (1 + 0.16 * texture)
        noise = 0.004 * torch.from_numpy(rng.standard_normal((3, *depth.shape), np.float32))
        views.append(colors[box_index].permute(2, 0, 1) * shade + noise)
    return (torch.stack(views).clamp(0, 1) * 255).round().byte(), casts[0][0], casts[0][1]


def _cast_rays(boxes: Sequence[Box], intrinsics: Intrinsics, camera_x: float) -> list[Tensor]:
    """Return per-pixel maps of depth, box index, brightness and texture coordinates."""
    width, height, focal_length, center_x, center_y = intrinsics
    ray_x = ((np.arange(width) - center_x) / focal_length).astype(np.float32)
    ray_y = ((np.arange(height) - center_y) / focal_length).astype(np.float32)
    is_road = np.broadcast_to(ray_y[:, None] > 0, (height, width))
    road_depth = ROAD_Y / ray_y.clip(1e-6)[:, None]
    depth, box_index = np.where(is_road, road_depth, np.inf), np.where(is_road, _ON_ROAD, _SKY)
    brightness = np.ones_like(depth)
    # Texture coordinates are stretched along the road, where one pixel row spans meters.
    uv = np.stack(np.broadcast_arrays(camera_x + ray_x * road_depth, road_depth / 6), 2)
    for index, box in enumerate(boxes):
        rows, columns = window = _get_window(box, intrinsics, camera_x)
        if not depth[window].size:
            continue
        origin = (box.get_axes() @ (camera_x - box.x, -box.y, -box.z)).tolist()
        cos, _, sin = box.get_axes()[0].tolist()
        x, y = ray_x[None, columns], ray_y[rows, None]
        rays = [cos * x + sin, y, cos - sin * x]  # in the box's frame, per meter of depth
        entries, exit_depth = _intersect_slabs(box.get_bounds().tolist(), origin, rays)
        entry = np.maximum(np.maximum(entries[0], entries[2]), entries[1])
        is_hit = (entry <= exit_depth) & (entry > 0) & (entry < depth[window])
        on_end, on_top = entry == entries[0], entry == entries[1]
        local_x, local_y, local_z = (s + entry * ray for s, ray in zip(origin, rays, strict=True))
        updates = (
            (depth, entry),
            (box_index, index),
            (brightness, np.where(on_end, _BRIGHTNESS[0], np.where(on_top, *_BRIGHTNESS[1:]))),
            (uv[..., 0], np.where(on_end, local_z, local_x) + 3.7 * index),
            (uv[..., 1], np.where(on_top, local_z, local_y)),
        )
        for buffer, values in updates:
            np.copyto(buffer[window], values, where=is_hit)
    return [torch.from_numpy(buffer) for buffer in (depth, box_index, brightness, uv)]


def _intersect_slabs(bounds: list[Any], start: list[float], rays: list[Any]) -> tuple[Any, Any]:
    """Return each ray's entry depth for each pair of parallel faces, and its first exit depth."""
    entries, exits = [], []
    for low, high, origin, ray in zip(*bounds, start, rays, strict=True):
        ray = np.where(np.abs(ray) < 1e-9, 1e-9, ray)
        depths = (low - origin) / ray, (high - origin) / ray
        entries.append(np.minimum(*depths))
        exits.append(np.maximum(*depths))
    return entries, np.minimum(np.minimum(exits[0], exits[2]), exits[1])


def _get_window(box: Box, intrinsics: Intrinsics, camera_x: float) -> tuple[slice, slice]:
    """Return the row and column ranges that contain `box`, which must be in front of the camera."""
    x, y, z = box.get_corners().T
    columns = intrinsics.center_x + intrinsics.focal_length * (x - camera_x) / z
    rows = intrinsics.center_y + intrinsics.focal_length * y / z
    ranges = [slice(max(0, int(v.min())), max(0, int(v.max()) + 2)) for v in (rows, columns)]
    return ranges[0], ranges[1]


def _sample_texture(tiles: Tensor, uv: Tensor, pixel_size: Tensor) -> Tensor:
    """Sum the noise octaves, fading out those near `pixel_size`, which would alias per view."""
    scales = torch.tensor(_NOISE_SCALES).view(-1, 1, 1)
    grid = uv / (scales[..., None] * _TILE_SIZE / 2)
    octaves = F.grid_sample(tiles, grid, padding_mode="reflection", align_corners=True)[:, 0]
    return (octaves * (scales / pixel_size - 1).clamp(0, 1)).sum(0)
