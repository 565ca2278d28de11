"""Decides whether a model trains in bfloat16 mixed precision."""

import torch
from torch import nn

from harness.acceleration.passes import logger
from harness.acceleration.training_layers import run_trial_step
from harness.data.batching import Batch
from harness.models.crops import Forward
from harness.tasks.task import Task
from harness.training.recipe import Recipe
from harness.utils.device import has_bfloat16


def use_autocast(device: torch.device, enabled: bool) -> torch.autocast:
    # An attack inside the loss casts weights under no_grad; cached, they would get no gradient.
    return torch.autocast(device.type, torch.bfloat16, enabled, cache_enabled=False)


def bind_loss(task: Task, batch: Batch) -> Forward:
    """Return `(model, inputs) -> losses`, shape (N,), against the first N rows of `batch`."""

    def compute_losses(model: nn.Module, inputs: torch.Tensor) -> torch.Tensor:
        truth = batch.take(slice(len(inputs))).truth
        return task.loss(task.output(model, inputs, truth), truth)

    return compute_losses


def uses_bfloat16(model: nn.Module, task: Task, recipe: Recipe, probe: Batch) -> bool:
    if recipe.precision != "auto":
        return recipe.precision == "bfloat16"
    if not (task.trains_in_bfloat16 and has_bfloat16(probe.inputs.device)):
        return False
    try:
        with use_autocast(probe.inputs.device, True):
            if not run_trial_step(model, bind_loss(task, probe), probe.inputs)[0].isfinite().all():
                raise ValueError("the losses are not finite")
    except Exception as error:
        logger.info("%s: rejected bfloat16 training: %r", type(model).__name__, error)
        return False
    return True
