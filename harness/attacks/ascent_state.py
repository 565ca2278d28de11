"""The state that an update rule of the ascent loop receives."""

from dataclasses import dataclass, field

from torch import Tensor

from harness.attacks.target import Target
from harness.threat_models.lp import get_box_bounds, project, step_inputs


@dataclass
class Climb:
    """The ascent state of the active rows, which the update rule `move` receives at each step."""

    target: Target
    norm: str
    step: int  # counts from 0
    clean: Tensor
    eps: Tensor
    inputs: Tensor
    loss: Tensor
    fooled: Tensor
    gradient: Tensor
    memory: dict[str, Tensor] = field(default_factory=dict)
    """The optimizer state: per-row tensors of `move`. The loop removes their finished rows."""

    def project(self, inputs: Tensor) -> Tensor:
        """Project `inputs` onto the eps-ball and [0, 1]. `inputs` may be overwritten."""
        if self.norm != "linf":
            return project(inputs, self.clean, self.eps, self.norm)
        if "_low" not in self.memory:
            self.memory["_low"], self.memory["_high"] = get_box_bounds(self.clean, self.eps)
        return inputs.clamp_(self.memory["_low"], self.memory["_high"])

    def stepped(self, size: Tensor, gradient: Tensor | None = None) -> Tensor:
        """Return the projected inputs after a steepest-ascent step of length `size`."""
        gradient = self.gradient if gradient is None else gradient
        return self.project(step_inputs(self.inputs, gradient, size, self.eps, self.norm))
