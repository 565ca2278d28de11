"""Decode image files into (C, H, W) uint8 arrays."""

import io
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from PIL import Image

from harness import BadInput, read_image
from harness_classification.datasets.small_png import MAX_BYTES, decode_small_png

Interpolation = Literal["bilinear", "bicubic", "nearest", "lanczos"]


@dataclass(frozen=True)
class ImageDecoder:
    """Resize the shorter side, then center-crop. The pixels equal torchvision's exactly."""

    resize: int | None = None
    crop: int | None = None
    interpolation: Interpolation = "bicubic"
    channels: int = 3

    def decode(self, source: Path | bytes, name: object) -> Any:
        mode: Literal["RGB", "L"] = "RGB" if self.channels == 3 else "L"
        image = decode_small_png(_read_small_png(source), mode) or read_image(
            source if isinstance(source, Path) else io.BytesIO(source), mode, name
        )
        return np.atleast_3d(self._resize_and_crop(image, name)).transpose(2, 0, 1)

    def _resize_and_crop(self, image: Image.Image, name: object) -> Any:
        if self.resize:
            width, height = (self.resize * side // min(image.size) for side in image.size)
            image = image.resize((width, height), Image.Resampling[self.interpolation.upper()])
        if self.crop:
            if min(image.size) < self.crop:
                raise BadInput(f"{name} is {image.size}, smaller than the crop of {self.crop}")
            left, top = (round((side - self.crop) / 2) for side in image.size)
            image = image.crop((left, top, left + self.crop, top + self.crop))
        return np.asarray(image)


def _read_small_png(source: Path | bytes) -> bytes:
    if isinstance(source, bytes):
        return source
    if str(source).endswith(".png"):
        with suppress(OSError), source.open("rb", buffering=0) as file:
            return file.read(MAX_BYTES)
    return b""
