"""Renders a variant's worst samples. Cells store no pixels, so most are attacked again."""

import base64
import io
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from torch import Tensor

from harness.data.batching import Batch
from harness.evaluation.attack_runner import AttackRunner
from harness.evaluation.context import EvaluationContext
from harness.planning.specs import CLEAN, AttackSpec, Cell, ModelVariant
from harness.tasks.metric import Array, Outcome, Records
from harness.threat_models.validation import ThreatSpec
from harness.utils.rng import seed_globals

_MISCLASSIFIED_SAMPLES, _DENSE_SAMPLES = 4, 1
_MAX_LOSSLESS_SIDE, _MAX_SIDE = 64, 640
_COLUMNS = "id", "attack", "norm", "threat", "eps", "title", "text", "image"

GalleryItems = dict[tuple[int, float], list[int]]
"""By the index of an attack spec and an eps, the positions of the samples to render."""


class _Candidate(NamedTuple):
    eps: float
    attack_index: int
    error_increase: Array


def select_gallery_items(
    variant: ModelVariant,
    get_outcome: Callable[[Cell], Records | str],
    get_error: Callable[[Records], Array] | None,
) -> GalleryItems:
    """For each threat model: the samples misclassified at the smallest eps, or in a task without
    a margin the one whose error increases most."""
    clean, data = get_outcome(CLEAN), variant.dataset_spec
    assert not isinstance(clean, str)
    candidates: dict[ThreatSpec, list[_Candidate]] = {}
    for index, spec in enumerate(variant.attack_specs):
        for eps in filter(None, spec.budgets):
            if not isinstance(records := get_outcome(Cell(spec, eps)), str):
                increase = np.zeros(len(clean["id"]))
                if data.task.margin:
                    increase = (records["fooled"] - clean["fooled"]) / eps
                elif get_error:
                    increase = np.nan_to_num(get_error(records) - get_error(clean))
                candidate = _Candidate(eps, index, increase)
                candidates.setdefault(spec.threat_model, []).append(candidate)
    items: GalleryItems = {}
    for cells in candidates.values():
        cells.sort(key=lambda cell: cell[:2], reverse=True)  # a tie goes to the largest eps
        increases = np.stack([cell.error_increase for cell in cells])
        order = np.argsort(-increases.max(0), kind="stable")
        misclassified = order[increases.max(0)[order] > 0][:_MISCLASSIFIED_SAMPLES]
        worst = misclassified if data.task.margin else order[:_DENSE_SAMPLES]
        for position in data.gallery if isinstance(data.gallery, list) else worst.tolist():
            eps, index, _ = cells[increases[:, position].argmax()]
            items.setdefault((index, eps), []).append(position)
    return items


def render_gallery(
    context: EvaluationContext,
    create_runner: Callable[[AttackSpec, list[float]], AttackRunner],
    items: GalleryItems,
) -> Records:
    """Return a row for each panel, with a text or a base64 image."""

    def perturb(spec: AttackSpec, eps: float, positions: list[int]) -> Iterator[tuple[Batch, Any]]:
        test, device = context.variant.dataset_spec.test, context.device
        cache = context.perturbed_inputs
        seed_globals(context.variant.seed)
        if all((spec, eps, position) in cache for position in positions):
            for sample in test.read_batches(1, device, positions):
                yield sample, cache[spec, eps, sample.positions[0]].to(device)
            return
        runner = create_runner(spec, [eps])
        for batch in test.read_batches(runner.samples_per_call, device, positions):
            for indices, _, _, inputs in runner.run_and_score(batch):
                yield from zip(map(batch.take, indices[:, None]), inputs, strict=True)

    rows: list[tuple[Any, ...]] = []
    for (index, eps), positions in items.items():
        cell = Cell(spec := context.variant.attack_specs[index], eps)
        for sample, perturbed in perturb(spec, eps, positions):
            panels = _render_panels(context, sample, perturbed)
            rows += [(sample.ids[0], *cell.labels.values(), *panel) for panel in panels]
    return {name: np.array([row[n] for row in rows], object) for n, name in enumerate(_COLUMNS)}


def _render_panels(
    context: EvaluationContext, sample: Batch, perturbed: Tensor
) -> Iterator[tuple[str, str, str]]:
    """Yield the title, text and image of each panel of a batch of one."""
    task, clean = context.evaluator.task, sample.inputs[0]
    gain = 0.5 / max(float((perturbed - clean).abs().max()), 1e-6)
    delta = 0.5 + gain * (perturbed - clean)
    images = {"clean": clean, "perturbed": perturbed, f"perturbation, {gain:.0f} times": delta}
    for title, views in images.items():
        names = [f"{title}, {view}" for view in task.views] or [title]
        for name, image in zip(names, views.reshape(-1, *views.shape[-3:]), strict=False):
            yield name, "", _encode_image(image, is_noise=views is delta)

    def render_prediction(inputs: Tensor) -> dict[str, tuple[str, str]]:
        output = context.evaluator.predict(inputs[None], sample.truth, sample.ids)
        outcome = Outcome(output, sample.truth, inputs[None], sample.inputs)
        panels = task.draw(outcome, context.variant.dataset_spec.dataset).items()
        return {n: (p, "") if isinstance(p, str) else ("", _encode_image(p)) for n, p in panels}

    before, after = render_prediction(clean), render_prediction(perturbed)
    for name, panel in before.items():
        if after[name] == panel:
            yield name, *panel
        else:
            yield f"{name}, clean", *panel
            yield f"{name}, perturbed", *after[name]


def _encode_image(image: Tensor, is_noise: bool = False) -> str:
    pixels = image if len(image) == 3 else image[:1].expand(3, -1, -1)
    pixels = (pixels.detach().nan_to_num().clamp(0, 1) * 255).round().byte()
    thumbnail, file = Image.fromarray(pixels.permute(1, 2, 0).cpu().numpy()), io.BytesIO()
    # Averaging would make a perturbation look weaker than it is.
    method = Image.Resampling.NEAREST if is_noise else Image.Resampling.BICUBIC
    thumbnail.thumbnail((_MAX_SIDE, _MAX_SIDE), method, None)
    file_format = "PNG" if max(thumbnail.size) <= _MAX_LOSSLESS_SIDE else "JPEG"
    thumbnail.save(file, file_format, quality=80, subsampling=0)  # or thin lines lose their color
    return base64.b64encode(file.getvalue()).decode()
