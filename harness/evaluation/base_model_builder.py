"""Builds a model before its defense, and sets up the training of base models and defenses."""

from collections.abc import Sequence

import torch
from torch import nn

from harness.fingerprints.behavior_probe import Probe, probe_model
from harness.models.modes import freeze_model
from harness.models.traversal import move_model
from harness.planning.instantiation import create_model
from harness.planning.model_adaptation import adapt_for_training
from harness.planning.specs import BaseModelSpec, TrainingSpec
from harness.tracing.dependencies import Dependencies, add_dependencies
from harness.training.api import Training
from harness.training.artifact_cache import BuildContext
from harness.utils.hashing import compute_digest
from harness.utils.rng import preserve_global_rng


def build_base_model(
    base: BaseModelSpec, context: BuildContext, is_for_training: bool = False
) -> nn.Module:
    """Construct the model on `context.device`, and train it if its entry has a recipe.

    is_for_training: a defense will train it.
    """
    with Dependencies() as dependencies:
        add_dependencies(base.dependencies)
        add_dependencies(base.dataset_spec.task_dependencies)
        base.spec.code.activate_scope()
        model = base.prebuilt.pop() if base.prebuilt else _construct_model(base)
    move_model(model, context.device)
    if (base.training_spec or is_for_training) and not base.spec.code.is_built_in:
        sample = next(base.dataset_spec.test.read_batches(1, context.device))
        model = adapt_for_training(base.dataset_spec.task, model, sample)
    if base.training_spec:
        names = "", "base model", base.title
        create_training(base, base.training_spec, names, context, dependencies).fit(model)
    return model


def probe_untrained_model(base: BaseModelSpec, device: torch.device, probe_index: int) -> Probe:
    """Probe a fresh instance of the model, before any training."""
    with preserve_global_rng():
        model = freeze_model(move_model(_construct_model(base), device))
    return probe_model(base.dataset_spec.task, model, base.dataset_spec.test, device, probe_index)


def create_training(
    base: BaseModelSpec,
    spec: TrainingSpec,
    names: tuple[str, str, str],
    context: BuildContext,
    dependencies: Dependencies,
    upstream_models: Sequence[BaseModelSpec] = (),
    is_built_in: bool = True,
) -> Training:
    """names: the key of the component that trains, the stage's name, and the progress title."""

    def probe_upstreams(probe_index: int) -> dict[str, Probe]:
        probes = (probe_untrained_model(m, context.device, probe_index) for m in upstream_models)
        return {f"upstream model {number}": probe for number, probe in enumerate(probes, 1)}

    data, (trainer_key, stage, title) = base.dataset_spec, names
    key = compute_digest(data.task_key, base.spec.compute_key(base.seed), trainer_key)
    state = context, dependencies, probe_upstreams, is_built_in
    return Training(data.task, spec.recipe, base.seed, spec.samples, key, stage, title, *state)


def _construct_model(base: BaseModelSpec) -> nn.Module:
    return create_model(base.spec, base.dataset_spec, base.seed)[1]
