"""The defenses that make a smoothed classifier."""

from typing import Annotated

import torch
from pydantic import Field, PositiveInt
from torch import nn

from harness import Training, defense
from harness_smoothing.smoothed import Smoothed

Sigma = Annotated[float, Field(gt=0, le=5)]
ErrorRate = Annotated[float, Field(gt=0, lt=0.5)]
_Votes = Annotated[PositiveInt, Field(ge=16)]
_SIGMA, _VOTES, ALPHA = 0.25, 256, 0.001


@defense(needs=["logits"], reads_outputs=True)
def smoothing(
    model: nn.Module, *, sigma: Sigma = _SIGMA, votes: _Votes = _VOTES, alpha: ErrorRate = ALPHA
) -> nn.Module:
    """Predict the class that the model most often gives under Gaussian noise (Cohen et al. 2019).

    The noise has standard deviation `sigma`, and is not clipped. The model abstains, which counts
    as an error, if no class leads at the significance level `alpha` after `votes` noisy copies.
    """
    return Smoothed(model, sigma, votes, alpha)


@defense(needs=["logits"], reads_outputs=True)
def smoothing_training(
    model: nn.Module,
    training: Training,
    *,
    sigma: Sigma = _SIGMA,
    votes: _Votes = _VOTES,
    alpha: ErrorRate = ALPHA,
) -> nn.Module:
    """Train on images with Gaussian noise of standard deviation `sigma`, then apply `smoothing`."""
    model = training.fit(
        model, transform=lambda batch: batch.inputs + sigma * torch.randn_like(batch.inputs)
    )
    return Smoothed(model, sigma, votes, alpha)
