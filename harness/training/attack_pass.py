"""Compiles and captures the passes of the attacks inside a training loop on an accelerator."""

from collections.abc import Hashable
from functools import partial

import torch
from torch import nn

from harness.acceleration.search_passes import EAGER_PASS, SearchPass, create_compiled_pass
from harness.data.batching import Batch
from harness.models.feature_hooks import has_taps
from harness.models.traversal import describe_modules, list_modules
from harness.models.wrappers import InputCopyingWrapper, declares_randomness, get_search_model
from harness.tasks.task import Task
from harness.training.recipe import Recipe

_USUAL_ATTACK_STEPS = 10


class TrainingAttackPass:
    """A graph reads the weights' memory, so it follows the optimizer's in-place updates."""

    def __init__(
        self, model: nn.Module, task: Task, recipe: Recipe, probe: Batch, sample_count: int
    ) -> None:
        self._model, self._modules = model, list_modules(model)
        self._description: Hashable = None
        self._pass = EAGER_PASS
        is_stateful = declares_randomness(model) or has_taps(model)
        if task.is_plain_classifier(probe.truth) and not (probe.inputs.is_cpu or is_stateful):
            predict = partial(task.predict, InputCopyingWrapper(get_search_model(model)))
            device = probe.inputs.device
            self._pass = create_compiled_pass(predict, device, recipe.batch_size, self._get_state)
            self._pass.set_plan(recipe.epochs * sample_count * _USUAL_ATTACK_STEPS)

    def select_pass(self, model: nn.Module) -> SearchPass:
        """Return the pass for a new target of `model`."""
        if model is not self._model or self._pass is EAGER_PASS:
            return EAGER_PASS
        self._modules = list_modules(model)
        pointers = [tensor.data_ptr() for tensor in (*model.parameters(), *model.buffers())]
        self._description = hash((describe_modules(self._modules), *pointers))
        return self._pass

    def _get_state(self) -> Hashable | None:
        """None in train mode, where the extra passes of a capture would update statistics."""
        if any(module.training for module in self._modules):
            return None
        return self._description, torch.is_autocast_enabled("cuda")
