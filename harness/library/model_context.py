"""Prepares a caller's model for one attack as for a cell, and restores it afterward."""

import copy
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parallel import DistributedDataParallel

from harness.data.batching import Batch
from harness.errors import BadInput
from harness.evaluation.cells import evaluate_clean
from harness.library.model_cache import (
    CallContext,
    get_model_record,
    profile_model,
)
from harness.library.model_state import freeze_temporarily, list_parameters, preserve_state
from harness.models.feature_hooks import attach_taps, has_taps
from harness.models.model import Model, add_normalization
from harness.models.traversal import describe_modules, list_modules, move_model
from harness.models.wrappers import Picked
from harness.planning.specs import ModelVariant
from harness.tasks.metric import Records
from harness.utils.rng import get_global_rng_state, seed_globals

_MAX_PROBE_SIZE = 4


class BorrowedModel:
    """The caller's model, which `stack` restores on exit."""

    def __init__(
        self, model: nn.Module | Model, output: int | str | None, stack: ExitStack
    ) -> None:
        declared = model if isinstance(model, Model) else Model(model)
        if not isinstance(network := declared.network, nn.Module):
            raise BadInput(f"'model' must be an nn.Module, not {type(network).__name__}")
        if isinstance(network, DistributedDataParallel):  # its passes would wait for other ranks
            network = network.module
        self._stack, self._record = stack, get_model_record(network)
        modules = list_modules(network)
        parameters = list_parameters(modules)
        self.device = parameters[0].device if parameters else None
        if any(p.is_inference() or (p.is_floating_point() and p.itemsize != 4) for p in parameters):
            network = move_model(copy.deepcopy(network), torch.float32)
            parameters = list_parameters(modules := list_modules(network))
        stack.enter_context(freeze_temporarily(modules, parameters))
        stack.enter_context(preserve_state(modules, []))
        self._modules, self._parameters = modules, parameters
        self._known_ids = set(map(id, modules))
        for module in list(self._record.external_modules):
            self._borrow_module(module)
        self._declared, self._network, self._output = declared, network, output
        if declared.taps:
            attach_taps(network, declared.taps)
        self.task, self.has_taps = declared.task, has_taps(network)

    def create_context(
        self, variant: ModelVariant, batch: Batch, batch_size: int | None
    ) -> tuple[CallContext, Records]:
        """Return the context, and the records of the clean `batch`."""
        model, device = self._wrap_network(batch.inputs.device), batch.inputs.device
        shape = min(len(batch.ids), _MAX_PROBE_SIZE), *batch.inputs.shape[1:]
        task = variant.dataset_spec.task
        settings = task.predict, task.forward, task.margin, shape, device, batch_size, self._output
        key = settings, describe_modules(self._modules)
        profile = self._record.profiles.get(key)
        if profile is None or not variant.attack_specs[0].spec.code.is_built_in:
            self._stack.enter_context(preserve_state([], self._parameters))
        if profile is not None:
            context = profile.create_context(variant, model, batch)
            seed_globals(variant.seed)
            state, clean = get_global_rng_state(device), _evaluate_clean(context)
            # It may have become random, by a change that `key` does not cover.
            if profile.evaluator.is_random or state == get_global_rng_state(device):
                return context, clean
        with self._borrow_called_modules():
            profile = profile_model(variant, model, batch, batch_size)
        self._record.add_profile(key, profile)
        return (context := profile.create_context(variant, model, batch)), _evaluate_clean(context)

    def _wrap_network(self, device: torch.device) -> nn.Module:
        declared, network = self._declared, self._network
        model = add_normalization(Model(network, declared.mean, declared.std), None)
        if model is not network:
            model._apply(lambda buffer: buffer.to(device), recurse=False).training = False
        if self._output is not None:
            model = Picked(model, self._output)
            model.training = False
        return model

    def _borrow_module(self, module: nn.Module) -> None:
        if modules := [m for m in list_modules(module) if id(m) not in self._known_ids]:
            self._known_ids.update(map(id, modules))
            self._stack.enter_context(
                freeze_temporarily(list_modules(module), list_parameters(modules))
            )
            self._stack.enter_context(preserve_state(modules, []))

    @contextmanager
    def _borrow_called_modules(self) -> Iterator[None]:
        """Also borrow the modules that are called inside the model, but are not part of it."""
        thread = threading.get_ident()

        def borrow_module(module: nn.Module, _: Any) -> None:
            is_new = id(module) not in self._known_ids and threading.get_ident() == thread
            if is_new and self._network not in module.modules():  # a wrapper contains it
                self._record.external_modules.add(module)
                self._borrow_module(module)

        with register_module_forward_pre_hook(borrow_module), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*when there are global hooks")  # of torch.compile
            yield


def _evaluate_clean(context: CallContext) -> Records:
    return evaluate_clean(context, range(len(context.variant.dataset_spec.test)), lambda _: None)
