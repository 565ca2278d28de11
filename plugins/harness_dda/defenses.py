"""The `dda` defense and its random-noise control."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor, nn

from harness import Attack, BadInput, Training, Upstream, defense
from harness_dda.bank import Bank
from harness_dda.transform import (
    DEFAULT_PROBABILITY,
    DeltaAugment,
    Fit,
    add_perturbations,
    scale_to_norm,
)

Probability = Annotated[float, Field(gt=0, le=1)]
_ATTACK = Attack.default(use="fgsm", norm="linf", eps={"linf": 0.3, "l2": 0.5})


def _check_source(upstream: Any = None, bank: Path | None = None, **options: Any) -> None:
    if (upstream is None) == (bank is None):
        raise BadInput(
            "give either a saved 'bank', or the 'upstream' to generate it from, as in "
            "upstream: {dataset: {use: imagenet, root: ...}, model: resnet18}"
        )
    if bank and "attack" in options:
        raise BadInput("a saved 'bank' already fixes the attack and eps; remove 'attack' and 'eps'")
    if bank:
        Bank.load(bank)


def _check_optional_source(upstream: Any = None, bank: Path | None = None, **options: Any) -> None:
    if upstream or bank:
        _check_source(upstream, bank, **options)


@defense(check=_check_source)
def dda(
    model: nn.Module,
    training: Training,
    *,
    upstream: Upstream | None = None,
    attack: Attack = _ATTACK,
    bank: Path | None = None,
    share: Probability = DEFAULT_PROBABILITY,
    fit: Fit = "crop",
) -> nn.Module:
    """Attack an `upstream` model once, and add the perturbations to the training images.

    `bank` is a file from `harness export`, and replaces `upstream` and `attack`. `share` is the
    probability that an image is perturbed. `fit` matches a perturbation to the image size: by a
    random `crop`, or by a `resize` that restores its norm.
    """
    augment = DeltaAugment(bank or _create_bank(training, upstream, attack), share=share, fit=fit)
    return training.fit(model, transform=lambda batch: augment(batch.inputs))


@defense(check=_check_optional_source)
def dda_noise(
    model: nn.Module,
    training: Training,
    *,
    upstream: Upstream | None = None,
    attack: Attack = _ATTACK,
    bank: Path | None = None,
    share: Probability = DEFAULT_PROBABILITY,
    fit: Fit = "crop",
) -> nn.Module:
    """Train as `dda` with the same options does, with random signs instead of its perturbations.

    Each perturbation keeps its magnitudes, and so its RMS. If DDA does no better, their structure
    adds nothing. Without `upstream` or `bank`, the magnitudes are uniform, with norm `eps`.
    """

    def sample_magnitudes(*shape: int) -> Tensor:
        return scale_to_norm(torch.ones(shape), attack.norm, attack.eps)

    sample: Callable[..., Tensor] = sample_magnitudes
    if upstream or bank:
        sample = DeltaAugment(bank or _create_bank(training, upstream, attack), fit=fit).sample

    def sample_noise(*shape: int) -> Tensor:
        return sample(*shape) * (2 * torch.randint(2, shape, dtype=torch.float32) - 1)

    return training.fit(
        model, transform=lambda batch: add_perturbations(batch.inputs, sample_noise, share)
    )


def _create_bank(training: Training, upstream: Upstream | None, attack: Attack) -> Path:
    assert upstream

    def write_bank(path: Path) -> None:
        deltas = (attack(target, images) - images for target, images in upstream.batches())
        Bank.from_batches(deltas, attack.norm, attack.eps).save(path)

    return training.file("bank.safetensors", upstream.key + attack.key, write_bank)
