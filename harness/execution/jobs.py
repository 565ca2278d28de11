"""The units of work that need a model. A job is picklable, and names specs by their index."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

from harness.errors import Violation
from harness.evaluation import cells
from harness.evaluation.base_model_builder import build_base_model
from harness.evaluation.cells import ProgressCallback
from harness.evaluation.certification import evaluate_certifier
from harness.evaluation.gallery import GalleryItems, render_gallery
from harness.evaluation.gradient_diagnostics import run_gradient_diagnostics
from harness.evaluation.pattern_export import encode_pattern
from harness.evaluation.universal_search import UniversalSearch
from harness.execution.cache_keys import ModelIdentity, identify_model
from harness.execution.loaded_model import LoadedModel
from harness.fingerprints.validation import Fingerprint
from harness.tasks.metric import Records
from harness.threat_models.patch import PATCH_NORM
from harness.utils.progress import Progress


@dataclass(frozen=True)
class Job[Value](ABC):
    variant_index: int
    title: str

    @abstractmethod
    def run(self, model: LoadedModel, progress: Progress) -> Value: ...


class JobResult[Value](NamedTuple):
    value: Value
    environment: dict[str, str]
    fingerprint: Fingerprint  # of what the job itself used
    applied_passes: list[str]


class JobFailure(NamedTuple):
    cause: str


class TrainBaseJob(Job[None]):
    def run(self, model: LoadedModel, progress: Progress) -> None:
        build_base_model(model.variant.base_model, model.build_context)


class BuildJob(Job[ModelIdentity]):
    def run(self, model: LoadedModel, progress: Progress) -> ModelIdentity:
        return identify_model(model)


@dataclass(frozen=True)
class EvaluationJob(Job[list[Records]]):
    """Computes one set of records for each of its work items, and leaves the model unchanged."""

    weights_digest: str  # that the `BuildJob` reported
    chunk: range
    cell_count: float  # its part of the run's progress

    def run(self, model: LoadedModel, progress: Progress) -> list[Records]:
        weights_digest, state_digest = model.initial_digests
        if weights_digest != self.weights_digest:
            digests = f"weights digest is {weights_digest}, expected {self.weights_digest}"
            raise Violation(f"model construction is not deterministic: {digests}")
        with progress.track_step(self.title, len(self.chunk), self.cell_count) as advance:
            records = self.evaluate(model, advance)
        if model.hash_state() != state_digest:
            raise Violation(
                "the model's weights, buffers or mode changed during the cell; a batch norm layer "
                "does that if an override of train(), or an export, keeps it in train mode"
            )
        return records

    @abstractmethod
    def evaluate(self, model: LoadedModel, advance: ProgressCallback) -> list[Records]: ...


class CleanJob(EvaluationJob):
    def evaluate(self, model: LoadedModel, advance: ProgressCallback) -> list[Records]:
        return [cells.evaluate_clean(model.context, self.chunk, advance)]


@dataclass(frozen=True)
class AttackJob(EvaluationJob):
    spec_index: int  # into `budget_specs`, where the certifiers follow the attacks
    budgets: list[float]
    clean: Records  # of `chunk`

    def evaluate(self, model: LoadedModel, advance: ProgressCallback) -> list[Records]:
        spec = model.variant.budget_specs[self.spec_index]
        if spec in model.variant.certifier_specs:
            return evaluate_certifier(
                model.context, spec, self.budgets, self.chunk, self.clean, advance
            )
        runner = model.create_runner(spec, self.budgets)
        run = cells.evaluate_and_save_attack if runner.spec.saves_inputs else cells.evaluate_attack
        return list(run(runner, self.chunk, self.clean, advance))


@dataclass(frozen=True)
class PatternJob(EvaluationJob):
    """Fits a universal pattern before any worker needs it, and returns its files."""

    cell_index: int

    def evaluate(self, model: LoadedModel, advance: ProgressCallback) -> list[Records]:
        spec, eps = model.variant.cells[self.cell_index]
        assert spec
        search = model.create_search(spec)
        assert isinstance(search, UniversalSearch)
        return [encode_pattern(search.get_pattern(eps), spec.threat_model.norm == PATCH_NORM)]


@dataclass(frozen=True)
class DiagnosticsJob(EvaluationJob):
    clean: Records

    def evaluate(self, model: LoadedModel, advance: ProgressCallback) -> list[Records]:
        return [run_gradient_diagnostics(model.context, self.clean)]


@dataclass(frozen=True)
class GalleryJob(EvaluationJob):
    items: GalleryItems

    def evaluate(self, model: LoadedModel, advance: ProgressCallback) -> list[Records]:
        return [render_gallery(model.context, model.create_runner, self.items)]


@dataclass(frozen=True)
class ProfileJob(EvaluationJob):
    metric_index: int

    def evaluate(self, model: LoadedModel, advance: ProgressCallback) -> list[Records]:
        metric = model.variant.metric_specs[self.metric_index].metric
        return [cells.profile_model(model.context, metric)]
