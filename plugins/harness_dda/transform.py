"""Equation 4 of the paper, as a torchvision-style transform:

transform = v2.Compose([v2.ToImage(), DeltaAugment("bank.safetensors"), ...])
"""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from harness import BadInput, Norm, magnitude
from harness_dda.bank import Bank

Fit = Literal["crop", "resize"]
DEFAULT_PROBABILITY = 0.5  # with 1, a model never trains on a clean image
_RANGE_TOLERANCE = 1e-4  # a resize may overshoot [0, 1] by rounding


class DeltaAugment:
    """Add a perturbation sampled from `bank` to each image, and clip to [0, 1].

    It takes a PIL image, or a (..., C, H, W) tensor of uint8 or of floats in [0, 1], and returns
    the same type. Each image of a batch, and each view of a pair, is sampled independently with
    torch's global generator. Apply it before `Normalize`.

    share: the probability that an image is perturbed.
    fit: how a perturbation is matched to the image size. `crop` takes a random crop, after tiling
        if it is too small. `resize` interpolates it, and then restores the bank's norm.
    """

    def __init__(
        self, bank: Bank | str | Path, *, share: float = DEFAULT_PROBABILITY, fit: Fit = "crop"
    ) -> None:
        if not 0 <= share <= 1 or fit not in ("crop", "resize"):
            raise BadInput(f"'share' is in [0, 1] and 'fit' crop or resize, not {share} and {fit}")
        self.bank = bank if isinstance(bank, Bank) else Bank.load(bank)
        self.share, self.fit = share, fit
        self._resized = self.bank.perturbations[:0]

    def __call__(self, images: Any) -> Any:
        if isinstance(images, Image.Image):
            from torchvision.transforms.functional import pil_to_tensor, to_pil_image

            converted = images if images.mode == "L" else images.convert("RGB")
            return to_pil_image(self(pil_to_tensor(converted)))
        if not isinstance(images, Tensor) or images.dim() < 3:
            raise BadInput("DeltaAugment takes a PIL image or a (..., C, H, W) tensor")
        if images.dtype == torch.uint8:
            return self(images / 255).mul_(255).round_().to(torch.uint8)
        low, high = map(float, images.aminmax())
        if low < -_RANGE_TOLERANCE or high > 1 + _RANGE_TOLERANCE:
            raise BadInput(
                f"pixels span [{low:g}, {high:g}], not [0, 1]; put DeltaAugment before Normalize"
            )
        return add_perturbations(images, self.sample, self.share)

    def sample(self, count: int, channels: int, height: int, width: int) -> Tensor:
        """Return random perturbations from the bank, fitted to this shape."""
        bank = self.bank
        source = bank.perturbations if self.fit == "crop" else self._resize_bank(height, width)
        if channels != 1 and source.shape[1] not in (1, channels):
            raise BadInput(f"the bank has {source.shape[1]} channels, and the images {channels}")
        deltas = _sample_crops(source[:, :channels], count, height, width)
        deltas = deltas.expand(-1, channels, -1, -1)
        # Cropping reduces the L2 norm.
        return scale_to_norm(deltas, bank.norm, bank.eps) if bank.norm == "l2" else deltas

    def _resize_bank(self, height: int, width: int) -> Tensor:
        bank = self.bank
        if not len(self._resized) or self._resized.shape[2:] != (height, width):
            resized = F.interpolate(
                bank.perturbations, (height, width), mode="bilinear", antialias=True
            )
            self._resized = scale_to_norm(resized, bank.norm, bank.eps)
        return self._resized


def add_perturbations(images: Tensor, sample: Callable[..., Tensor], probability: float) -> Tensor:
    """Add `sample(count, channels, height, width)` to `images`, each with `probability`."""
    deltas = sample(images.shape[:-3].numel(), *images.shape[-3:])
    if probability < 1:
        deltas = deltas * (torch.rand(len(deltas), 1, 1, 1) < probability)
    return (images + deltas.to(images).reshape(images.shape)).clamp_(0, 1)


def scale_to_norm(deltas: Tensor, norm: Norm, eps: float) -> Tensor:
    return deltas * (eps / magnitude(deltas, norm).clamp_min(1e-12))


def _sample_crops(source: Tensor, count: int, height: int, width: int) -> Tensor:
    rows = torch.randint(len(source), (count,))
    repeats = [
        1 if requested <= available else math.ceil(requested / available) + 1
        for requested, available in zip((height, width), source.shape[2:], strict=True)
    ]
    if repeats != [1, 1]:  # tile only the sampled rows
        source, rows = source[rows].repeat(1, 1, *repeats), torch.arange(count)
    crops = source.unfold(2, height, 1).unfold(3, width, 1)
    top, left = (torch.randint(positions, (count,)) for positions in crops.shape[2:4])
    return crops[rows, :, top, left]
