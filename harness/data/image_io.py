"""Decodes image files."""

from pathlib import Path
from typing import IO, Any, Literal

import numpy as np
from PIL import Image

from harness.errors import BadInput

MAX_PIXELS = 2**26
IMAGE_SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".ppm", ".pgm", ".gif"}


def read_image(
    source: Path | IO[bytes], mode: Literal["RGB", "L"] | None = None, name: object = None
) -> Image.Image:
    """Decode `source` and convert it to `mode`, with 8 bits per channel; None keeps its mode.

    Raises `BadInput`, with `name` or else the path, for a corrupt image or one over 2**26 pixels.
    """
    name = source if name is None else name
    try:
        with Image.open(source) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if image.format == "EPS":
                raise BadInput(f"{name} is a PostScript program, which is not run; convert it")
            image.load()
            return convert_image(image, mode, name) if mode else image
    except Image.DecompressionBombError:
        raise BadInput(f"{name} has more than the {MAX_PIXELS:,} pixels allowed") from None
    except (OSError, SyntaxError, ValueError) as error:
        raise BadInput(f"{name} is truncated, damaged or not an image") from error


def convert_image(image: Image.Image, mode: str, name: object) -> Image.Image:
    return image if image.mode == mode else _to_8_bits(image, name).convert(mode)


def to_channels_first(image: Any) -> Any:
    """Return an (H, W) or (..., H, W, C) array or tensor as (..., C, H, W), for 1 or 3 channels."""
    if image.ndim == 2:
        return image[None]
    if image.shape[-1] in (1, 3) and image.shape[-3] not in (1, 3) and image.shape[-2] > 1:
        return image.swapaxes(-1, -3).swapaxes(-1, -2)
    return image


def _to_8_bits(image: Image.Image, name: object) -> Image.Image:
    if image.mode == "F" or (image.mode == "I" and image.format != "PPM"):  # its 16-bit mode
        kind = "floats" if image.mode == "F" else "32-bit integers"
        raise BadInput(f"{name} holds {kind}, which have no known range; save it as 8 or 16 bits")
    # Pillow's conversion would clip 16-bit values to white.
    if image.mode.startswith("I"):
        return Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
    return image
