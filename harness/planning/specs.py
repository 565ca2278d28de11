"""The data of a plan. Nothing here builds or runs a model."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from torch import nn

from harness.attacks.traits import Strength, get_attack_traits
from harness.data.dataset import Dataset
from harness.data.subset import Subset
from harness.planning.component_spec import ComponentSpec
from harness.storage.schemas import CellLabels, VariantLabels
from harness.tasks.metric import Metric
from harness.tasks.task import Goal, Task
from harness.threat_models.validation import ThreatSpec
from harness.tracing.dependencies import Dependencies
from harness.training.recipe import Recipe
from harness.utils.hashing import compute_digest


@dataclass(frozen=True, eq=False)
class DatasetSpec:
    spec: ComponentSpec
    dataset: Dataset
    task: Task
    task_key: str
    task_dependencies: Dependencies
    test: Subset
    values_per_sample: int
    slices: dict[str, list[str]]  # by tag, the value of each test sample
    gallery: bool | list[int]  # whether to show the worst samples, or the positions to show


class TrainingSpec(NamedTuple):
    recipe: Recipe
    samples: Subset


class MetricSpec(NamedTuple):
    label: str
    key: str
    metric: Metric
    spec: ComponentSpec
    family: str = ""  # the label that the parts share, if the metric consists only of parts


@dataclass(frozen=True, eq=False)
class BaseModelSpec:
    """A model on one dataset and seed, before any defense."""

    dataset_spec: DatasetSpec
    spec: ComponentSpec
    seed: int
    key: str  # its code, options and weights before any training
    training_spec: TrainingSpec | None
    is_trained: bool
    has_taps: bool
    dependencies: Dependencies  # of its first construction
    prebuilt: list[nn.Module] = field(default_factory=list)  # by the planner; to be used once

    @property
    def title(self) -> str:
        return f"{self.dataset_spec.spec.label} / {self.spec.label} / seed {self.seed}"


@dataclass(frozen=True, eq=False)
class AttackSpec:
    """One attack or certifier in one threat model. Its cells, one per eps, run together."""

    spec: ComponentSpec
    key: str
    threat_model: ThreatSpec
    budgets: list[float]
    is_minimal: bool
    strength: Strength
    goal: Goal | None = None
    source: BaseModelSpec | None = None  # the model whose gradients are transferred
    stops_early: bool = True  # if false, misclassified samples get every step too
    training_spec: TrainingSpec | None = None  # the samples that a universal attack is fitted on

    @property
    def saves_inputs(self) -> bool:
        return self.spec.settings.get("save_inputs", False)


class Cell(NamedTuple):
    attack_spec: AttackSpec | None  # None for the clean cell
    eps: float

    @property
    def is_minimal(self) -> bool:
        return self.attack_spec is not None and self.attack_spec.is_minimal and self.eps > 0

    @property
    def is_certifier(self) -> bool:
        return self.attack_spec is not None and self.attack_spec.spec.entry.kind == "certifier"

    @property
    def labels(self) -> CellLabels:
        if (attack := self.attack_spec) is None:
            return {"attack": "none", "norm": "", "threat": "", "eps": 0.0}
        return {"attack": attack.spec.label, **attack.threat_model.labels, "eps": self.eps}


CLEAN = Cell(None, 0.0)


@dataclass(frozen=True, eq=False)
class UpstreamSpec:
    """The value of an `Upstream` option: another model, and the images to attack it on."""

    variant: "ModelVariant"
    images: Subset
    has_labels: bool  # if not, the model's predictions serve as labels

    @cached_property
    def key(self) -> str:
        return compute_digest(self.variant.model_key, self.images.key, self.has_labels)


@dataclass(frozen=True, eq=False)
class ModelVariant:
    """One dataset, model, defense and seed, with the attacks and metrics to evaluate it by."""

    base_model: BaseModelSpec
    defense: ComponentSpec
    # These two are by defense, including nested ones; upstream specs then by option name.
    defense_training_specs: dict[ComponentSpec, TrainingSpec]
    upstream_specs: dict[ComponentSpec, dict[str, UpstreamSpec]]
    attack_specs: list[AttackSpec] = field(default_factory=list)
    metric_specs: list[MetricSpec] = field(default_factory=list)
    certifier_specs: list[AttackSpec] = field(default_factory=list)

    @property
    def dataset_spec(self) -> DatasetSpec:
        return self.base_model.dataset_spec

    @property
    def seed(self) -> int:
        return self.base_model.seed

    @property
    def training_specs(self) -> list[TrainingSpec]:
        specs = self.base_model.training_spec, *self.defense_training_specs.values()
        return [spec for spec in specs if spec]

    @property
    def upstreams(self) -> list[UpstreamSpec]:
        return [spec for by_name in self.upstream_specs.values() for spec in by_name.values()]

    @property
    def transfer_sources(self) -> list[BaseModelSpec]:
        return [attack.source for attack in self.attack_specs if attack.source]

    @property
    def specs(self) -> list[ComponentSpec]:
        return [self.dataset_spec.spec, self.base_model.spec, self.defense]

    @property
    def labels(self) -> VariantLabels:
        dataset, model, defense = (spec.label for spec in self.specs)
        return {"dataset": dataset, "model": model, "defense": defense, "seed": self.seed}

    @property
    def title(self) -> str:
        return "{dataset} / {model} / {defense} / seed {seed}".format(**self.labels)

    @property
    def budget_specs(self) -> list[AttackSpec]:
        return self.attack_specs + self.certifier_specs

    @cached_property
    def cells(self) -> list[Cell]:
        return [CLEAN, *(Cell(spec, eps) for spec in self.budget_specs for eps in spec.budgets)]

    @property
    def uses_gradients(self) -> bool:
        """Whether some attack follows this model's gradients, or those of its surrogates."""
        white_box = (attack.spec for attack in self.attack_specs if not attack.source)
        return any(get_attack_traits(spec.code.function).uses_gradients for spec in white_box)

    @cached_property
    def defense_key(self) -> str:
        return compute_digest(self.defense.compute_key(self.seed), [u.key for u in self.upstreams])

    @cached_property
    def model_key(self) -> str:
        """All that determines the defended model, as far as it is known before training."""
        trainings = [(recipe, samples.key) for recipe, samples in self.training_specs]
        keys = self.dataset_spec.task_key, self.base_model.key, self.defense_key
        return compute_digest(*keys, trainings, self.seed)
