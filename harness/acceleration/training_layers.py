"""Converts a model's convolutions to faster ones for the duration of its training."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from harness.acceleration.layers import FastConv2d
from harness.acceleration.passes import (
    create_layer_pass,
    create_trainable_passes,
    logger,
    select_passes,
    try_passes,
)
from harness.models.crops import Forward
from harness.utils.pytree import compute_relative_error
from harness.utils.rng import seed_globals

_TRAINING_PASSES = "channels-last", "winograd", "small-output-conv", "conv3d"
_TOLERANCE, _GRADIENT_TOLERANCE = 1e-3, 0.05  # rounding can flip a ReLU


class TrainingConv2d(FastConv2d):
    is_frozen = False


@contextmanager
def use_training_layers(model: nn.Module, forward: Forward, probe: Tensor) -> Iterator[None]:
    """Use faster layers in the block, unless they change the losses `forward(model, probe)` or the
    weight gradients. The first row is also tried alone, since it takes other kernels."""

    def verify(model: nn.Module) -> None:
        for rows, (expected_losses, expected_gradient) in zip(probes, expected, strict=True):
            losses, gradient = run_trial_step(model, forward, rows)
            error = compute_relative_error(expected_losses, losses)
            if not error <= _TOLERANCE:
                raise ValueError(f"relative error of the losses is {error:g}, limit={_TOLERANCE}")
            distance = (gradient - expected_gradient).norm()
            if not distance <= _GRADIENT_TOLERANCE * expected_gradient.norm():
                raise ValueError(f"the weight gradient differs with batch size {len(rows)}")

    probes = [probe, probe[:1]] if len(probe) > 1 else [probe]
    conversion = {"channels-last": create_layer_pass(TrainingConv2d.convert_layer)}
    conversion |= create_trainable_passes(probe.device)
    passes = select_passes(probe.device, conversion)
    passes = {name: apply for name, apply in passes.items() if name in _TRAINING_PASSES}
    with ExitStack() as conversion_scope:
        conversion_scope.callback(_restore_layers, {m: type(m) for m in model.modules()})
        try:
            expected = [run_trial_step(model, forward, rows) for rows in probes]
            if try_passes(model, passes, verify) is None:
                conversion_scope.close()
        except Exception as error:
            logger.info("%s fails a trial step unconverted: %r", type(model).__name__, error)
        yield


def run_trial_step(model: nn.Module, forward: Forward, probe: Tensor) -> tuple[Tensor, Tensor]:
    """Return the losses and the flattened weight gradient, without updating a weight."""
    seed_globals(0)
    losses = forward(model.eval(), probe.clone())
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    gradients = torch.autograd.grad(losses.sum(), trainable, materialize_grads=True)
    return losses.detach(), torch.cat([gradient.to_dense().flatten() for gradient in gradients])


def _restore_layers(classes: dict[nn.Module, type[nn.Module]]) -> None:
    for layer, original_class in classes.items():
        if isinstance(layer, TrainingConv2d):
            vars(layer).pop("implementations", None)  # attributes are part of a model's digest
            layer.weight.data = layer.weight.data.contiguous()
        if original_class in (nn.Conv2d, nn.Conv3d):
            layer.__class__ = original_class
