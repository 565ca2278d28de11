"""Remembers what the probes of `create_context` found, since they take about 40 passes.

No weights and no results that depend on them are cached, since a training loop changes them.
"""

import copy
from collections.abc import Hashable
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakSet

from torch import nn

from harness.data.batching import Batch
from harness.evaluation.context import EvaluationContext, create_context
from harness.evaluation.evaluator import Evaluator
from harness.planning.specs import ModelVariant

_MAX_PROFILES = 16  # per model
_PLACEHOLDER = nn.Module()  # for the model, to which a value of `_records` must not refer


@dataclass(frozen=True)
class CallContext(EvaluationContext):
    unoptimized_model: nn.Module | None = None  # if set, attacks search on it instead of a copy

    @cached_property
    def optimized_model(self) -> nn.Module:
        return super().optimized_model if self.unoptimized_model is None else self.unoptimized_model

    def create_unoptimized_model(self) -> nn.Module:
        return self._guard_gradient(self.evaluator.model)


class Profile(NamedTuple):
    """The models are chains of wrappers around `_PLACEHOLDER`."""

    evaluator: Evaluator
    unoptimized_model: nn.Module
    probe_size: int
    is_batch_dependent: bool

    def create_context(self, variant: ModelVariant, model: nn.Module, batch: Batch) -> CallContext:
        evaluated = _replace_inner(self.evaluator.model, _PLACEHOLDER, model)
        return CallContext(
            variant,
            replace(
                self.evaluator, task=variant.dataset_spec.task, model=evaluated, seed=variant.seed
            ),
            batch.inputs.device,
            batch.take(slice(self.probe_size)),
            self.is_batch_dependent,
            unoptimized_model=_replace_inner(self.unoptimized_model, _PLACEHOLDER, model),
        )


def profile_model(
    variant: ModelVariant, model: nn.Module, batch: Batch, batch_size: int | None
) -> Profile:
    probed = create_context(variant, model, batch.inputs.device, batch_size)
    context = CallContext(**{item.name: getattr(probed, item.name) for item in fields(probed)})
    models = context.evaluator.model, context.create_unoptimized_model()
    evaluated, unoptimized = (_replace_inner(item, model, _PLACEHOLDER) for item in models)
    evaluator = replace(context.evaluator, model=evaluated)
    return Profile(evaluator, unoptimized, len(context.probe.ids), context.is_batch_dependent)


def _replace_inner(wrapper: nn.Module, old: nn.Module, new: nn.Module) -> nn.Module:
    if wrapper is old:
        return new
    duplicate = copy.copy(wrapper)
    duplicate._modules = {"model": _replace_inner(wrapper.get_submodule("model"), old, new)}
    return duplicate


class ModelRecord:
    def __init__(self) -> None:
        self.profiles: dict[Hashable, Profile] = {}
        self.external_modules: WeakSet[nn.Module] = WeakSet()
        """Those that the model calls but does not refer to, such as globals."""

    def add_profile(self, key: Hashable, profile: Profile) -> None:
        if len(self.profiles) >= _MAX_PROFILES:
            self.profiles.clear()
        self.profiles[key] = profile


_records: WeakKeyDictionary[nn.Module, ModelRecord] = WeakKeyDictionary()


def get_model_record(model: nn.Module) -> ModelRecord:
    return _records.get(model) or _records.setdefault(model, ModelRecord())
