"""Pixelation and JPEG compression.

Pillow's rounding and libjpeg's define these two, so each image passes through Pillow on the CPU.
"""

import io
from collections.abc import Callable

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from harness_corruptions.pixels import to_levels


def pixelate_images(images: Tensor, scale: float) -> Tensor:
    def pixelate_image(image: Image.Image) -> Image.Image:
        width, height = (max(1, int(size * scale)) for size in image.size)
        small = image.resize((width, height), Image.Resampling.BOX)
        return small.resize(image.size, Image.Resampling.NEAREST)

    return _map_images(images, pixelate_image)


def compress_jpeg(images: Tensor, quality: int) -> Tensor:
    def compress_image(image: Image.Image) -> Image.Image:
        image.save(buffer := io.BytesIO(), "JPEG", quality=quality)
        return Image.open(buffer, formats=["JPEG"])

    return _map_images(images, compress_image)


def _map_images(images: Tensor, transform: Callable[[Image.Image], Image.Image]) -> Tensor:
    arrays = to_levels(images).flatten(0, 1).byte().cpu().numpy()
    mode = "RGB" if images.shape[-3] == 3 else "L"
    for planes in arrays:
        result = transform(Image.merge(mode, list(map(Image.fromarray, planes))))
        planes[:] = list(map(np.asarray, result.split()))
    return torch.from_numpy(arrays).to(images).div_(255).view(images.shape)
