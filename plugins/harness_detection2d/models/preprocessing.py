"""A differentiable equivalent of a transformers image processor, measured from its outputs."""

from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F

from harness import BadInput

_PROBE_SIZE = 300, 420
_MAX_PIXEL_ERROR = 0.01  # mean absolute; the processor rounds to 8 bits
_SHORT_SIDE_KEYS = "shortest_edge", "height", "width", "max_height", "max_width"


class Preprocessor(nn.Module):
    """Resizes and normalizes. Raises `BadInput` unless that reproduces `processor` on a pattern.

    image_size: scales the processor's size, so that its shorter side is this.
    """

    def __init__(self, processor: Any, image_size: int | None) -> None:
        super().__init__()
        self.processor, self.options = processor, _scale_size(processor, image_size)
        self.sizes: dict[tuple[int, ...], tuple[int, ...]] = {}
        is_bicubic = processor.resample in (Image.Resampling.BICUBIC, Image.Resampling.LANCZOS)
        self.interpolation = "bicubic" if is_bicubic else "bilinear"
        black, white = (
            self._process(torch.full((3, *_PROBE_SIZE), value)).flatten(1).median(1).values
            for value in (0.0, 1.0)
        )
        # Rounded, so that the model's digest does not depend on the hardware.
        self.offset, self.gain = ([float(f"{n:.6g}") for n in v] for v in (black, white - black))
        rows, columns = (torch.arange(size) for size in _PROBE_SIZE)
        phases = rows[:, None] / 25 + columns / 35 + torch.arange(3)[:, None, None]
        pattern = phases.sin() / 2 + 0.5
        error = (self(pattern[None])[0] - self._process(pattern)) / (white - black)[:, None, None]
        if not error.abs().mean() <= _MAX_PIXEL_ERROR:
            raise BadInput(
                f"{type(processor).__name__} does more than resize and normalize; "
                "write a model function that preprocesses in torch"
            )

    def forward(self, images: Tensor) -> Tensor:
        if (shape := tuple(images.shape[-2:])) not in self.sizes:
            self.sizes[shape] = tuple(self._process(torch.zeros(3, *shape)).shape[-2:])
        images = F.interpolate(images, self.sizes[shape], mode=self.interpolation, antialias=True)
        offset, gain = (images.new_tensor(v)[:, None, None] for v in (self.offset, self.gain))
        return images * gain + offset

    def _process(self, image: Tensor) -> Tensor:
        pixels = Image.fromarray((255 * image).round().byte().permute(1, 2, 0).numpy())
        return self.processor(images=pixels, return_tensors="pt", **self.options)["pixel_values"][0]


def _scale_size(processor: Any, image_size: int | None) -> dict[str, Any]:
    if not image_size:
        return {}
    size = {key: n for key, n in dict(processor.to_dict().get("size") or {}).items() if n}
    sides = [size[key] for key in _SHORT_SIDE_KEYS if key in size]
    if not (sides and processor.do_resize):
        raise BadInput(f"{type(processor).__name__} does not resize; remove 'image_size'")
    return {"size": {key: round(n * image_size / min(sides)) for key, n in size.items()}}
