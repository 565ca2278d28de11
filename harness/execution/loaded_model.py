"""The model of one variant in a worker's memory, with the contexts that its jobs need."""

from dataclasses import dataclass, field, replace
from functools import cached_property

from torch import nn

from harness.evaluation.attack_runner import AttackRunner
from harness.evaluation.base_model_builder import build_base_model
from harness.evaluation.context import EvaluationContext, create_context
from harness.evaluation.model_builder import build_model
from harness.evaluation.search import Search, create_search
from harness.evaluation.transfer_cache import TransferCache
from harness.evaluation.universal_search import UniversalSearch
from harness.models.modes import freeze_model
from harness.planning.specs import AttackSpec, BaseModelSpec, ModelVariant
from harness.tracing.dependencies import Dependencies
from harness.training.artifact_cache import BuildContext
from harness.utils.hashing import compute_checksums, compute_digest


@dataclass
class LoadedModel:
    """Everything is built on first use."""

    variant: ModelVariant
    build_context: BuildContext
    batch_size: int | None = None  # None: estimate it
    transfer_cache: TransferCache = field(default_factory=TransferCache)
    dependencies: Dependencies = field(default_factory=Dependencies)  # what building `module` used
    _sources: dict[tuple[object, bool], EvaluationContext] = field(default_factory=dict)

    @cached_property
    def module(self) -> nn.Module:
        with self.dependencies:
            return build_model(self.variant, self.build_context)

    @cached_property
    def initial_digests(self) -> tuple[str, str]:
        """The digests of the whole module and of its state, before any forward pass."""
        return compute_digest(self.module), self.hash_state()

    def hash_state(self) -> str:
        modes = [submodule.training for submodule in self.module.modules()]
        tensors = [*self.module.parameters(), *self.module.buffers()]
        return compute_digest(
            compute_checksums(tensors), [tensor.shape for tensor in tensors], modes
        )

    @cached_property
    def context(self) -> EvaluationContext:
        return create_context(self.variant, self.module, self.build_context.device, self.batch_size)

    @property
    def current_batch_size(self) -> int:
        """The batch size in use; 1 if it has not been estimated yet."""
        context = vars(self).get("context")
        return context.evaluator.batch_size if context else self.batch_size or 1

    @property
    def applied_passes(self) -> list[str]:
        """The optimizations of the model that the most recent attack searched on."""
        return [name for source in self._sources.values() for name in source.applied_passes]

    def build_source(self, source: BaseModelSpec) -> nn.Module:
        """Build a transfer source, whose artifacts are not the defended model's."""
        return freeze_model(build_base_model(source, replace(self.build_context, artifacts=[])))

    def create_search(self, spec: AttackSpec) -> Search:
        key = spec.source, spec.spec.settings["precision"] == "bfloat16"
        if key not in self._sources:
            source = self.context
            if spec.source:
                model = self.build_source(spec.source)
                source = create_context(self.variant, model, source.device, self.batch_size)
            self._sources = {key: source.select_backward_dtype(key[1])}
        if spec.threat_model.is_universal:
            return UniversalSearch(self._sources[key], spec, self.build_context)
        return create_search(self._sources[key], spec, self.transfer_cache)

    def create_runner(self, spec: AttackSpec, budgets: list[float]) -> AttackRunner:
        return AttackRunner(self.context, self.create_search(spec), budgets)
