"""A gradient through a purifier, for which the identity is a poor approximation.

A projection, a proximal operator and a denoiser have a symmetric Jacobian J. So the gradient
J^T g equals J g, which is the purifier's finite difference along g.
"""

from typing import Any

from torch import Tensor, nn

from harness.surrogates.shadow_contexts import repeat_random_values
from harness.surrogates.shadow_graph import ShadowGraph, Site

_STEP_RMS = 2 / 255


class PurifierSurrogate(nn.Module):
    """`surrogate` treats the purifier of `model` as a line. `slopes` has its slope, by site."""

    def __init__(self, surrogate: nn.Module, model: nn.Module, slopes: dict[Site, float]) -> None:
        super().__init__()
        self.surrogate, self.model, self.slopes = surrogate, model, slopes

    def forward(self, inputs: Tensor, *extra_views: Tensor, **context: Any) -> Any:
        def purify(images: Tensor) -> Tensor:
            reader = _OutputReader(self.slopes, images)
            with repeat_random_values(images):
                reader.run(self.model, (images.clamp(0, 1),), context)
            return reader.output

        def multiply_jacobian(gradient: Tensor) -> Tensor:
            rms = gradient.square().mean(list(range(1, gradient.dim())), keepdim=True).sqrt()
            step = _STEP_RMS / rms.clamp_min(1e-20)
            high, low = (purify(clean + sign * step * gradient) for sign in (1, -1))
            return (high - low) / (2 * step)

        clean, inputs = inputs.detach(), inputs.view_as(inputs)
        if inputs.requires_grad and not extra_views:
            inputs.register_hook(multiply_jacobian)
        return self.surrogate(inputs, *extra_views, **context)


class _OutputReader(ShadowGraph):
    """Keeps the last input-sized argument at a site of `slopes`, divided by its slope."""

    def __init__(self, slopes: dict[Site, float], inputs: Tensor) -> None:
        super().__init__()
        self.slopes, self.output = slopes, inputs

    def visit_argument(self, site: Site, value: Tensor) -> None:
        if site in self.slopes and value.numel() == self.output.numel():
            self.output = value.detach().reshape_as(self.output) / self.slopes[site]

    def visit_result(self, *_: Any, **__: Any) -> None:
        return None
