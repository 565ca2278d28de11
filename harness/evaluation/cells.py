"""Computes the per-sample records of cells, one chunk of samples at a time."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from harness.attacks.target import PASS_COUNT_COLUMNS
from harness.data.dataset import Sample
from harness.data.saved_inputs import encode_archive
from harness.errors import Violation
from harness.evaluation.attack_runner import AttackRunner
from harness.evaluation.audit import ChunkAudit
from harness.evaluation.context import EvaluationContext
from harness.evaluation.evaluator import Column
from harness.evaluation.search import Scores
from harness.planning.specs import Cell
from harness.tasks.metric import Array, Deployed, Metric, Records
from harness.utils.device import synchronize_device
from harness.utils.formatting import format_eps
from harness.utils.hashing import compute_digest
from harness.utils.rng import derive_seed, seed_globals

_PROFILED_SAMPLES = 8
ARCHIVE = "inputs_archive"  # not a column: it is removed before the records are stored

ProgressCallback = Callable[[int], None]


def evaluate_clean(context: EvaluationContext, chunk: range, advance: ProgressCallback) -> Records:
    evaluator, data = context.evaluator, context.variant.dataset_spec
    seed_globals(context.variant.seed + chunk.start)
    start_time, scores = time.perf_counter(), []
    for batch in data.test.read_batches(evaluator.batch_size, context.device, chunk):
        scores.append(evaluator.score(batch.inputs, batch, data.dataset))
        if (non_finite := (scores[-1]["finite"] < 1).nonzero()).numel():
            name = batch.ids[int(non_finite[0])]
            raise Violation(f"the model's output is NaN or infinite on the clean sample {name}")
        advance(len(batch.ids))
    records = {name: np.concatenate([_to_array(s[name]) for s in scores]) for name in scores[0]}
    count = len(chunk)
    records |= {"batch_dependent": np.ones(count)} if context.is_batch_dependent else {}
    return records | {
        "id": np.array(data.test.ids[chunk.start : chunk.stop], dtype=object),
        "clean_fooled": records["fooled"],
        "size": np.zeros(count),
        "minimal_size": np.full(count, np.nan),
        **{name: np.zeros(count) for name in (*PASS_COUNT_COLUMNS, "gradients")},
        "seconds": np.full(count, (time.perf_counter() - start_time) / count),
    }


def profile_model(context: EvaluationContext, metric: Metric) -> Records:
    task, test = context.evaluator.task, context.variant.dataset_spec.test
    # In the split's order: if the subset is ordered by shape, its first samples are the largest.
    positions = np.argsort(test.indices)[:_PROFILED_SAMPLES].tolist()
    samples = list(test.read_batches(1, context.device, positions))
    keywords = task.context(samples[0].truth)

    def predict(inputs: Tensor) -> Any:
        with torch.no_grad():
            output = task.predict(context.evaluator.model, inputs, **keywords)
        synchronize_device(context.device)
        return output

    key = compute_digest(keywords)
    inputs = [s.inputs for s in samples if compute_digest(task.context(s.truth)) == key]
    assert metric.profile
    return {"statistic": metric.profile(Deployed(predict, inputs))}


def evaluate_attack(
    runner: AttackRunner,
    chunk: range,
    clean: Records,
    advance: ProgressCallback,
    collect_inputs: Callable[[Array, Array, Tensor], None] | None = None,
) -> list[Records]:
    """Return the records of each budget. Samples that are not attacked keep those of `clean`.

    collect_inputs: (budget indices, sample indices, the scored inputs). A later call for the same
        row, from an audit, supersedes the earlier one.
    """
    context, spec, budgets = runner.context, runner.spec, runner.budgets
    start_time = time.perf_counter()
    seed_globals(derive_seed(f"{context.variant.seed}/{spec.key}") + chunk.start)
    columns = {n: np.repeat(v[None], len(budgets), 0) for n, v in clean.items() if n != "id"}
    if spec.is_minimal:
        columns["minimal_size"][:] = 0
    is_skipped = (clean["fooled"] == 1) & (spec.stops_early and not context.evaluator.is_random)
    advance(int(is_skipped.sum()))

    def store_rows(budget_indices: Array, samples: Array, scores: Scores, inputs: Tensor) -> None:
        if context.caches_perturbed_inputs:
            images = inputs.to("cpu", copy=True)
            for index, sample, image in zip(budget_indices, samples, images, strict=True):
                context.perturbed_inputs[spec, budgets[index], chunk[sample]] = image
        for name in scores.keys() & columns.keys():  # a stored clean cell may not have `tied`
            columns[name][budget_indices, samples] = _to_array(scores[name])
        if collect_inputs:
            collect_inputs(budget_indices, samples, inputs)
        if audit:
            audit.track_rows(budget_indices, samples, inputs)

    audit = ChunkAudit(runner, chunk, columns, store_rows) if runner.audit else None
    test, positions = context.variant.dataset_spec.test, chunk.start + np.flatnonzero(~is_skipped)
    for batch in test.read_batches(runner.samples_per_call, context.device, positions.tolist()):
        offsets = np.array(batch.positions) - chunk.start
        for samples, budget_indices, scores, inputs in runner.run_and_score(batch):
            store_rows(budget_indices.numpy(), offsets[samples.numpy()], scores, inputs)
        advance(len(offsets))
    if audit:
        columns |= audit.run(clean["id"])
    # The budgets shared their batches, so the time is divided by their pass counts.
    passes = 1 + columns["forward"] + columns["backward"]
    columns["seconds"] = passes * (time.perf_counter() - start_time) / passes.sum()
    ids = {"id": clean["id"]}
    return [ids | {name: v[i] for name, v in columns.items()} for i in range(len(budgets))]


def evaluate_and_save_attack(
    runner: AttackRunner, chunk: range, clean: Records, advance: ProgressCallback
) -> Iterator[Records]:
    """As `evaluate_attack`, with the bytes of each budget's scored inputs under `ARCHIVE`."""
    variant, data = runner.context.variant, runner.context.variant.dataset_spec
    images: list[dict[int, Tensor]] = [{} for _ in runner.budgets]

    def collect_inputs(budget_indices: Array, samples: Array, inputs: Tensor) -> None:
        rows = zip(budget_indices, samples, inputs.to("cpu", copy=True), strict=True)
        for index, sample, image in rows:
            images[index][sample] = image

    results = evaluate_attack(runner, chunk, clean, advance, collect_inputs)
    originals = list(data.test.read_all(chunk))
    batches = data.test.collate_batches(originals, len(chunk), torch.device("cpu"))
    clean_images = [image for batch in batches for image in batch.inputs]
    for eps, records, perturbed in zip(runner.budgets, results, images, strict=True):
        samples = [
            Sample(perturbed.pop(index, clean_images[index]), original.truth)
            for index, (_, original) in enumerate(originals)
        ]
        labels = {**Cell(runner.spec, eps).labels, "eps": format_eps(eps), "model": variant.title}
        cell = "{attack} {norm} {eps} on {model}".format(**labels)
        extra = {"is_misclassified": records["fooled"] > 0} if data.task.margin else {}
        content = encode_archive(data.dataset, data.test, chunk, samples, cell, **extra)
        yield {**records, ARCHIVE: np.frombuffer(content, np.uint8)}


def _to_array(column: Column) -> Array:
    if isinstance(column, Tensor):
        return column.cpu().numpy()
    return np.fromiter((row.numpy() for row in column), dtype=object, count=len(column))
