"""A threat model: a change of exposure and white balance."""

import torch
from torch import Tensor

from harness import ThreatModel

_TOLERANCE = 1e-6  # of float32 rounding


def tint() -> ThreatModel:
    """Each channel changes by one offset of at most eps."""

    def measure(delta: Tensor) -> Tensor:
        spreads = delta.amax((-2, -1), True) - delta.amin((-2, -1), True)
        is_uniform = spreads.amax(-3, True) <= _TOLERANCE
        return delta.abs().amax((-3, -2, -1), True).where(is_uniform, torch.inf)

    def project(inputs: Tensor, clean: Tensor, eps: Tensor) -> Tensor:
        offsets = (inputs - clean).mean((-2, -1), True).clamp(-eps, eps)
        offsets = offsets.clamp(-clean.amin((-2, -1), True), 1 - clean.amax((-2, -1), True))
        return (clean + offsets).clamp(0, 1)

    def step(gradient: Tensor, eps: Tensor) -> Tensor:
        return eps * gradient.sum((-2, -1), True).sign()

    return ThreatModel(measure, project, step)
