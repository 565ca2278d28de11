"""The contract of a universal attack, and how its pattern is applied to any sample."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from harness.attacks.target import Target
from harness.attacks.traits import attack
from harness.errors import Violation
from harness.threat_models.lp import DENSE_NORMS, magnitude
from harness.threat_models.patch import PATCH_NORM, Windows
from harness.threat_models.validation import validate_attack_output, validate_perturbation


@dataclass(frozen=True)
class universal(attack):
    """Declares a universal attack, `(samples, eps, *, norm, **options)`, which returns a pattern.

    It runs once per model and budget on `FittingSamples`, and never sees a test sample. In linf
    and l2 the pattern is a perturbation of at most `samples.shape`, which is repeated to cover each
    image. In patch it is the patch's pixels, of that shape, which are put at a random location.
    """

    norms: Sequence[str] = (*DENSE_NORMS, PATCH_NORM)
    usual_steps: int = 1
    sample_count: int | Callable[..., int] = 1000
    """The most training samples that it gets. It may be a function of the options."""


class FittingBatch(NamedTuple):
    """Training samples for a universal attack."""

    target: Target
    apply: Callable[[Tensor], Tensor]
    """pattern -> the perturbed inputs of these samples. It is differentiable."""


@dataclass(frozen=True)
class FittingSamples:
    """The training samples of a universal attack."""

    shape: torch.Size
    """Of the largest pattern: ([views,] C, H, W)."""
    sample_values: int
    """The number of values that may be perturbed in one sample."""
    device: torch.device
    draw_batches: Callable[[int, int], Iterator[list[FittingBatch]]]
    """(step count, batch size) -> each step's random samples, as one batch per image size."""


def get_pattern_shape(sample_shape: torch.Size, eps: float, norm: str) -> torch.Size:
    if norm != PATCH_NORM:
        return sample_shape
    windows = Windows.create_square(torch.tensor(eps), sample_shape[-2:])
    return torch.Size([*sample_shape[:-2], int(windows.height), int(windows.width)])


def validate_pattern(pattern: Any, shape: torch.Size, eps: float, norm: str) -> Tensor:
    """Return `pattern` on the CPU, or raise `Violation` if it is outside the threat model."""
    if not isinstance(pattern, Tensor):
        raise Violation(f"the attack returned {type(pattern).__name__}, not a tensor")
    pattern = pattern.detach().float().cpu().contiguous()
    is_tile = norm != PATCH_NORM and pattern.shape[:-2] == shape[:-2] and pattern.numel()
    if pattern.shape != shape and not (is_tile and all(map(int.__le__, pattern.shape, shape))):
        limit = "" if norm == PATCH_NORM else "at most "
        shapes = f"{tuple(pattern.shape)}, expected {limit}{tuple(shape)}"
        raise Violation(f"the attack returned a pattern of the shape {shapes}")
    if norm == PATCH_NORM:
        return validate_attack_output(pattern, pattern)
    delta = repeat_pattern(pattern, shape[-2:])[None]
    validate_perturbation(delta, torch.zeros_like(delta), torch.tensor(eps), norm)
    return pattern


def apply_pattern(
    pattern: Tensor, clean: Tensor, eps: Tensor, norm: str, sites: Callable[[], Tensor]
) -> Tensor:
    """sites: returns the (N, 2) row and column of each patch's center."""
    size = clean.shape[-2:]
    if norm != PATCH_NORM:
        delta = repeat_pattern(pattern, size)
        if norm == "l2":  # a larger image than those that it was fitted on would exceed eps
            delta = delta * (eps / magnitude(delta.detach(), norm)).nan_to_num(1).clamp_max(1)
        return (clean + delta).clamp(0, 1)
    square = Windows.create_square(eps.flatten()[:1].cpu(), size)
    height, width = int(square.height), int(square.width)
    if pattern.shape[-2:] != (height, width) and height * width:
        images = pattern.reshape(-1, *pattern.shape[-3:])
        images = torch.nn.functional.interpolate(images, (height, width), mode="nearest-exact")
        pattern = images.view(*pattern.shape[:-2], height, width)
    perturbed = clean.clone()
    if height * width:
        y, x = sites().T
        corners = square.move_to(y - height // 2, x - width // 2, size)
        for row, (top, left) in enumerate(torch.stack(corners[:2], 1).tolist()):
            perturbed[row, ..., top : top + height, left : left + width] = pattern
    return perturbed


def repeat_pattern(pattern: Tensor, size: torch.Size) -> Tensor:
    """Tile `pattern` from the top left, to cover an image of `size`."""
    counts = [math.ceil(n / side) for n, side in zip(size, pattern.shape[-2:], strict=True)]
    return pattern.tile(counts)[..., : size[0], : size[1]]
