"""Compare the gradients of modules that share a forward pass. It needs no labels."""

import warnings
from functools import cache

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from harness.models.crops import Forward
from harness.surrogates.shadow_contexts import suppress_model_errors
from harness.utils.pytree import list_tensors

_EPS, _STEPS = 4 / 255, 3


class GradientScorer:
    """The objective is a fixed random projection of the output on the probe `inputs`."""

    def __init__(self, forward: Forward, inputs: Tensor) -> None:
        self._forward, self._inputs = forward, inputs
        self.compute_gradient = cache(lambda model: self._backpropagate(model, inputs))
        self.compute_gain = cache(self._compute_gain)

    def has_same_gradient(
        self, first: nn.Module, second: nn.Module, min_cosine: float = 0.999
    ) -> bool:
        gradients = [self.compute_gradient(model).flatten().double() for model in (first, second)]
        cosine = F.cosine_similarity(gradients[0], gradients[1], 0, 1e-150)
        return gradients[0].equal(gradients[1]) or bool(cosine > min_cosine)

    def _compute_gain(self, model: nn.Module) -> float:
        """The increase of the objective after a few signed steps along the model's gradient."""
        inputs, gradient = self._inputs, self.compute_gradient(model)
        for step in range(_STEPS):
            gradient = self._backpropagate(model, inputs) if step else gradient
            inputs = inputs + _EPS / 2 * gradient.sign()
            inputs = inputs.clamp(self._inputs - _EPS, self._inputs + _EPS).clamp(0, 1)
        with torch.no_grad():
            before, after = (self._compute_objective(model, x) for x in (self._inputs, inputs))
        return float((after - before).nan_to_num(0).clamp_min(0))

    def _compute_objective(self, model: nn.Module, inputs: Tensor) -> Tensor:
        generator, total = torch.Generator().manual_seed(0), inputs.new_zeros(())
        for output in list_tensors(self._forward(model, inputs)):
            # Attacks move whole regions of a dense map, so neighboring pixels share a weight.
            shape = output.shape if output.dim() < 3 else (*output.shape[:-2], 1, 1)
            weights = torch.randn(shape, generator=generator).to(inputs)
            total = total + (weights * output).nan_to_num(0, 0, 0).sum()
        return total

    def _backpropagate(self, model: nn.Module, inputs: Tensor) -> Tensor:
        inputs = inputs.detach().requires_grad_()
        with suppress_model_errors(), torch.enable_grad(), warnings.catch_warnings(action="ignore"):
            [gradient] = torch.autograd.grad(self._compute_objective(model, inputs), inputs)
            return gradient.nan_to_num(0, 0, 0)
        return torch.zeros_like(inputs)  # the model has no gradient
