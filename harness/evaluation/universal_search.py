"""Fits a universal attack's pattern on training samples, caches it, and applies it to rows."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from harness.attacks.target import PASS_COUNT_COLUMNS
from harness.attacks.universal import (
    FittingBatch,
    FittingSamples,
    apply_pattern,
    get_pattern_shape,
    validate_pattern,
)
from harness.data.batching import Batch
from harness.evaluation.base_model_builder import create_training
from harness.evaluation.context import EvaluationContext
from harness.evaluation.search import Scores, Search
from harness.evaluation.transfer_cache import TransferCache
from harness.fingerprints.behavior_probe import Probe, probe_model
from harness.planning.specs import AttackSpec
from harness.threat_models.lp import per_row
from harness.tracing.dependencies import Dependencies
from harness.training.artifact_cache import BuildContext
from harness.utils.formatting import format_eps
from harness.utils.hashing import compute_digest
from harness.utils.rng import sample_streams

_FILE_NAME = "pattern.safetensors"


class UniversalSearch(Search):
    """The attack returns only the pattern, so every test sample gets the same one."""

    def __init__(
        self, source: EvaluationContext, spec: AttackSpec, build_context: BuildContext
    ) -> None:
        super().__init__(source, spec, TransferCache())
        assert spec.training_spec
        self._training_spec, self._samples = spec.training_spec, spec.training_spec.samples
        self._build_context = replace(build_context, artifacts=[])  # it is no part of the model
        self._patterns: dict[float, Tensor] = {}

    def run(
        self, rows: Batch, labels: Tensor | None, eps: Tensor | None = None, is_exact: bool = False
    ) -> tuple[Tensor, Scores]:
        assert eps is not None
        value = min(self.spec.budgets, key=lambda budget: abs(budget - float(eps.flatten()[0])))
        perturbed = self._apply_pattern(rows, eps, self.get_pattern(value))
        counts = self._count_passes(torch.zeros(len(eps), len(PASS_COUNT_COLUMNS)))
        counts["gradients"] += bool(self.spec.spec.estimate_steps())  # masking affects its fit
        return self.spec.threat_model.merge_views(perturbed, rows.inputs), counts

    def get_pattern(self, eps: float) -> Tensor:
        if eps not in self._patterns:
            path = self._find_or_fit(eps)
            self._patterns[eps] = safetensors.torch.load_file(path)["pattern"]
        return self._patterns[eps].to(self.source.device)

    def _find_or_fit(self, eps: float) -> Path:
        """An undefended model and the transfer attacks from it share one file."""
        spec, variant, evaluator = self.spec, self.source.variant, self.source.evaluator
        base = spec.source or variant.base_model
        is_defended = not spec.source and variant.defense.code.name != "none"

        def probe_models(index: int) -> dict[str, Probe]:
            arguments = evaluator.task, evaluator.model, self._samples, self.source.device
            return {"model": probe_model(*arguments, index)}

        def write_pattern(path: Path) -> None:
            safetensors.torch.save_file({"pattern": self._fit_pattern(eps)}, path)

        model_keys = base.key, evaluator.model, is_defended and variant.defense_key
        data_keys = base.dataset_spec.task_key, self._samples.key
        key = compute_digest(*model_keys, *data_keys, spec.key, spec.threat_model.norm, eps)
        names, settings = ("", "", variant.title), (self._build_context, Dependencies())
        training = create_training(base, self._training_spec, names, *settings)
        training = replace(training, _probe_upstreams=probe_models)
        return training.file(_FILE_NAME, compute_digest(key, variant.seed), write_pattern)

    def _fit_pattern(self, eps: float) -> Tensor:
        threat_model, device = self.spec.threat_model, self.source.device
        sample_shape = threat_model.select_views(self._samples.read(0).inputs[None]).shape[1:]
        shape = get_pattern_shape(sample_shape, eps, threat_model.norm)
        fields = shape, sample_shape.numel(), device, partial(self._draw_batches, eps)
        pattern = self._function(FittingSamples(*fields), eps)
        return validate_pattern(pattern, shape, eps, threat_model.norm)

    def _draw_batches(self, eps: float, steps: int, size: int) -> Iterator[list[FittingBatch]]:
        generator, count = np.random.default_rng(self.source.variant.seed), len(self._samples)
        epochs = (generator.permutation(count).tolist() for _ in itertools.count())
        groups = itertools.batched(itertools.chain.from_iterable(epochs), size)
        progress = self._build_context.progress
        assert progress
        title = f"fitting {self.spec.spec.label} {self.spec.threat_model.norm} {format_eps(eps)}"
        with progress.track_step(title, steps * size) as advance:
            for step, positions in enumerate(itertools.islice(groups, steps)):
                batches = self._samples.read_batches(size, self.source.device, positions)
                yield [self._prepare_batch(batch, eps, step) for batch in batches]
                advance(size)

    def _prepare_batch(self, batch: Batch, value: float, step: int) -> FittingBatch:
        goal, evaluator = self.spec.goal, self.source.evaluator
        # The ids seed the location, pose and lighting, which must differ in each step.
        batch = replace(batch, ids=[f"{name}/{step}/{row}" for row, name in enumerate(batch.ids)])
        labels = evaluator.compute_goal_targets(goal, batch)[0] if goal else None
        eps = per_row(batch.inputs.new_full((len(batch.ids),), value), batch.inputs)
        target = self.create_target(batch, labels, eps, is_exact=False)
        return FittingBatch(target, partial(self._apply_pattern, batch, eps))

    def _apply_pattern(self, rows: Batch, eps: Tensor, pattern: Tensor) -> Tensor:
        clean = self.spec.threat_model.select_views(rows.inputs)
        sites = partial(self._sample_sites, rows)
        return apply_pattern(pattern, clean, eps, self.spec.threat_model.norm, sites)

    def _sample_sites(self, rows: Batch) -> Tensor:
        """A patch's center depends only on the seed and the sample, so models get the same one."""
        size, find_sites = rows.inputs.shape[-2:], self.source.evaluator.task.patch_sites
        streams = [f"{self.source.variant.seed}/{name}/site" for name in rows.ids]
        quantiles = sample_streams(streams, torch.empty(len(streams), 1), "uniform")
        masks = torch.ones(len(streams), *size, dtype=torch.bool)
        if find_sites:
            masks = find_sites(rows.truth, size).cpu()
            masks = masks | ~masks.any((1, 2), keepdim=True)
        counts = masks.flatten(1).cumsum(1)
        indices = torch.searchsorted(counts, (quantiles * counts[:, -1:]).long(), right=True)
        return torch.cat([indices // size[1], indices % size[1]], 1)
