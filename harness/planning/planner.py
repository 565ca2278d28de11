"""Validates a grid, and combines its entries into model variants and cells."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch

from harness.attacks.certifier_traits import get_certifier_traits
from harness.attacks.traits import corruption, get_attack_traits
from harness.attacks.universal import universal
from harness.config.grid import Entry, Grid, read_entry
from harness.config.options import Option
from harness.data.saved_inputs import check_savable
from harness.errors import BadInput, Unsuitable, add_error_context, did_you_mean
from harness.planning import compatibility
from harness.planning.budgets import read_budgets
from harness.planning.compatibility import check_capabilities, is_pairing_allowed
from harness.planning.component_spec import ComponentSpec
from harness.planning.entry_settings import BUDGET_KINDS
from harness.planning.resource_loader import ResourceLoader
from harness.planning.specs import AttackSpec, BaseModelSpec, MetricSpec, ModelVariant
from harness.planning.sweeps import MAX_CELLS, Sweep, expand_entry
from harness.registry.discovery import Listener
from harness.registry.loader import Loader
from harness.storage.schemas import CERTIFIED, WORST_CASE
from harness.tasks.metric import Metric
from harness.threat_models.lp import DENSE_NORMS
from harness.threat_models.threat_model import NormName
from harness.threat_models.validation import ThreatSpec
from harness.training.recipe import Recipe
from harness.utils.hashing import compute_digest

RESERVED_LABELS = ("none", WORST_CASE, CERTIFIED)


@dataclass(frozen=True)
class Plan:
    variants: list[ModelVariant]
    specs: dict[str, list[ComponentSpec]]  # by kind
    skipped: list[str]
    incompatible: list[dict[str, str]]
    """The `dataset`, `model` and `reason` of each pair that its validation pass showed to be so."""
    validated_keys: list[str]
    """Of the pairs of a model and a dataset that passed it. A rerun skips their pass."""
    plugin_errors: list[str]
    listeners: list[Listener]


class Planner:
    def __init__(
        self, grid: Grid, loader: Loader, device: torch.device, validated_keys: set[str]
    ) -> None:
        self._grid, self._loader = grid, loader
        attacks = [entry for entry in grid.entries["attack"] if str(entry.use).lower() != "none"]
        entries = grid.entries | {"attack": attacks}
        sweeps = {kind: [expand_entry(e, loader) for e in entries[kind]] for kind in entries}
        self._budgets = {
            sweep.entry: read_budgets(sweep.entry, loader, sweep.code.function)
            for kind in BUDGET_KINDS
            for sweep in sweeps[kind]
        }
        self._check_size(sweeps)
        self._specs = {kind: list(itertools.chain(*items)) for kind, items in sweeps.items()}
        with add_error_context(grid.train.location):
            recipe = Option("train", Recipe).validate(dict(grid.train))
        find_dataset = self._find_training_set
        self._resources = ResourceLoader(loader, device, recipe, find_dataset, validated_keys)
        self._variants: dict[str, ModelVariant] = {}  # by title
        self._used_entries: set[Entry] = set()
        self._skipped: dict[str, None] = {}
        self._skip_reasons: dict[Entry, str] = {}
        self._attack_specs: dict[tuple[ComponentSpec, int], list[AttackSpec]] = {}
        self._default_metrics: dict[str, list[ComponentSpec]] = {}

    def create_plan(self) -> Plan:
        self._check_labels()
        self._check_submitted_paths()
        resources, datasets, models = self._resources, self._specs["dataset"], self._specs["model"]
        for dataset, model, seed in itertools.product(datasets, models, self._grid.seeds):
            if is_pairing_allowed(dataset, model):
                with self._skip_if_unsuitable(dataset, model):
                    data = resources.get_dataset(dataset, seed)
                    self._add_variants(resources.get_base_model(data, model, seed))
        self._check_outputs()
        for spec in itertools.chain(*self._specs.values()):
            if spec.entry not in self._used_entries:
                reason = self._skip_reasons.get(spec.entry, "'only' excludes every combination")
                raise BadInput(f"{spec.location} pairs with nothing: {reason}")
        return Plan(
            list(self._variants.values()),
            self._specs,
            list(self._skipped),
            list(resources.incompatible.values()),
            list(resources.validated_keys),
            self._loader.registry.problems,
            self._loader.registry.listeners,
        )

    @contextmanager
    def _skip_if_unsuitable(self, *specs: ComponentSpec) -> Iterator[None]:
        try:
            yield
        except Unsuitable as reason:
            self._skipped[message := f"{' + '.join(spec.label for spec in specs)}: {reason}"] = None
            for spec in specs:
                self._skip_reasons.setdefault(spec.entry, message)

    def _check_size(self, sweeps: dict[str, list[Sweep]]) -> None:
        budget_counts = {e: sum(map(len, by_norm.values())) for e, by_norm in self._budgets.items()}
        attacked_count = sum(
            len(s) * budget_counts[s.entry] for k in BUDGET_KINDS for s in sweeps[k]
        )
        cell_count = (1 + attacked_count) * len(self._grid.seeds)
        for kind in ("dataset", "model", "defense"):
            cell_count *= sum(map(len, sweeps[kind]))
        if cell_count > MAX_CELLS:
            raise BadInput(f"the grid has {cell_count:,} cells; the most allowed is {MAX_CELLS:,}")

    def _check_labels(self) -> None:
        attack_labels = {spec.label.lower() for spec in self._specs["attack"]}
        for spec in itertools.chain(*self._specs.values()):
            if spec.entry.kind in BUDGET_KINDS and spec.label.lower() in RESERVED_LABELS:
                raise BadInput(f"{spec.location}: that label is taken by the harness's own rows")
            if spec.entry.kind == "certifier" and spec.label.lower() in attack_labels:
                raise BadInput(f"{spec.location}: an attack has the same label; change one 'label'")
            for kind, labels in spec.entry.only.items():
                for label in labels:
                    self._find_specs(kind, label, f"{spec.location}: 'only'")
            for label in spec.settings.get("trained_on") or ():
                if label.lower() not in self._loader.registry.registrations["dataset"]:
                    self._find_specs("dataset", label, f"{spec.location}: 'trained_on'")

    def _check_submitted_paths(self) -> None:
        for spec, seed in itertools.product(
            itertools.chain(*self._specs.values()), self._grid.seeds
        ):
            if submission := spec.entry.submission:
                with add_error_context(spec.location):
                    spec.check_submitted_paths(seed, submission.directory)

    def _check_outputs(self) -> None:
        """A malformed output on every dataset is an error in the entry; on some, it fails cells."""
        errors = self._resources.output_errors
        bases = (v.base_model for v in self._variants.values())
        usable_entries = {base.spec.entry for base in bases if base not in errors}
        for base, error in errors.items():
            if base.spec.entry not in usable_entries:
                raise BadInput(f"{base.spec.location} on {base.dataset_spec.spec.label}: {error}")

    def _find_specs(self, kind: str, label: str, location: str) -> list[ComponentSpec]:
        if not (matches := [spec for spec in self._specs[kind] if spec.matches_label(label)]):
            hint = did_you_mean(label, [spec.label for spec in self._specs[kind]])
            raise BadInput(f"{location}: no {kind} has the label '{label}'; {hint}")
        return matches

    def _find_training_set(self, label: str, location: str) -> ComponentSpec:
        spec = self._find_specs("dataset", label, location)[0]
        self._used_entries.add(spec.entry)
        return spec

    def _add_variants(self, base: BaseModelSpec) -> None:
        for defense in self._specs["defense"]:
            if is_pairing_allowed(*(specs := (base.dataset_spec.spec, base.spec, defense))):
                with self._skip_if_unsuitable(*specs):
                    variant = self._resources.create_variant(base, defense)
                    variant.attack_specs.extend(self._list_attacks(variant))
                    variant.metric_specs.extend(self._list_metrics(variant))
                    variant.certifier_specs.extend(self._list_certifiers(variant))
                    self._check_unique_labels(variant)
                    self._variants[variant.title] = variant
                    self._used_entries.update(spec.entry for spec in specs)

    def _check_unique_labels(self, variant: ModelVariant) -> None:
        problem, advice = "two cells have the same labels", "give one entry a 'label'"
        visited = set()
        for attack in variant.budget_specs:
            for eps in attack.budgets:
                if (labels := (attack.spec.label, attack.threat_model.norm, eps)) in visited:
                    cell = f"{attack.threat_model.norm}, eps {eps:g}"
                    raise BadInput(f"{attack.spec.location}: {problem} ({cell}); {advice}")
                visited.add(labels)
        if duplicate := self._variants.get(variant.title):
            pairs = zip(duplicate.specs, variant.specs, strict=True)
            spec = next((new for old, new in pairs if old is not new), variant.defense)
            raise BadInput(f"{spec.location}: {problem}; {advice}")

    def _list_attacks(self, variant: ModelVariant) -> Iterator[AttackSpec]:
        base, data = variant.base_model, variant.dataset_spec
        for spec in self._specs["attack"]:
            if not is_pairing_allowed(*variant.specs, spec):
                continue
            with self._skip_if_unsuitable(data.spec, base.spec, spec):
                goal, source = compatibility.get_goal(spec, data), self._find_source(spec, base)
                required = get_attack_traits(spec.code.function).needs
                check_capabilities(required, data, (source or base).has_taps)
                if spec.settings["save_inputs"]:
                    with add_error_context(spec.location):
                        check_savable(data.test.read(0).truth)
                if (key := (spec, base.seed)) not in self._attack_specs:
                    self._attack_specs[key] = list(self._create_attack_specs(*key))
                for attack in self._attack_specs[key]:
                    compatibility.check_patch_size(attack, data)
                    threat_model = compatibility.select_views(attack, data)
                    if threat_model.is_universal:
                        attack = self._resources.add_fitting_samples(attack, data, base.seed)
                    self._used_entries.add(spec.entry)
                    yield replace(attack, goal=goal, source=source, threat_model=threat_model)

    def _list_certifiers(self, variant: ModelVariant) -> Iterator[AttackSpec]:
        data = variant.dataset_spec
        for spec in self._specs["certifier"]:
            if not is_pairing_allowed(*variant.specs, spec):
                continue
            traits, key = get_certifier_traits(spec.code.function), spec.compute_key(variant.seed)
            for norm, budgets in self._budgets[spec.entry].items():
                with self._skip_if_unsuitable(data.spec, spec), add_error_context(spec.location):
                    check_capabilities(["fooled", *traits.needs], data)
                    compatibility.check_norm(norm, DENSE_NORMS)
                    if not any(m.metric.on_certificates for m in variant.metric_specs):
                        raise Unsuitable("it bounds none of the metrics; add the metric accuracy")
                    options = spec.resolve_options(variant.seed)
                    extra = traits.check(norm=norm, **options) if traits.check else None
                    self._used_entries.add(spec.entry)
                    fields = compute_digest("certifier", key, extra), ThreatSpec(norm), budgets
                    yield AttackSpec(spec, *fields, is_minimal=False, strength="weak")

    def _find_source(self, attack: ComponentSpec, base: BaseModelSpec) -> BaseModelSpec | None:
        if (label := attack.settings["transfer"]) is None:
            return None
        if label.lower() != "undefended":
            location = f"{attack.location}: 'transfer'"
            model, *others = self._find_specs("model", label, location)
            if others:
                raise BadInput(f"{location} needs one model, such as '{model.label}'")
            base = self._resources.get_base_model(base.dataset_spec, model, base.seed)
            self._used_entries.add(model.entry)
        if not base.is_trained:
            raise Unsuitable(f"{base.spec.label} is untrained, so it is no source for transfer")
        return base

    def _create_attack_specs(self, spec: ComponentSpec, seed: int) -> Iterator[AttackSpec]:
        for norm, budgets in self._budgets[spec.entry].items():
            with self._skip_if_unsuitable(spec), add_error_context(spec.location):
                yield create_attack_spec(spec, norm, budgets, seed)

    def _list_metrics(self, variant: ModelVariant) -> list[MetricSpec]:
        data = variant.dataset_spec
        if (task := data.dataset.task) not in self._default_metrics:
            entries = [read_entry("metric", name, f"task {task}") for name in data.task.metrics]
            sweeps = (expand_entry(entry, self._loader) for entry in entries)
            self._default_metrics[task] = list(itertools.chain(*sweeps))
        requested = self._create_metric_specs(self._specs["metric"], variant)
        return requested or self._create_metric_specs(self._default_metrics[task], variant)

    def _create_metric_specs(
        self, specs: list[ComponentSpec], variant: ModelVariant
    ) -> list[MetricSpec]:
        data = variant.dataset_spec
        by_label: dict[str, MetricSpec] = {}
        for spec in specs:
            if not is_pairing_allowed(*variant.specs, spec):
                continue
            with self._skip_if_unsuitable(data.spec, spec), add_error_context(spec.location):
                metric = spec.bind(variant.seed, dataset=data.dataset)()
                if not isinstance(metric, Metric):
                    raise BadInput(f"expected a harness.Metric, not {type(metric).__name__}")
                if any(spec.label in (m.label, m.family) for m in by_label.values()):
                    raise BadInput("two metrics have this label; give one a 'label'")
                compatibility.check_task(metric.task, data)
                check_capabilities(metric.needs, data)
                key, family = spec.compute_key(variant.seed), spec.label if metric.is_family else ""
                if not family:
                    by_label[spec.label] = MetricSpec(spec.label, key, metric, spec)
                for suffix, part in metric.parts.items():
                    label, part_key = f"{spec.label}-{suffix}", compute_digest(key, suffix)
                    by_label[label] = MetricSpec(label, part_key, part, spec, family)
                self._used_entries.add(spec.entry)
        return list(by_label.values())


def create_attack_spec(
    spec: ComponentSpec, norm: NormName, budgets: list[float], seed: int
) -> AttackSpec:
    """Return the spec without what depends on the task or the model: goal, view and source."""
    traits, options = get_attack_traits(spec.code.function), spec.resolve_options(seed)
    settings = {name: value for name, value in spec.settings.items() if name != "save_inputs"}
    # The default has the key of store format 1, where it was float32. Its cells are no weaker.
    precision = settings["precision"]
    settings["precision"] = {"auto": "float32", "float32": "only float32"}.get(precision, precision)
    compatibility.check_norm(norm, traits.norms, is_corruption := isinstance(traits, corruption))
    if is_corruption and settings["transfer"]:
        raise BadInput("a corruption does not depend on a model, so it takes no 'transfer'")
    extra = traits.checked(norm, options)
    key = compute_digest(spec.compute_key(seed), extra, settings | {"transfer": None})
    key = compute_digest(key, norm.key) if norm.key else key
    strength = "weak" if settings["transfer"] else traits.strength_with(options, norm)
    views, is_universal = settings["views"].lower(), isinstance(traits, universal)
    threat = ThreatSpec(norm, settings["eight_bit"], None, views, is_universal)
    fields = threat, budgets, traits.is_minimal(options), strength
    return AttackSpec(spec, key, *fields, stops_early=not is_corruption)
