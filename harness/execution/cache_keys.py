"""The cache keys and fingerprints of cells, which depend on the plan and on the built models."""

from dataclasses import dataclass
from typing import Any

from harness.execution.loaded_model import LoadedModel
from harness.fingerprints.behavior_probe import probe_model
from harness.fingerprints.validation import Fingerprint, create_fingerprint, merge_fingerprints
from harness.planning.pretraining import find_pretraining_ids
from harness.planning.specs import Cell, ModelVariant
from harness.tracing.dependencies import Dependencies
from harness.utils.hashing import compute_digest

VERSION = 2  # raise it when a change to the core can change a cell's records

KeyParts = dict[str, str]


@dataclass(frozen=True)
class ModelIdentity:
    shared_parts: KeyParts  # of the key of each of its cells
    fingerprint: Fingerprint  # of the defended model, its task and its metrics
    source_digests: dict[str, str]  # of each transfer source, by label
    source_fingerprints: dict[str, Fingerprint]
    histories: list[dict[str, Any]]  # of each artifact that the defended model was built from

    def get_cell_parts(self, cell: Cell) -> KeyParts:
        if (attack := cell.attack_spec) is None:
            return self.shared_parts
        parts = {"attack": attack.key, "budget": f"{attack.threat_model.norm} {cell.eps}"}
        source = {"source": self.source_digests[attack.source.spec.label]} if attack.source else {}
        return self.shared_parts | parts | source

    def get_fingerprint(self, cell: Cell) -> Fingerprint:
        """Return the part of `cell`'s fingerprint that is known before it is computed."""
        if (attack := cell.attack_spec) is None:
            return self.fingerprint
        sources = [self.source_fingerprints[attack.source.spec.label]] if attack.source else []
        attack_fingerprint = create_fingerprint(attack.spec.code.dependencies)
        return merge_fingerprints(self.fingerprint, attack_fingerprint, *sources)


def identify_model(model: LoadedModel) -> ModelIdentity:
    """Build and probe the model and each transfer source, training them if necessary."""
    variant, (weights_digest, _) = model.variant, model.initial_digests
    data, device = variant.dataset_spec, model.build_context.device
    with model.dependencies:
        probe = probe_model(data.task, model.module, data.test, device)
    for spec in variant.metric_specs:
        if spec.metric.measure:
            model.dependencies.update(spec.spec.code.dependencies)
    source_keys, source_fingerprints = {}, {}
    for source in set(variant.transfer_sources):
        with Dependencies() as dependencies:
            module, label = model.build_source(source), source.spec.label
            source_keys[label] = compute_digest(source.spec.compute_key(source.seed), module)
            probes = {"transfer source": probe_model(data.task, module, data.test, device)}
        source_fingerprints[label] = create_fingerprint(dependencies, probes)
    parts = get_planned_parts(variant) | {"weights": weights_digest}
    fingerprint = create_fingerprint(model.dependencies, {"model": probe})
    histories = [artifact.history for artifact in model.build_context.artifacts]
    return ModelIdentity(parts, fingerprint, source_keys, source_fingerprints, histories)


def get_planned_parts(variant: ModelVariant) -> KeyParts:
    return {
        "harness": str(VERSION),
        "task": variant.dataset_spec.task_key,
        "data": variant.dataset_spec.test.key,
        "model": variant.base_model.spec.compute_key(variant.seed),
        "defense": variant.defense_key,
        "seed": str(variant.seed),
    }


def get_summary_name(variant: ModelVariant) -> str:
    """Hash all that the plan knows, so that a manifest never points at outdated rows."""
    test, sources = variant.dataset_spec.test, variant.transfer_sources
    trainings = [source.training_spec for source in sources if source.training_spec]
    pretraining_ids = find_pretraining_ids(variant.base_model)
    return compute_digest(
        *([pretraining_ids] if pretraining_ids else []),
        get_planned_parts(variant),
        variant.labels,
        variant.model_key,
        [source.key for source in sources],
        [(recipe, samples.key) for recipe, samples in trainings],
        test.split.groups is not None and test.select_values(test.split.groups),
        variant.dataset_spec.slices,
        [(a.spec.label, a.key, a.threat_model.norm, a.budgets) for a in variant.budget_specs],
        [(spec.label, spec.key) for spec in variant.metric_specs],
    )
