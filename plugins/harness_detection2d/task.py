"""The `detection2d` task."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from harness import BadInput, Dataset, Goal, Task, Unsuitable, did_you_mean
from harness_detection2d import losses
from harness_detection2d.candidates import expose_candidates
from harness_detection2d.detections import FIELDS, Detections, validate_output, validate_structure
from harness_detection2d.drawing import render_outcome
from harness_detection2d.ground_truth import (
    Objects,
    collate_objects,
    create_training_target,
    find_regular_objects,
    flip_batch,
)

TASK = "detection2d"
_GOAL_LOSSES: dict[str, Callable[[Detections], Tensor]] = {
    "hide": losses.compute_hiding_loss,
    "fabricate": losses.compute_fabrication_loss,
}


def detection2d() -> Task:
    """2D detection: `model(images)` returns each image's `boxes`, `scores` and `labels`.

    In train mode, `model(images, targets=...)` returns its training losses. The goals are `hide`
    and `fabricate`.
    """
    return Task(
        loss=_compute_losses,
        metrics=["coco-ap", "missed-objects", "false-detections"],
        forward=_run_detector,
        check=validate_output,
        goal=_create_goal,
        augmentations={"flip": flip_batch},
        draw=render_outcome,
        weighted_losses=[partial(_compute_losses, iou_exponent=n) for n in (2, 12)],
        headline="coco-ap",
        collate=collate_objects,
        patch_sites=_find_patch_sites,
    )


def _find_patch_sites(ground_truth: Sequence[Objects], size: torch.Size) -> Tensor:
    """The center of each object."""
    sites = torch.zeros(len(ground_truth), *size, dtype=torch.bool)
    for mask, objects in zip(sites, ground_truth, strict=True):
        boxes = objects["boxes"][find_regular_objects(objects)].cpu()
        x, y = ((boxes[:, :2] + boxes[:, 2:]) / 2).long().T
        mask[y.clamp(0, size[0] - 1), x.clamp(0, size[1] - 1)] = True
    return sites


def _run_detector(model: nn.Module, images: Tensor, ground_truth: Sequence[Objects]) -> Any:
    """Return the model's own (N,) losses while it trains, and otherwise its candidates."""
    if _is_training(model):
        targets = list(map(create_training_target, ground_truth))
        return _sum_training_losses(model(images, targets=targets), len(images))
    with expose_candidates(model):
        validate_structure(output := model(images), len(images))
    return [{name: item[name] for name in FIELDS} for item in output]


def _is_training(model: nn.Module) -> bool:
    """A wrapper's own flag means nothing: a new module starts in train mode."""
    modules = (module for module in model.modules() if module.training)
    return any(p.requires_grad for module in modules for p in module.parameters(recurse=False))


def _sum_training_losses(output: Any, image_count: int) -> Tensor:
    terms = list(output.values()) if isinstance(output, Mapping) else [output]
    if not terms or any(getattr(t, "shape", None) not in ((), (image_count,)) for t in terms):
        raise BadInput(
            "in train mode and given 'targets', a detector must return a loss or a mapping of "
            "losses, each a scalar or of shape (N,)"
        )
    return torch.stack([term.expand(image_count) for term in terms]).sum(0)


def _compute_losses(
    output: Tensor | list[Detections], ground_truth: Sequence[Objects], iou_exponent: int = 6
) -> Tensor:
    if isinstance(output, Tensor):
        return output
    pairs = zip(output, ground_truth, strict=True)
    return torch.stack([losses.compute_attack_loss(*pair, iou_exponent) for pair in pairs])


def _create_goal(name: str, _: Dataset) -> Goal:
    if name not in _GOAL_LOSSES:
        raise Unsuitable(f"{TASK} has no goal '{name}'; {did_you_mean(name, _GOAL_LOSSES)}")
    return Goal(
        aim=lambda output, _: output[0]["scores"].new_zeros(len(output)),  # it needs no labels
        loss=lambda output, _: torch.stack(list(map(_GOAL_LOSSES[name], output))),
    )
