"""Encodes the pattern of a universal attack as the files that a run writes."""

import base64
import io

import numpy as np
from PIL import Image
from torch import Tensor

from harness.tasks.metric import Records

_MIN_PRINT_SIDE, _PRINT_DPI = 2000, 300


def encode_pattern(pattern: Tensor, is_patch: bool) -> Records:
    """Return a `suffix` and base64 `content` for each file: the exact values, and a PNG.

    A patch is enlarged for printing. A perturbation is amplified around gray, view above view.
    """
    values, files = pattern.cpu().numpy(), {".npy": io.BytesIO()}
    np.save(files[".npy"], values)
    pixels = values if is_patch else 0.5 + values / max(2 * np.abs(values).max(), 1e-12)
    pixels = np.concatenate(pixels.reshape(-1, *pixels.shape[-3:]), 1)
    pixels = pixels if len(pixels) == 3 else pixels[:1].repeat(3, 0)
    image = Image.fromarray((255 * pixels).round().astype(np.uint8).transpose(1, 2, 0))
    factor = -(-_MIN_PRINT_SIDE // max(image.size)) if is_patch else 1
    size = factor * image.width, factor * image.height
    image = image.resize(size, Image.Resampling.NEAREST)
    image.save(files.setdefault(".png", io.BytesIO()), "PNG", dpi=(_PRINT_DPI, _PRINT_DPI))
    contents = [base64.b64encode(file.getvalue()).decode() for file in files.values()]
    return {"suffix": np.array(list(files), object), "content": np.array(contents, object)}
