"""Label-preserving augmentations for the `augment` key of a training recipe."""

from dataclasses import replace

import torch
from torch.nn import functional as F

from harness import Batch, per_row


def flip(batch: Batch) -> Batch:
    """Flip each image horizontally with probability 0.5."""
    images = batch.inputs
    is_flipped = per_row(torch.rand(len(images)).to(images.device) < 0.5, images)
    return replace(batch, inputs=images.flip(-1).where(is_flipped, images))


def shift(batch: Batch) -> Batch:
    """Translate each image by up to 1/8 of its size: CIFAR's standard zero-padded random crop."""
    count, _, height, width = batch.inputs.shape
    padding = max(1, min(height, width) // 8)
    crops = F.pad(batch.inputs, [padding] * 4).unfold(2, height, 1).unfold(3, width, 1)
    top, left = torch.randint(2 * padding + 1, (2, count))
    return replace(batch, inputs=crops[torch.arange(count), :, top, left].contiguous())
