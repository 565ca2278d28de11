"""Finite-difference check of Jacobian-vector products, which some operators silently drop."""

import copy
import math
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from harness import BadInput, Features, Task, features_of, holding, tapped_network
from harness_smoothstereo.activations import override_inner_activations
from harness_smoothstereo.decompositions import use_decompositions
from harness_smoothstereo.terms import Linearization, compute_norm

_PROBE_SIZE = 96, 192
# (dtype, finite-difference step, relative tolerance). In float32 no step avoids both rounding error
# and crossing a ReLU's kink, so it is only the fallback for models that reject float64.
_PRECISIONS = (torch.float64, 1e-9, 1e-3), (torch.float32, 1e-4, 0.2)
_DIRECTION_COUNT = 3
_verified: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()  # True: also in the weights


def verify_jvps(
    task: Task, model: nn.Module, inputs: Tensor, ground_truth: Any = None, in_weights: bool = False
) -> None:
    """Check each network once, without its input defenses, whose gradients are surrogates.

    `ground_truth` is that of one sample, for a task with a `context`. `in_weights` also checks the
    JVPs' gradient in the weights, which only training uses.
    """
    network = tapped_network(model)
    if network in _verified and _verified[network] >= in_weights:
        return
    views = [len(task.views)] if task.views else inputs.shape[1:-3]
    last_error = None
    for dtype, step, tolerance in _PRECISIONS:
        for size in (_PROBE_SIZE, inputs.shape[-2:]):
            generator = torch.Generator().manual_seed(0)
            clean, delta = torch.rand(2, 1, *views, inputs.shape[-3], *size, generator=generator)
            point = torch.stack([clean, delta - 0.5]).to(inputs.device)
            try:
                setup = task, network, ground_truth, point.to(dtype), step
                errors = _compute_errors(*setup, in_weights and dtype == torch.float64)
            except Exception as error:  # the model may accept only one size or dtype
                last_error = error
                continue
            _validate_errors(errors, tolerance)
            _verified[network] = in_weights
            return
    order = "second and third" if in_weights else "second"
    raise BadInput(
        f"SmoothStereo requires {order} derivatives of the tapped features, but: {last_error}"
    ) from last_error


def _compute_errors(
    task: Task, network: nn.Module, ground_truth: Any, point: Tensor, step: float, in_weights: bool
) -> dict[str, float]:
    clean, delta = point
    clone = copy.deepcopy(network).to(clean.dtype).eval().requires_grad_(False)

    def extract_features(inputs: Tensor) -> Features:
        return features_of(clone, lambda: task.prediction(clone, inputs.clone(), ground_truth))

    # The step is tuned for the model's own activations, not for their smooth replacements.
    errors: dict[str, float] = {}
    with torch.no_grad(), holding(clone), override_inner_activations(), use_decompositions():
        jvps = Linearization(extract_features, clean).compute_jvps(delta)
        upper, lower = (extract_features(clean + h * delta) for h in (step, -step))
        if in_weights and list(clone.parameters()):
            errors["tapped"] = _compute_weight_error(clone, extract_features, point, step)
    for role in jvps:
        for jvp, high, low in zip(jvps[role], upper[role], lower[role], strict=True):
            estimate = (high - low) / (2 * step)
            error = compute_norm([jvp - estimate]) / compute_norm([estimate]).clamp_min(1e-30)
            errors[role] = max(errors.get(role, 0.0), float(error.nan_to_num(torch.inf)))
    return errors


def _compute_weight_error(
    network: nn.Module, extract_features: Callable[[Tensor], Features], point: Tensor, step: float
) -> float:
    """The relative error of the JVPs' derivative along a random direction in the weights.

    A JVP jumps where a step crosses a ReLU's kink, so a direction that fails is tried anew.
    """
    weights = list(network.requires_grad_().parameters())
    generator, error = torch.Generator().manual_seed(0), math.inf

    def compute_energy() -> Tensor:
        jvps = Linearization(extract_features, point[0]).compute_jvps(point[1])
        return torch.stack([jvp.square().mean() for role in jvps.values() for jvp in role]).sum()

    for _ in range(_DIRECTION_COUNT):
        with torch.enable_grad():
            energy = compute_energy()
            gradients = torch.autograd.grad(energy, weights, materialize_grads=True)
        steps = [step * torch.randn(w.shape, generator=generator).to(w) for w in weights]
        actual = sum(float((g * s).sum()) for g, s in zip(gradients, steps, strict=True))
        for weight, weight_step in zip(weights, steps, strict=True):
            weight.add_(weight_step)
        expected = float(compute_energy() - energy)
        error = min(error, abs(actual - expected) / max(abs(expected), step * float(energy), 1e-30))
        if error <= _PRECISIONS[0][2]:
            break
    return error


def _validate_errors(errors: dict[str, float], tolerance: float) -> None:
    for role, error in errors.items():
        if error > tolerance:
            raise BadInput(
                f"autograd's derivative of the {role} features differs by {error:.1%} from finite "
                "differences, so SmoothStereo's terms would be wrong; look for a detach, a "
                "no_grad or a custom operator before the tap, or tap an earlier module"
            )
