"""Prepares a defended model for its cells: batch size, randomness and the models to search on."""

from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from harness.acceleration import mixed_precision, search_passes
from harness.acceleration.optimize import create_traceable_copy, get_applied_passes, optimize_model
from harness.acceleration.passes import list_enabled_passes
from harness.acceleration.search_passes import SearchPass
from harness.attacks.target import Target
from harness.data.batching import Batch
from harness.data.subset import Subset
from harness.evaluation.base_model_builder import build_base_model
from harness.evaluation.evaluator import Evaluator
from harness.models.adapters import BackwardAdapter
from harness.models.feature_hooks import capture_features_if_tapped, has_taps
from harness.models.modes import freeze_model
from harness.models.wrappers import InputCopyingWrapper, declares_randomness, get_search_model
from harness.planning.model_adaptation import adapt_gradient, adapt_model, depends_on_batch
from harness.planning.specs import AttackSpec, ModelVariant
from harness.surrogates.bpda import find_surrogates
from harness.surrogates.missing_gradients import WithoutGradient, guard_gradient
from harness.threat_models.lp import per_row
from harness.training.artifact_cache import BuildContext
from harness.utils.device import estimate_batch_size, has_bfloat16
from harness.utils.hashing import compute_digest
from harness.utils.pytree import are_close
from harness.utils.rng import preserve_global_rng, seed_globals, use_streams

EOT_SAMPLES = 10
_PROBE_SAMPLES = 4
_LARGE_VALUES = 2**16  # above this sample size, the probe batch has two samples
_PROBE_REPETITIONS = 4
_BISECTION_STEPS = 10
_MAX_CACHED_ROWS, _MAX_CACHED_VALUES = 256, 2**25


@dataclass(frozen=True)
class EvaluationContext:
    variant: ModelVariant
    evaluator: Evaluator
    device: torch.device
    probe: Batch
    is_batch_dependent: bool = False
    backward_dtype: torch.dtype | None = None  # of the copy that attacks search on
    perturbed_inputs: dict[tuple[AttackSpec, float, int], Tensor] = field(default_factory=dict)
    """By attack, eps and position: the inputs that were scored, if all of them fit."""

    @property
    def caches_perturbed_inputs(self) -> bool:
        """In a run this small, attacking again for the gallery would be much of the work."""
        data = self.variant.dataset_spec
        max_rows = min(_MAX_CACHED_ROWS, _MAX_CACHED_VALUES / data.values_per_sample)
        return bool(data.gallery) and len(data.test) * (len(self.variant.cells) - 1) <= max_rows

    @property
    def eot_samples(self) -> int:
        return EOT_SAMPLES if self.evaluator.is_random else 1

    def create_target(self, truth: Any, ids: list[str], **overrides: Any) -> Target:
        evaluator = self.evaluator
        defaults = {
            "seed": evaluator.seed,
            "batch_size": evaluator.batch_size,
            "stops_early": not evaluator.is_random,
            "eot_samples": self.eot_samples,
            "get_optimized_model": lambda: self.optimized_model,
            "get_surrogates": lambda: self._surrogates,
            "get_undefended_model": lambda: self._undefended_model,
        }
        return Target.of(evaluator.task, evaluator.model, truth, ids, **defaults | overrides)

    @cached_property
    def _surrogates(self) -> list[nn.Module]:
        task, probe = self.evaluator.task, self.probe
        if probe.inputs[0].numel() > _LARGE_VALUES and not task.has_logits:
            probe = probe.take(slice(1))
        forward = partial(task.output, truth=probe.truth)
        if not isinstance(model := self.optimized_model, BackwardAdapter):
            with preserve_global_rng():
                model = create_traceable_copy(
                    get_search_model(self.evaluator.model), forward, probe.inputs
                )
        return find_surrogates(model, forward, probe.inputs, task.has_logits)

    @cached_property
    def _undefended_model(self) -> nn.Module | None:
        if not self.variant.base_model.is_trained:
            return None
        with preserve_global_rng():
            context = BuildContext(self.device, None)
            model = freeze_model(build_base_model(self.variant.base_model, context))
            model = adapt_model(self.evaluator.task, model, self.probe)
            is_same = compute_digest(model) == compute_digest(self.evaluator.model)
            return None if is_same else self._optimize(model)

    @cached_property
    def optimized_model(self) -> nn.Module:
        model = get_search_model(self.evaluator.model)
        with preserve_global_rng():
            if self.evaluator.is_random and not declares_randomness(model):
                # Its random values cannot be repeated, so a copy cannot be validated.
                return self._guard_gradient(model)
            return self._optimize(model)

    def _guard_gradient(self, model: nn.Module) -> nn.Module:
        task, first = self.evaluator.task, self.probe.take(slice(1))
        guarded = guard_gradient(model, lambda m, x: task.output(m, x, first.truth), first.inputs)
        adapted = adapt_gradient(task, model, first) if type(guarded) is WithoutGradient else model
        return guarded if adapted is model else adapted

    def _optimize(self, model: nn.Module, is_portable: bool = False) -> nn.Module:
        def forward(model: nn.Module, inputs: Tensor) -> Any:
            """Also return the features, so that the optimized model preserves them."""
            rows = self.probe.take(slice(len(inputs)))
            with capture_features_if_tapped(model) as features, use_streams(lambda: rows.ids):
                output = self.evaluator.task.output(model, inputs, rows.truth)
            return output, features

        optimized = optimize_model(
            model, forward, self.probe.inputs, self.backward_dtype, is_portable
        )
        return self._guard_gradient(model) if type(optimized) is InputCopyingWrapper else optimized

    def select_backward_dtype(self, is_bfloat16: bool) -> "EvaluationContext":
        is_low = is_bfloat16 and has_bfloat16(self.device)
        return replace(self, backward_dtype=torch.bfloat16) if is_low else self

    @property
    def applied_passes(self) -> list[str]:
        """The optimizations that attacks have used so far."""
        model = vars(self).get("optimized_model")
        names = [
            name for item in self._search_passes.values() if item for name in item.list_names()
        ]
        return list(dict.fromkeys([*(get_applied_passes(model) if model else ()), *names]))

    @cached_property
    def _search_passes(self) -> dict[str, SearchPass | None]:
        return {}

    def get_search_pass(self, precision: str) -> SearchPass | None:
        """`precision` is "float32", "tf32", "checked-tf32", "mixed" or "auto" (mixed if faster).

        Returns None if the model or the device does not support it.
        """
        if precision not in self._search_passes:
            with preserve_global_rng():
                self._search_passes[precision] = self._create_search_pass(precision)
        return self._search_passes[precision]

    def _create_search_pass(self, precision: str) -> SearchPass | None:
        task, batch_size = self.evaluator.task, self.evaluator.batch_size
        if precision == "tf32":
            return search_passes.create_tf32_pass(self.device)
        is_stateful = self.evaluator.is_random or has_taps(self.evaluator.model)
        if is_stateful or not task.is_plain_classifier(self.probe.truth):
            return None
        exact = partial(task.predict, self.optimized_model)
        if precision == "float32":
            if self.device.type == "cpu":  # compiled code is no faster than the CPU passes
                return None
            return search_passes.create_compiled_pass(exact, self.device, batch_size)
        if precision == "checked-tf32":
            return search_passes.create_checked_tf32_pass(exact, self.probe.inputs, batch_size)
        dtype = mixed_precision.select_dtype(self.device)
        if dtype is None or "mixed-precision" not in list_enabled_passes():
            return None
        model = self._optimize(get_search_model(self.evaluator.model), is_portable=True)
        if get_applied_passes(model):  # it is a copy
            mixed_precision.cast_weights(model, dtype)
        mixed = mixed_precision.add_autocast(partial(task.predict, model), dtype)
        settings = self.probe.inputs, batch_size, precision == "mixed"
        return search_passes.create_mixed_pass(exact, mixed, *settings)


def create_context(
    variant: ModelVariant,
    model: nn.Module,
    device: torch.device,
    batch_size: int | None,
    samples: Subset | None = None,
) -> EvaluationContext:
    task, test = variant.dataset_spec.task, samples or variant.dataset_spec.test
    seed_globals(variant.seed)
    first = next(test.read_batches(1, device))
    model = adapt_model(task, model, first)
    if batch_size is None:
        forward = partial(task.output, InputCopyingWrapper(model), truth=first.truth)
        batch_size = estimate_batch_size(forward, first.inputs)
    is_large = test.read(0).inputs.numel() > _LARGE_VALUES
    count = min(batch_size, len(test), 2 if is_large else _PROBE_SAMPLES)
    probe = next(test.read_batches(count, device, range(count)))
    evaluator = Evaluator(task, model, variant.metric_specs, batch_size, variant.seed)
    output = evaluator.predict(probe.inputs, probe.truth, probe.ids)
    if declares_randomness(model) or _is_random(evaluator, probe, output):
        evaluator = replace(evaluator, is_random=True)
    if is_batch_dependent := depends_on_batch(task, model, probe, evaluator.is_random):
        evaluator, probe = replace(evaluator, batch_size=1), first
    return EvaluationContext(variant, evaluator, device, probe, is_batch_dependent)


def _is_random(evaluator: Evaluator, probe: Batch, first: Any) -> bool:
    """A majority vote repeats its output except near a decision boundary, so also bisect to one."""

    def predict(inputs: Tensor, repetition: int = 0) -> Any:
        return evaluator.predict(inputs, probe.truth, probe.ids, repetition)

    outputs = (predict(probe.inputs, repetition) for repetition in range(1, _PROBE_REPETITIONS))
    if not all(are_close(first, output, 1e-5) for output in outputs):
        return True
    if (margin := evaluator.task.margin) is None:
        return False
    # The labels of an upstream model's images may be outside its classes.
    truth = first.argmax(1) if evaluator.task.has_logits else probe.truth

    def crosses_boundary(output: Any) -> Tensor:
        differs = (margin(output, truth) < 0) != (margin(first, truth) < 0)
        return per_row(differs, probe.inputs)

    near, far = probe.inputs, probe.inputs.roll(1, 0)
    far = far.where(crosses_boundary(predict(far)), 1 - near.flip(-2))
    for _ in range(_BISECTION_STEPS):
        middle = (near + far) / 2
        if not are_close(output := predict(middle), predict(middle, 1), 1e-4):
            return True
        has_crossed = crosses_boundary(output)
        near, far = near.where(has_crossed, middle), middle.where(has_crossed, far)
    return False
