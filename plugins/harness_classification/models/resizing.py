"""A pretrained model's resize and crop, as a differentiable part of the model."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from harness import Wrapper

Size = tuple[int, int]


class Resized(Wrapper):
    """Resizes (an int is the shorter side), then center-crops. Images that already have the
    resulting size are taken as preprocessed.

    rounds_offset: round the crop's offset as torchvision does, instead of down.
    """

    def __init__(
        self,
        model: nn.Module,
        resize: int | Size | None,
        crop: Size | None,
        interpolation: str,
        rounds_offset: bool = True,
    ) -> None:
        super().__init__(model)
        self.resize, self.crop, self.rounds_offset = resize, crop, rounds_offset
        self.interpolation = "bilinear" if interpolation == "bilinear" else "bicubic"

    def forward(self, images: Tensor) -> Any:
        return self.model(images if images.shape[-2:] == self.crop else self.transform(images))

    def transform(self, images: Tensor) -> Tensor:
        sides, size = images.shape[-2:], self.resize
        if isinstance(size, int):
            size = size * sides[0] // min(sides), size * sides[1] // min(sides)
        if size and size != sides:
            images = F.interpolate(images, size, mode=self.interpolation, antialias=True)
        if not self.crop:
            return images
        rows, columns = (
            side - crop for side, crop in zip(images.shape[-2:], self.crop, strict=True)
        )
        top, left = (round(n / 2) if self.rounds_offset else n // 2 for n in (rows, columns))
        return F.pad(images, (-left, left - columns, -top, top - rows))
