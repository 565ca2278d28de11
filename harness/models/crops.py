"""Runs a model on a crop of large frames, to make a probe cheap."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torch import Tensor, nn

Forward = Callable[[nn.Module, Tensor], Any]
_CROP_SIZES = (128, 256), (256, 512)


def run_on_crop(run: Callable[[Tensor], Any], frames: Tensor) -> tuple[Tensor, Any]:
    """Return the smallest top-left crop that `run` accepts, or else `frames`, and the output."""
    for height, width in _CROP_SIZES:
        if 2 * (crop := frames[..., :height, :width]).numel() < frames.numel():
            with suppress(Exception):
                return crop, run(crop)
    return frames, run(frames)
