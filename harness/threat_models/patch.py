"""The patch threat model: any change inside one square, whose area is the fraction eps."""

from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from harness.errors import BadInput
from harness.threat_models.sparse import compute_pixel_gains
from harness.threat_models.threat_model import ThreatModel

PATCH_NORM = "patch"
_AREA_TOLERANCE = 1e-6  # relative: 25/1024 in float32 must give a side of 5


class Windows(NamedTuple):
    """One rectangle per image, in pixels. The fields broadcast against the images."""

    top: Tensor
    left: Tensor
    height: Tensor
    width: Tensor

    @classmethod
    def create_square(cls, eps: Tensor, size: torch.Size) -> Self:
        """Return the largest patch that `eps` allows in an image of `size`, at its top left."""
        side = (eps * (size.numel() * (1 + _AREA_TOLERANCE))).sqrt().long()
        origin = torch.zeros_like(side)
        return cls(origin, origin, side.clamp_max(size[0]), side.clamp_max(size[1]))

    @classmethod
    def enclose_changes(cls, delta: Tensor) -> Self:
        """Return the bounding box of the nonzero values of each image; empty if there are none."""
        is_changed = (delta != 0).any(-3, keepdim=True)
        top, height = _find_extent(is_changed.any(-1, keepdim=True), -2)
        left, width = _find_extent(is_changed.any(-2, keepdim=True), -1)
        return cls(top, left, height, width)

    def move_to(self, top: Tensor, left: Tensor, size: torch.Size) -> Self:
        """Return these windows at the nearest corners that keep them inside an image of `size`."""
        return self._replace(
            top=top.long().clamp_min(0).minimum(size[0] - self.height),
            left=left.long().clamp_min(0).minimum(size[1] - self.width),
        )

    def compute_sums(self, values: Tensor) -> Tensor:
        """Return the sum of `values`, (..., 1, H, W), in a window of this size at each top left
        corner; -inf where it would leave the image."""
        sums = _sum_ranges(_sum_ranges(values, self.height, -2), self.width, -1)
        rows, columns = _get_coordinates(size := values.shape[-2:], values.device)
        is_inside = (rows + self.height <= size[0]) & (columns + self.width <= size[1])
        return sums.where(is_inside, -torch.inf)

    def create_mask(self, size: torch.Size) -> Tensor:
        """Return a boolean mask, (..., 1, H, W), that is true inside the windows."""
        rows, columns = _get_coordinates(size, self.top.device)
        in_rows = (rows >= self.top) & (rows < self.top + self.height)
        return in_rows & ((columns >= self.left) & (columns < self.left + self.width))


def _get_coordinates(size: torch.Size, device: torch.device) -> tuple[Tensor, Tensor]:
    return torch.arange(size[0], device=device)[:, None], torch.arange(size[1], device=device)


def _find_extent(mask: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Return the first true index along `dim`, and the length up to the last."""
    first, last = (values.byte().argmax(dim, keepdim=True) for values in (mask, mask.flip(dim)))
    return first, (mask.shape[dim] - last - first) * mask.any(dim, keepdim=True)


def _sum_ranges(values: Tensor, length: Tensor, dim: int) -> Tensor:
    """Return the sum of the `length` values that start at each index of `dim`, -2 or -1."""
    totals = F.pad(values.cumsum(dim), (1, 0) if dim == -1 else (0, 0, 1, 0))
    starts = _get_coordinates(values.shape[-2:], values.device)[dim]
    ends = (starts + length).clamp_max(count := values.shape[dim]).expand_as(values)
    return totals.gather(dim, ends) - totals.narrow(dim, 0, count)


def _measure_area(delta: Tensor) -> Tensor:
    windows = Windows.enclose_changes(delta)
    return windows.height.maximum(windows.width).square().to(delta) / delta.shape[-2:].numel()


def _project_patch(inputs: Tensor, clean: Tensor, eps: Tensor) -> Tensor:
    """Keep the square whose clipped values bring the result nearest to `inputs`."""
    square = Windows.create_square(eps, size := clean.shape[-2:])
    sums = square.compute_sums(compute_pixel_gains(inputs, clean))
    index = sums.flatten(-2).argmax(-1)[..., None, None]
    windows = square.move_to(index // size[1], index % size[1], size)
    return inputs.clamp(0, 1).where(windows.create_mask(size), clean)


def check_patch_pixels(eps: Tensor, size: torch.Size) -> None:
    """Reject a positive `eps` whose patch has no pixel, since any model would appear robust."""
    if len(empty := eps[(eps > 0) & (Windows.create_square(eps, size).height == 0)]):
        problem = f"a patch of eps {empty.min():g} is smaller than a pixel"
        image, minimum = f"{size[0]} x {size[1]}", f"1/{size.numel()}"
        raise BadInput(f"{problem} of {image} images; the minimum is {minimum}")


def _check_area(eps: float) -> None:
    if eps > 1:
        hint = f"did you mean {eps / 100:g}, which is {eps:g}%?"
        raise BadInput(f"eps is the patch's fraction of the image's area, not {eps:g}; {hint}")


PATCH = ThreatModel(
    _measure_area, _project_patch, lambda gradient, eps: gradient.sign(), _check_area
)
