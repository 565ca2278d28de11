"""Builds the defended model of a variant."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from harness.attacks.target import Target
from harness.defenses.option_types import Upstream
from harness.defenses.traits import get_defense_traits
from harness.errors import Violation
from harness.evaluation.base_model_builder import build_base_model, create_training
from harness.evaluation.context import create_context
from harness.models.modes import freeze_model
from harness.models.traversal import move_model
from harness.planning.component_spec import ComponentSpec
from harness.planning.model_adaptation import adapt_for_training
from harness.planning.specs import ModelVariant, UpstreamSpec
from harness.tracing.dependencies import Dependencies
from harness.training.artifact_cache import BuildContext
from harness.utils.rng import seed_globals


def build_model(variant: ModelVariant, context: BuildContext) -> nn.Module:
    """Return the defended model in eval mode, with frozen weights."""

    def get_injected_arguments(spec: ComponentSpec) -> dict[str, Any]:
        upstreams = variant.upstream_specs.get(spec, {})
        arguments: dict[str, Any] = {
            name: Upstream(upstream.key, partial(_iterate_upstream_batches, upstream, context))
            for name, upstream in upstreams.items()
        }
        if training := variant.defense_training_specs.get(spec):
            key = variant.defense_key + spec.compute_key(variant.seed)
            names = key, spec.code.name, variant.title
            models = [upstream.variant.base_model for upstream in upstreams.values()]
            codes = [spec.code, *(attack.spec.code for attack in spec.attacks.values())]
            is_built_in = all(code.is_built_in for code in codes)
            arguments["training"] = create_training(
                variant.base_model, training, names, context, dependencies, models, is_built_in
            )
        return arguments

    with Dependencies() as dependencies:
        model = build_base_model(variant.base_model, context, bool(variant.defense_training_specs))
        data, dataset = variant.dataset_spec, variant.dataset_spec.dataset
        if any(
            get_defense_traits(s.code.function).reads_outputs for s in variant.defense.walk_specs()
        ):
            model = adapt_for_training(
                data.task, model, next(data.test.read_batches(1, context.device))
            )
        seed_globals(variant.seed)
        model = variant.defense.bind(variant.seed, get_injected_arguments, dataset=dataset)(model)
    if not isinstance(model, nn.Module):
        raise Violation(f"the defense returned {type(model).__name__}, not an nn.Module")
    return freeze_model(move_model(model, context.device))


def _iterate_upstream_batches(
    upstream: UpstreamSpec, build_context: BuildContext
) -> Iterator[tuple[Target, Tensor]]:
    variant, images, progress = upstream.variant, upstream.images, build_context.progress
    # The upstream model's weights are no artifact of the defense, and are not exported with it.
    model = build_model(variant, replace(build_context, artifacts=[]))
    context = create_context(variant, model, build_context.device, None, images)
    assert progress
    with progress.track_step(f"upstream {variant.title}", len(images)) as advance:
        for batch in images.read_batches(context.evaluator.batch_size, context.device):
            labels = batch.truth
            if not upstream.has_labels:
                labels = context.evaluator.predict(batch.inputs, labels, batch.ids).argmax(1)
            yield context.create_target(labels, batch.ids, stops_early=False), batch.inputs
            advance(len(batch.ids))
