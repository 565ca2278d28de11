"""The perturbations that an attack may make, and the validation of its output against them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from harness.errors import Violation
from harness.storage.schemas import ThreatLabels
from harness.threat_models.lp import magnitude, project, round_to_8_bits
from harness.threat_models.threat_model import is_corruption_norm

PIXEL_TOLERANCE = 1e-6  # a few float32 roundings of a value near 1
RELATIVE_TOLERANCE = 1e-5
CONSISTENT_VIEWS = "consistent"
Renderer = Callable[[Tensor, Tensor, Any], Tensor]


@dataclass(frozen=True)
class ThreatSpec:
    """Inputs are (N, C, H, W) or (N, views, C, H, W), and `eps` broadcasts against them."""

    norm: str
    is_eight_bit: bool = False
    view_index: int | None = None  # the only view that may be perturbed; None for all
    view_name: str = ""
    is_universal: bool = False
    renderer: Renderer | None = field(default=None, compare=False)
    """For consistent views, the task's function that derives all of them from the perturbed one."""

    @property
    def labels(self) -> ThreatLabels:
        """The `norm` and `threat` columns of a result row."""
        views = "consistent views" if self.renderer else f"{self.view_name} view"
        restrictions = ["universal"] * self.is_universal + [views] * (self.view_index is not None)
        return {
            "norm": str(self.norm),
            "threat": " ".join(restrictions + ["8-bit"] * self.is_eight_bit),
        }

    @property
    def is_corruption(self) -> bool:
        return is_corruption_norm(self.norm)

    def select_views(self, inputs: Tensor) -> Tensor:
        """Return the part of `inputs` that may be perturbed."""
        index = self.view_index
        return inputs if index is None else inputs[:, index : index + 1]

    def merge_views(self, perturbed: Tensor, clean: Tensor) -> Tensor:
        """Invert `select_views`, taking the other views from `clean`."""
        if (index := self.view_index) is None:
            return perturbed
        return torch.cat([clean[:, :index], perturbed, clean[:, index + 1 :]], 1)

    def complete_views(self, perturbed: Tensor, clean: Tensor, truth: Any) -> Tensor:
        """Return all views that the model gets for the perturbed ones of `select_views`."""
        if self.renderer:
            return self.renderer(perturbed, clean, truth)
        return self.merge_views(perturbed, clean)

    def render_views(self, perturbed: Tensor, clean: Tensor, truth: Any) -> Tensor:
        """Return the inputs to score for the result of `validate`."""
        if not self.renderer:
            return perturbed
        views = self.renderer(self.select_views(perturbed), clean, truth)
        views = validate_attack_output(views, clean)
        return _round_pixels(views).where(views != clean, clean) if self.is_eight_bit else views

    def project_minimal(self, adversarial: Tensor, clean: Tensor, eps: Tensor) -> Tensor:
        """Project the result of a minimum-norm attack onto the ball of radius `eps`."""
        if self.is_eight_bit:  # rounding would undo a perturbation just past the boundary
            delta = adversarial - clean
            scale = eps / magnitude(delta, self.norm).clamp_min(1e-12)
            adversarial = clean + scale.clamp_min(1) * delta
        return project(adversarial, clean, eps, self.norm)

    def validate(self, perturbed: Tensor, clean: Tensor, eps: Tensor) -> tuple[Tensor, Tensor]:
        """Return the inputs to score and their perturbation norms (N,), or raise `Violation`."""
        if self.is_corruption:
            return _round_pixels(perturbed) if self.is_eight_bit else perturbed, eps.flatten()
        norms = validate_perturbation(perturbed, clean, eps, self.norm)
        if not self.is_eight_bit:
            return perturbed, norms
        perturbed = round_to_8_bits(perturbed, clean, eps, self.norm)
        return perturbed, validate_perturbation(perturbed, clean, eps, self.norm)


def _round_pixels(inputs: Tensor) -> Tensor:
    return (inputs * 255).round_().div_(255)


def validate_attack_output(perturbed: Any, clean: Tensor) -> Tensor:
    if not isinstance(perturbed, Tensor):
        raise Violation(f"the attack returned {type(perturbed).__name__}, not a tensor")
    if perturbed.shape != clean.shape:
        shapes = f"{tuple(perturbed.shape)} for inputs of {tuple(clean.shape)}"
        raise Violation(f"the attack returned the shape {shapes}")
    perturbed = perturbed.detach().to(clean).contiguous()
    low, high = map(float, perturbed.aminmax())
    if not -torch.inf < low <= high < torch.inf:
        raise Violation("the attack returned NaN or infinite pixels")
    if low < -PIXEL_TOLERANCE or high > 1 + PIXEL_TOLERANCE:
        raise Violation(f"attack output is outside [0, 1]: min={low:g}, max={high:g}")
    return perturbed


def compute_perturbation_norm(perturbed: Tensor, clean: Tensor, norm: str) -> Tensor:
    """Return the (N,) perturbation norms, each the maximum over the sample's views."""
    sizes = magnitude(perturbed - clean, norm)
    if sizes.shape != (expected := (*clean.shape[:-3], 1, 1, 1)):
        raise Violation(f"the measure of {norm} has the shape {tuple(sizes.shape)}, not {expected}")
    return sizes.flatten(1).amax(1).to(clean)


def add_tolerance(eps: Tensor, clean: Tensor, norm: str) -> Tensor:
    """Return the largest perturbation norm that the evaluator accepts for the budget `eps`."""
    limits = eps + PIXEL_TOLERANCE
    if norm == "l2":  # each pixel of clean + delta rounds by up to 2**-24
        limits += eps * RELATIVE_TOLERANCE + clean.shape[-3:].numel() ** 0.5 * 2**-24
    elif norm != "linf":
        limits += eps * RELATIVE_TOLERANCE + (norm == "l1") * clean.shape[-3:].numel() * 2**-24
    return limits


def validate_perturbation(perturbed: Tensor, clean: Tensor, eps: Tensor, norm: str) -> Tensor:
    norms, eps = compute_perturbation_norm(perturbed, clean, norm), eps.flatten()
    limits = add_tolerance(eps, clean, norm)
    if not (norms <= limits).all():  # a third party's measure may be NaN
        row = (norms - limits).argmax()
        raise Violation(
            f"attack output exceeds eps: {norm} norm of the perturbation is {norms[row]:.6g}, "
            f"eps={eps[row]:.6g}"
        )
    return norms
