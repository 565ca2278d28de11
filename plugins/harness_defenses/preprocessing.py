"""Defenses that transform the input. Each declares its traits, and attacks adapt to them."""

import io
from typing import Annotated

import numpy as np
import torch
from PIL import Image
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from harness import BadInput, InputDefense, defense, random_like


def jpeg(model: nn.Module, *, quality: Annotated[int, Field(ge=1, le=100)] = 75) -> nn.Module:
    """Encode and decode with a real JPEG codec (Dziugaite et al. 2016). Attacks use BPDA."""

    def encode_and_decode(pixels: np.ndarray) -> np.ndarray:
        file = io.BytesIO()
        Image.fromarray(pixels.squeeze(2) if pixels.shape[2] == 1 else pixels).save(
            file, "jpeg", quality=quality
        )
        return np.atleast_3d(np.asarray(Image.open(file, formats=["JPEG"])))

    def compress(images: Tensor) -> Tensor:
        if images.shape[1] not in (1, 3):
            raise BadInput(f"JPEG takes 1 or 3 channels, not {images.shape[1]}")
        pixels = (images.clamp(0, 1) * 255).round().byte().permute(0, 2, 3, 1).contiguous().cpu()
        decoded = torch.from_numpy(np.stack([encode_and_decode(image) for image in pixels.numpy()]))
        return decoded.permute(0, 3, 1, 2).contiguous().to(images) / 255

    return InputDefense(model, compress, differentiable=False)


def bit_depth(model: nn.Module, *, bits: Annotated[int, Field(ge=1, le=8)] = 4) -> nn.Module:
    """Quantize each channel to 2**bits levels (Xu et al. 2018). Attacks use BPDA."""
    scale = 2**bits - 1
    return InputDefense(
        model, lambda images: (images * scale).round() / scale, differentiable=False
    )


def gaussian_noise(
    model: nn.Module, *, sigma: Annotated[float, Field(gt=0, le=1)] = 0.05
) -> nn.Module:
    """Add noise of standard deviation `sigma`, and clip to [0, 1]. Attacks use EOT."""

    def add_noise(images: Tensor) -> Tensor:
        return (images + sigma * random_like(images, "normal")).clamp(0, 1)

    return InputDefense(model, add_noise, is_random=True)


@defense(needs=["logits"])
def resize_pad(
    model: nn.Module, *, smallest: Annotated[float, Field(gt=0, le=1)] = 0.9
) -> nn.Module:
    """Downscale by a random factor in [`smallest`, 1], and zero-pad at a random offset.

    Xie et al. (2018) upscale instead; downscaling keeps the model's input size. It moves the image
    content, so it supports only tasks without spatial outputs. Attacks use EOT.
    """

    def downscale(images: Tensor) -> Tensor:
        uniform = random_like(images.new_empty(len(images), 3))
        zoom = 1 / (smallest + (1 - smallest) * uniform[:, :1, None])
        shift = (zoom - 1) * (2 * uniform[:, 1:, None] - 1)
        matrix = torch.cat([zoom * torch.eye(2, device=images.device), shift], 2)
        grid = F.affine_grid(matrix, list(images.shape), align_corners=False)
        return F.grid_sample(images, grid, align_corners=False)

    return InputDefense(model, downscale, is_random=True)
