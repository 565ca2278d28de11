"""Loads and validates a plan's datasets, models and training sets, each once."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import nn

from harness.attacks.traits import get_attack_traits
from harness.attacks.universal import universal
from harness.data.dataset import Split
from harness.data.subset import Subset, select_subset
from harness.errors import BadInput, Unsuitable, add_error_context, did_you_mean
from harness.models.feature_hooks import has_taps
from harness.planning import compatibility, specs
from harness.planning.component_spec import ComponentSpec
from harness.planning.instantiation import compute_origin, create_model, load_dataset
from harness.planning.specs import (
    AttackSpec,
    BaseModelSpec,
    DatasetSpec,
    ModelVariant,
    TrainingSpec,
)
from harness.registry.loader import Loader
from harness.tracing.dependencies import Dependencies
from harness.training.recipe import Recipe
from harness.utils.hashing import compute_digest
from harness.utils.precision import use_default_numerics

UPSTREAM_IMAGE_COUNT = 256  # unless the entry has a `limit` or `sample`


class ResourceLoader:
    def __init__(
        self,
        loader: Loader,
        device: torch.device,
        shared_recipe: Recipe,
        find_training_set: Callable[[str, str], ComponentSpec],
        validated_keys: set[str],
    ) -> None:
        """find_training_set: (a recipe's `dataset`, its source location) -> that dataset.
        validated_keys: those of an earlier plan, whose validation pass is skipped."""
        self._loader, self._device, self._shared_recipe = loader, device, shared_recipe
        self._find_training_set, self._previously_validated = find_training_set, validated_keys
        self.validated_keys: dict[str, None] = {}
        self.incompatible: dict[tuple[ComponentSpec, ComponentSpec], dict[str, str]] = {}
        self.output_errors: dict[BaseModelSpec, str] = {}
        self._datasets: dict[tuple[ComponentSpec, str, int], DatasetSpec] = {}
        self._base_models: dict[tuple[DatasetSpec, ComponentSpec, int], BaseModelSpec] = {}
        self._train_splits: dict[DatasetSpec, Split] = {}
        self._trainings: dict[tuple[DatasetSpec, Recipe], TrainingSpec] = {}
        self._fitting_samples: dict[tuple[DatasetSpec, Recipe], Subset] = {}
        self._upstreams: dict[tuple[ComponentSpec, ...], specs.UpstreamSpec] = {}

    def get_dataset(self, spec: ComponentSpec, seed: int) -> DatasetSpec:
        with add_error_context(spec.location):
            key = spec, compute_origin(spec, seed), seed if spec.settings["sample"] else 0
            if key not in self._datasets:
                self._datasets[key] = load_dataset(spec, seed, self._loader)
            return self._datasets[key]

    def get_base_model(self, data: DatasetSpec, spec: ComponentSpec, seed: int) -> BaseModelSpec:
        if base := self._base_models.get((data, spec, seed)):
            return base
        compatibility.check_task(spec.settings["task"], data)
        with add_error_context(spec.location), use_default_numerics(), Dependencies() as used:
            declared, module = create_model(spec, data, seed)
            key = compute_digest(spec.compute_key(seed), module)
        compatibility.check_task(declared.task, data)
        with use_default_numerics(), used:
            output_error = self._validate_output(data, spec, module, key)
        recipe = spec.settings["train"]
        training = recipe and self._get_training(recipe, data, spec, seed)
        is_trained = bool(declared.trained or spec.settings["weights"] or training)
        base = BaseModelSpec(data, spec, seed, key, training, is_trained, has_taps(module), used)
        if output_error:
            self.output_errors[base] = output_error
        # A run starts with the first model, so keep it unless the validation pass changed it.
        if not self._base_models and compute_digest(spec.compute_key(seed), module) == key:
            base.prebuilt.append(module.cpu())
        self._base_models[data, spec, seed] = base
        return base

    def create_variant(self, base: BaseModelSpec, defense: ComponentSpec) -> ModelVariant:
        """Return the variant without attacks and metrics."""
        upstreams = {}
        for spec in defense.walk_specs():
            upstreams[spec] = {n: self._get_upstream(roles) for n, roles in spec.upstreams.items()}
            compatibility.check_defense(spec, base, list(upstreams[spec].values()))
        trainings = dict(self._list_defense_trainings(base, defense))
        if not (base.is_trained or trainings):
            advice = "give it 'weights' or 'train', or add a training defense such as 'standard'"
            raise Unsuitable(f"nothing would train the model; {advice}")
        return ModelVariant(base, defense, trainings, upstreams)

    def add_fitting_samples(self, attack: AttackSpec, data: DatasetSpec, seed: int) -> AttackSpec:
        """Return a universal attack with its training samples, of which none is a test sample."""
        spec = attack.spec
        traits = get_attack_traits(spec.code.function)
        assert isinstance(traits, universal)
        count = traits.sample_count
        limit = count(**spec.resolve_options(seed)) if callable(count) else count
        recipe = Recipe(dataset=self._shared_recipe.dataset, limit=limit)
        if (key := (data, recipe)) not in self._fitting_samples:
            samples = self._get_training(recipe, data, spec, seed).samples
            tested = set(data.test.fingerprints)
            pairs = zip(samples.indices, samples.fingerprints, strict=True)
            if not (unseen := [index for index, name in pairs if name not in tested]):
                raise Unsuitable("every training sample is also a test sample")
            if len(unseen) < len(samples):
                samples = replace(samples, indices=unseen)
            self._fitting_samples[key] = samples
        training = TrainingSpec(recipe, self._fitting_samples[key])
        key_with_samples = compute_digest(attack.key, training.samples.key)
        return replace(attack, key=key_with_samples, training_spec=training)

    def _validate_output(
        self, data: DatasetSpec, spec: ComponentSpec, module: nn.Module, model_key: str
    ) -> str:
        """Return what is wrong with the output, or "". Raise `Unsuitable` to skip the pair."""
        key = compute_digest(model_key, data.test.key, data.task_key, data.dataset.classes)
        error = ""
        try:
            if key not in self.validated_keys and key not in self._previously_validated:
                error = compatibility.find_output_error(
                    data, module, self._device, spec.code.is_built_in
                )
        except Unsuitable as reason:
            labels = {"dataset": data.spec.label, "model": spec.label}
            self.incompatible[data.spec, spec] = labels | {"reason": str(reason)}
            raise
        self.validated_keys |= {} if error else {key: None}
        return error

    def _list_defense_trainings(
        self, base: BaseModelSpec, defense: ComponentSpec
    ) -> Iterator[tuple[ComponentSpec, TrainingSpec]]:
        trainers = [spec for spec in defense.walk_specs() if "training" in spec.signature.injected]
        if not trainers and any(spec.settings["train"] for spec in defense.walk_specs()):
            raise BadInput(f"{defense.location} trains nothing, so it takes no 'train'")
        outer_recipe = self._shared_recipe.merge_overrides(defense.settings["train"])
        for spec in trainers:
            recipe = outer_recipe.merge_overrides(spec.settings["train"])
            yield spec, self._get_training(recipe, base.dataset_spec, spec, base.seed)

    def _get_training(
        self, recipe: Recipe, data: DatasetSpec, owner: ComponentSpec, seed: int
    ) -> TrainingSpec:
        if recipe.dataset:
            spec = self._find_training_set(recipe.dataset, f"{owner.location}: 'train'")
            data = self.get_dataset(spec, seed)
        if data.dataset.train is None:
            raise Unsuitable(f"{data.spec.label} has no train split; set 'train.dataset'")
        for name in recipe.augment:
            if name not in data.task.augmentations:
                hint = did_you_mean(name, data.task.augmentations)
                raise Unsuitable(f"'augment' has no '{name}' here; {hint}")
        if (data, recipe) not in self._trainings:
            with add_error_context(data.spec.location):
                samples = self._select_train_subset(data, recipe.limit)
            self._trainings[data, recipe] = TrainingSpec(recipe, samples)
        return self._trainings[data, recipe]

    def _select_train_subset(
        self, data: DatasetSpec, limit: int | None, sample: int | None = None
    ) -> Subset:
        source, origin = data.test.source, compute_digest(data.test.origin, "train")
        if data not in self._train_splits:
            self._train_splits[data] = source.dependencies.call(data.dataset.train)
        subset = select_subset(self._train_splits[data], origin, limit, sample, source=source)
        _ = subset.key  # reads every sample, so that a bad one stops the run here
        return subset

    def _get_upstream(self, roles: dict[str, ComponentSpec]) -> specs.UpstreamSpec:
        """Always at seed 0, so that an artifact made from it is made once."""
        if upstream := self._upstreams.get(key := tuple(roles.values())):
            return upstream
        image_data = data = self.get_dataset(_add_default_limit(roles["dataset"]), 0)
        if "images" in roles:
            image_data = self.get_dataset(_add_default_limit(roles["images"]), 0)
        if image_data is not data:
            compatibility.check_capabilities(["logits"], data)  # to label the images with
        base = self.get_base_model(data, roles["model"], 0)
        variant = self.create_variant(base, roles["defense"])
        images, size = image_data.test, map(image_data.spec.settings.get, ("limit", "sample"))
        if image_data.dataset.train:  # a perturbation can reveal the test image that it came from
            with add_error_context(image_data.spec.location):
                images = self._select_train_subset(image_data, *size)
        self._upstreams[key] = specs.UpstreamSpec(variant, images, image_data is data)
        return self._upstreams[key]


def _add_default_limit(dataset: ComponentSpec) -> ComponentSpec:
    if dataset.settings["limit"] or dataset.settings["sample"]:
        return dataset
    return replace(dataset, settings=dataset.settings | {"limit": UPSTREAM_IMAGE_COUNT})
