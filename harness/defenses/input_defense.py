"""A defense that transforms a model's input images."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from harness.models.wrappers import Wrapper, apply_straight_through


class InputDefense(Wrapper):
    """A model that first applies `transform` to each of its inputs, (N, C, H, W) in [0, 1].

    is_random: attacks average over Monte Carlo samples (EOT), and the evaluator scores the mean.
        Any module can declare the same with an attribute `is_random = True`.
    differentiable: if false, the backward pass treats `transform` as the identity (BPDA).
    """

    def __init__(
        self,
        model: nn.Module,
        transform: Callable[[Tensor], Tensor],
        *,
        is_random: bool = False,
        differentiable: bool = True,
    ) -> None:
        super().__init__(model)
        self.transform = transform
        self.is_random, self.differentiable = is_random, differentiable

    def forward(self, *views: Tensor, **others: Any) -> object:
        """Call the model on the transformed `views`, with the keywords `others` unchanged."""
        return self.model(*map(self._apply_transform, views), **others)

    def _apply_transform(self, images: Tensor) -> Tensor:
        if self.differentiable:
            return self.transform(images)
        with torch.no_grad():
            transformed = self.transform(images.detach())
        return apply_straight_through(transformed, images)
