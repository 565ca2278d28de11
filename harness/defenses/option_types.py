"""Option types that take grid entries, so that a defense can use any other component."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, cast

from torch import Tensor, nn

from harness.attacks.target import Target
from harness.models.modes import freeze_weights
from harness.threat_models.lp import Norm, per_row, project
from harness.threat_models.validation import validate_attack_output, validate_perturbation


class Defense:
    """The type of an option that takes defense entries: `of: Sequence[Defense]`.

    Each is a callable that takes a model and returns the defended model.
    """

    def __init__(self, apply: Callable[[nn.Module], nn.Module]) -> None:
        self._apply = apply

    def __call__(self, model: nn.Module) -> nn.Module:
        return self._apply(model)


@dataclass(frozen=True)
class Attack:
    """The type of an option that takes an attack entry, with its `norm` and `eps`.

    `norm` and `eps` may also be given in the defense's entry.
    """

    norm: Norm
    eps: float
    key: str
    """A cache key that depends on the attack's code, options, norm and eps."""
    _function: Callable[..., Tensor]
    _is_minimal: bool

    @staticmethod
    def default(**entry: Any) -> "Attack":
        """Declare the option's default entry. An attack entry without an `eps` gets this one's
        for its norm, so give one per norm: `eps={"linf": "8/255", "l2": 0.5}`."""
        return cast(Attack, entry)

    def __call__(self, target: Target, inputs: Tensor) -> Tensor:
        """Return the perturbed `inputs`, after the same validation as in an evaluation."""
        eps = per_row(inputs.new_full((len(inputs),), self.eps * target.eps_scale), inputs)
        budget = [] if self._is_minimal else [eps.clone()]
        with freeze_weights(target.real_model):
            output = self._function(target, inputs.clone(), *budget)
        perturbed = validate_attack_output(output, inputs)
        if self._is_minimal:
            perturbed = project(perturbed, inputs, eps, self.norm)
        validate_perturbation(perturbed, inputs, eps, self.norm)
        return perturbed


@dataclass(frozen=True)
class Upstream:
    """The type of an option that takes another model with its data, as a mapping of entries:
    `dataset`, `model`, and optionally `defense` and `images`."""

    key: str
    """A cache key that depends on the model and the images."""
    batches: Callable[[], Iterator[tuple[Target, Tensor]]]
    """Builds or trains the model, and yields (target, inputs) per batch. No row stops early."""
