"""The contract of a threat model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from torch import Tensor

from harness.errors import BadInput


@dataclass(frozen=True)
class ThreatModel:
    """The perturbations that the evaluator accepts: those whose `measure` is at most eps.

    The last three dimensions of a tensor are one image. Each view has its own budget, and `eps`
    broadcasts against the images. A larger eps must allow all that a smaller one does.
    """

    measure: Callable[[Tensor], Tensor]
    """perturbation -> its size: (..., C, H, W) -> (..., 1, 1, 1). Infinity rejects it."""
    project: Callable[[Tensor, Tensor, Tensor], Tensor]
    """(inputs, clean, eps) -> the nearest accepted inputs in [0, 1]. `inputs` may have any
    values, and must not be modified."""
    step: Callable[[Tensor, Tensor], Tensor] = lambda gradient, eps: eps * gradient.sign()
    """(gradient, eps) -> an ascent step that is about as long as eps allows, before projection.
    The gradient is finite, and has L2 norm 1 or 0."""
    check_eps: Callable[[float], None] | None = None
    """Raises `BadInput` for an invalid eps."""


@dataclass(frozen=True)
class Corruptions:
    """A threat model without an adversary, whose eps is a severity from 1 to `severity_count`.

    It accepts only functions declared with `@corruption`, which have no access to the model. Its
    headline is the mean over them, and a higher severity does not include a lower one.
    """

    severity_count: int = 5

    def check_eps(self, eps: float) -> None:
        """Raise `BadInput` unless `eps` is a severity, or 0 for the clean input."""
        if eps not in range(self.severity_count + 1):
            raise BadInput(f"eps is a severity from 1 to {self.severity_count}, not {eps:g}")


class NormName(str):
    """The `norm` that an attack receives, by which `project` and others find the threat model."""

    threat_model: ThreatModel | Corruptions
    key: str  # of its code; empty if it is built in

    @classmethod
    def create(cls, name: str, threat_model: ThreatModel | Corruptions, key: str) -> Self:
        norm = cls(name)
        norm.threat_model, norm.key = threat_model, key
        return norm


def is_corruption_norm(norm: str) -> bool:
    return isinstance(norm, NormName) and isinstance(norm.threat_model, Corruptions)
