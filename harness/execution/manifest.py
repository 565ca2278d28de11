"""Describes a plan for reports, which then need neither torch nor the plugins."""

from harness.config.grid import Grid
from harness.execution.cache_keys import VERSION
from harness.planning.component_spec import ComponentSpec
from harness.planning.planner import Plan
from harness.planning.specs import AttackSpec, ModelVariant
from harness.storage import schemas
from harness.utils.hashing import compute_digest


def create_manifest(
    grid: Grid, plan: Plan, summary_names: list[str], environment: schemas.Environment
) -> schemas.Manifest:
    # Entries that are never combined may share a label, as an attack with a step size per eps does.
    entries: dict[str, dict[str, schemas.ComponentMetadata]] = {kind: {} for kind in plan.specs}
    names: dict[ComponentSpec, str] = {}
    for kind, specs in plan.specs.items():
        for number, spec in enumerate(specs, 1):
            names[spec] = spec.label + f" #{number}" * (spec.label in entries[kind])
            source = spec.entry.submission
            credit = {"author": source.author, "paper": source.paper} if source else None
            entries[kind][names[spec]] = {
                "written": spec.to_entry(),
                "resolved": spec.get_provenance(),
                "version": spec.code.version,
                "credit": credit,
            }
    pairs = zip(plan.variants, summary_names, strict=True)
    return {
        "name": grid.name,
        "environment": environment,
        "train": grid.train,
        "entries": entries,
        "subjects": [_describe_variant(variant, summary, names) for variant, summary in pairs],
        "fits": dict.fromkeys(plan.validated_keys, ""),
        "skipped": plan.skipped,
        "incompatible": plan.incompatible,
    }


def _describe_variant(
    variant: ModelVariant, summary_name: str, names: dict[ComponentSpec, str]
) -> schemas.VariantMetadata:
    def describe_attack(attack: AttackSpec) -> schemas.AttackMetadata:
        source = attack.source
        source_key = "own" if source is variant.base_model else source and source.key
        return {
            "label": attack.spec.label,
            **attack.threat_model.labels,
            "entry": names[attack.spec],
            "key": compute_digest(attack.key, source_key),
            "budgets": list(attack.budgets),
        }

    data = variant.dataset_spec
    metric_names = (names[m.spec] for m in variant.metric_specs if m.spec in names)
    return {
        "labels": variant.labels,
        "entries": {spec.entry.kind: names[spec] for spec in variant.specs},
        "summary": summary_name,
        "cells": len(variant.cells),
        "remark": data.dataset.remark,
        "samples": compute_digest(VERSION, data.task_key, data.test.key),
        "n": len(data.test),
        "headline": data.task.headline,
        "has_pictures": bool(data.gallery),
        "is_public": data.dataset.is_public,
        "attacks": list(map(describe_attack, variant.attack_specs)),
        "certifiers": list(map(describe_attack, variant.certifier_specs)),
        "metrics": {
            m.label: {"key": m.key, "better": m.metric.better, "unit": m.metric.unit}
            for m in variant.metric_specs
            if m.metric.better and not m.metric.profile
        },
        "recipes": [spec.recipe.model_dump() for spec in variant.training_specs],
        "metric_entries": list(dict.fromkeys(metric_names)),
    }
