"""Frost on each camera's lens: procedural, or cropped from the user's photographs."""

import math
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from harness import IMAGE_SUFFIXES, BadInput, read_image
from harness_corruptions.fractal import sample_plasma
from harness_corruptions.pixels import match_channels, sample_per_view

# The mean red, green and blue of the benchmark's six photographs, and their standard deviation.
_PALETTE = [
    (0.30, 0.58, 0.65, 0.08),
    (0.79, 0.81, 0.84, 0.09),
    (0.79, 0.81, 0.84, 0.09),
    (0.54, 0.60, 0.65, 0.11),
    (0.44, 0.48, 0.53, 0.17),
    (0.28, 0.37, 0.41, 0.17),
]
_CRYSTAL_LENGTH, _PIXELS_PER_CRYSTAL = 48, 250  # at scale 1
_BARB_SPACING, _BARB_LENGTH = 6, 10
# The weight and the crystals' density make it about as hard as the photographs for a ResNet-18.
_CLOUD_DECAY, _CLOUD_WEIGHT = 1.4, 0.5


def add_frost(
    images: Tensor,
    image_weight: float,
    frost_weight: float,
    scale: float = 1,
    directory: Path | None = None,
) -> Tensor:
    """`scale` is the size of the crystals, relative to those of ImageNet-C."""
    frost = _crop_photographs(images, directory, scale) if directory else _render(images, scale)
    return frost.mul_(frost_weight).add_(images, alpha=image_weight)


def _render(images: Tensor, scale: float) -> Tensor:
    """Mix crystals and clouds, with the color and contrast of one of the photographs."""
    clouds = _standardize(sample_plasma(images, _CLOUD_DECAY))
    crystals = _standardize(_render_crystals(images, scale))
    texture = clouds.mul_(_CLOUD_WEIGHT).add_(crystals, alpha=math.sqrt(1 - _CLOUD_WEIGHT**2))
    choices = (sample_per_view(images) * len(_PALETTE)).long()
    colors, deviations = images.new_tensor(_PALETTE)[choices][..., None, None].split(3, 2)
    return (texture.mul_(deviations) + match_channels(colors, images)).clamp_(0, 1)


def _standardize(maps: Tensor) -> Tensor:
    centered = maps - maps.mean((-2, -1), keepdim=True)
    return centered.div_(centered.square().mean((-2, -1), keepdim=True).sqrt_().clamp_min_(1e-6))


def _render_crystals(images: Tensor, scale: float) -> Tensor:
    """Draw feathers, each a stem with barbs at 60 degrees, at random positions on a torus."""
    height, width = images.shape[-2:]
    count = math.ceil(height * width / _PIXELS_PER_CRYSTAL / scale)
    x, y, turns, sizes = sample_per_view(images, 4, count, 1).unbind(2)
    along, across = (_create_feather(scale) * scale).to(images)
    cos, sin = ((0.3 + 0.7 * sizes) * f(turns * math.tau) for f in (torch.cos, torch.sin))
    columns = (x * width + cos * along - sin * across).floor_().remainder_(width)
    rows = (y * height + sin * along + cos * across).floor_().remainder_(height)
    pixels = (rows.long() * width + columns.long()).flatten(2)
    maps = images.new_zeros(*images.shape[:2], height * width)
    maps.scatter_add_(2, pixels, maps.new_ones(()).expand_as(pixels))
    return maps.clamp_max_(2).view(*images.shape[:2], 1, height, width)


def _create_feather(scale: float) -> Tensor:
    """Return (2, M) points at scale 1, which are one pixel apart after scaling."""
    stem = torch.arange(0, _CRYSTAL_LENGTH, 1 / scale)
    bases = torch.arange(0, _CRYSTAL_LENGTH, _BARB_SPACING / scale)[:, None]
    distances = torch.arange(1, _BARB_LENGTH + 1, 1 / scale) * (1 - bases / _CRYSTAL_LENGTH)
    along, across = (bases + distances / 2).flatten(), distances.flatten() * math.sqrt(0.75)
    return torch.stack([torch.cat([stem, along, along]), torch.cat([stem * 0, across, -across])])


def list_photographs(directory: Path) -> list[Path]:
    paths = sorted(path for path in directory.glob("*") if path.suffix.lower() in IMAGE_SUFFIXES)
    if not paths:
        raise BadInput(f"'frost_images': {directory} is not a directory with images")
    return paths


def _crop_photographs(images: Tensor, directory: Path, scale: float) -> Tensor:
    paths, (height, width), crops = list_photographs(directory), images.shape[-2:], []
    for choice, y, x in sample_per_view(images, 3).flatten(0, 1).tolist():
        path = paths[int(choice * len(paths))]
        photograph = _read_photograph(path, path.stat().st_mtime_ns, scale, height, width)
        top = int(y * (photograph.shape[1] - height + 1))
        left = int(x * (photograph.shape[2] - width + 1))
        crops.append(photograph[:, top : top + height, left : left + width])
    return match_channels(torch.stack(crops) / 255, images).view(images.shape)


@lru_cache(16)
def _read_photograph(path: Path, mtime_ns: int, scale: float, height: int, width: int) -> Tensor:
    """Resize by `scale`, or by more if the image needs it. `mtime_ns` only keys the cache."""
    image = read_image(path, "RGB")
    scale = max(scale, height / image.height, width / image.width)
    image = image.resize((math.ceil(image.width * scale), math.ceil(image.height * scale)))
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)
