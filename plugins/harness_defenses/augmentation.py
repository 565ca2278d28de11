"""Standard training, with and without torchvision's augmentation policies."""

from collections.abc import Callable
from typing import Annotated, Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torchvision.transforms import v2

from harness import Training, defense

_GROUP_COUNT = 64


def standard(model: nn.Module, training: Training) -> nn.Module:
    """Standard training, with no augmentation other than the recipe's `augment`."""
    return training.fit(model)


@defense(needs=["logits"])
def randaugment(
    model: nn.Module,
    training: Training,
    *,
    operations: PositiveInt = 2,
    magnitude: Annotated[int, Field(ge=0, le=30)] = 9,
) -> nn.Module:
    """Train with RandAugment (Cubuk et al. 2020), at torchvision's defaults."""
    policies = [v2.RandAugment(1, magnitude)] * operations
    return training.fit(model, transform=lambda batch: augment_in_groups(batch.inputs, policies))


@defense(needs=["logits"])
def autoaugment(
    model: nn.Module,
    training: Training,
    *,
    policy: Literal["cifar10", "imagenet", "svhn"] = "cifar10",
) -> nn.Module:
    """Train with one of AutoAugment's learned policies (Cubuk et al. 2019)."""
    policies = [v2.AutoAugment(v2.AutoAugmentPolicy(policy))]
    return training.fit(model, transform=lambda batch: augment_in_groups(batch.inputs, policies))


def augment_in_groups(images: Tensor, policies: list[Callable[[Tensor], Tensor]]) -> Tensor:
    """Apply `policies` in sequence, each with one call per random group of images.

    torchvision samples its parameters once per call. Each image keeps the distribution of per-image
    calls, and a batch still has dozens of distinct parameters, with far fewer calls.
    """
    pixels = (images * 255).round_().to(torch.uint8)
    for policy in policies:
        for rows in torch.randperm(len(pixels)).to(pixels.device).chunk(_GROUP_COUNT):
            pixels.index_copy_(0, rows, policy(pixels.index_select(0, rows)))
    return pixels / 255
