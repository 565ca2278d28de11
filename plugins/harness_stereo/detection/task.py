"""The `detection3d` task.

Inputs are (N, 2, C, H, W). The ground truth has `objects`, a list of rows as in `objects.py`;
`cameras`, the views' (2, 3, 4) projection matrices; and `scale`, the image size relative to KITTI.
"""

from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from harness import BadInput, Batch, Dataset, Outcome, Task, Unsuitable, per_row
from harness_stereo.consistent_views import create_renderers
from harness_stereo.detection import geometry
from harness_stereo.detection import objects as o
from harness_stereo.detection.box_depth import render_disparity
from harness_stereo.detection.goals import create_goal
from harness_stereo.detection.objects import Array, as_objects
from harness_stereo.detection.visualization import render_panels
from harness_stereo.training_data import find_training_scenes, select_declared_scenes

TASK = "detection3d"
IS_END_TO_END = ContextVar("is_end_to_end", default=False)
"""While true, a detector's loss should also cover its post-processing. It is not a keyword, since
detectors and the defenses that wrap them need not accept one."""
_AP_METRICS = "ap-2d", "aos", "ap-bv", "ap-3d"
_FIELDS: dict[str, Any] = {
    "boxes": o.BOX,
    "dimensions": o.SIZE,
    "locations": o.LOCATION,
    "rotations": o.ROTATION,
    "scores": o.SCORE,
}


def detection3d() -> Task:
    """3D detection: `model(left, right, cameras=...)` returns each frame's detections.

    Given the keyword `objects` too, the model returns each frame's loss.
    """
    return Task(
        loss=lambda losses, _: losses,
        metrics=[*_AP_METRICS, "missed-cars", "phantom-cars", "car-depth-error"],
        predict=lambda model, views, **context: model(views[:, 0], views[:, 1], **context),
        forward=_compute_losses,
        end_to_end_forward=_compute_end_to_end_losses,
        context=lambda ground_truth: {"cameras": ground_truth["cameras"]},
        check=_validate_output,
        views=("left", "right"),
        augmentations={"flip": _flip_batch},
        draw=_render_outcome,
        headline="ap-3d-moderate-r40",
        find_training_ids=find_training_scenes,
        select_ids=select_declared_scenes,
        goal=create_goal,
        patch_sites=_find_patch_sites,
        renderers=create_renderers(render_disparity),
    )


def create_ground_truth(objects: Array, cameras: Array, scale: float = 1) -> dict[str, Any]:
    # Lists keep the objects in float64, which the difficulty thresholds depend on.
    matrices = torch.tensor(cameras, dtype=torch.float32)
    return {"objects": objects.tolist(), "cameras": matrices, "scale": float(scale)}


def to_object_rows(output: Mapping[str, Tensor]) -> Array:
    """Convert a frame's detections to (M, 16) rows. Any non-finite value gives no rows."""
    rows = np.zeros((len(output["scores"]), o.COLUMNS))
    for name, columns in (_FIELDS | {"classes": o.TYPE}).items():
        if name in output:
            rows[:, columns] = output[name].detach().cpu().double().numpy()
    rows[:, o.ALPHA] = geometry.compute_alpha(*rows[:, [o.ROTATION, o.X, o.Z]].T)
    return rows if np.isfinite(rows).all() else rows[:0]


def _compute_losses(model: nn.Module, views: Tensor, ground_truth: Any) -> Tensor:
    objects = [as_objects(rows) for rows in ground_truth["objects"]]
    losses = model(views[:, 0], views[:, 1], cameras=ground_truth["cameras"], objects=objects)
    if not isinstance(losses, Tensor) or losses.shape != (len(views),):
        raise Unsuitable("given 'objects', a detector must return one loss for each frame")
    return losses


def _compute_end_to_end_losses(model: nn.Module, views: Tensor, ground_truth: Any) -> Tensor:
    token = IS_END_TO_END.set(True)
    try:
        return _compute_losses(model, views, ground_truth)
    finally:
        IS_END_TO_END.reset(token)


def _find_patch_sites(ground_truth: Any, size: torch.Size) -> Tensor:
    """The central half of each car's 2D box."""
    sites = torch.zeros(len(ground_truth["objects"]), *size, dtype=torch.bool)
    for frame, rows in zip(sites, map(as_objects, ground_truth["objects"]), strict=True):
        for left, top, right, bottom in rows[rows[:, o.TYPE] == o.CAR, o.BOX].clip(0):
            x, y = (right - left) / 4, (bottom - top) / 4
            frame[int(top + y) : int(bottom - y) + 1, int(left + x) : int(right - x) + 1] = True
    return sites


def _validate_output(output: Any, ground_truth: Any, dataset: Dataset) -> None:
    if not isinstance(output, list) or len(output) != len(ground_truth["objects"]):
        raise BadInput("a detector must return a list, with a mapping for each frame")
    for frame in output:
        if missing := [n for n in _FIELDS if not isinstance(frame, Mapping) or n not in frame]:
            raise BadInput(f"a frame's detections are missing '{missing[0]}'")
        for name, columns in _FIELDS.items():
            expected = np.empty((len(frame["scores"]), o.COLUMNS))[:, columns].shape
            if (shape := tuple(frame[name].shape)) != expected:
                raise BadInput(f"a frame's '{name}' must have shape {expected}, not {shape}")


def _render_outcome(outcome: Outcome, _: Dataset) -> dict[str, str | Tensor]:
    cameras = outcome.truth["cameras"][0].cpu().numpy()
    labels = as_objects(outcome.truth["objects"][0])
    return render_panels(outcome.inputs[0], cameras, labels, to_object_rows(outcome.output[0]))


def _flip_batch(batch: Batch) -> Batch:
    """Flip each scene horizontally with probability 0.5, which swaps its views."""
    views, ground_truth, size = batch.inputs, batch.truth, batch.inputs.shape[-2:]
    is_flipped = torch.rand(len(views)).to(views.device) < 0.5
    mirror = views.new_tensor([[-1, 0, size[1] - 1], [0, 1, 0], [0, 0, 1]])
    cameras = mirror @ ground_truth["cameras"].flip(1) * views.new_tensor([-1, 1, 1, 1])
    objects = [
        _flip_objects(as_objects(rows), pair[0].cpu().numpy(), size).tolist() if flip else rows
        for rows, pair, flip in zip(ground_truth["objects"], cameras, is_flipped, strict=True)
    ]
    cameras = cameras.where(per_row(is_flipped, cameras), ground_truth["cameras"])
    return replace(
        batch,
        inputs=views.flip(1, -1).where(per_row(is_flipped, views), views),
        truth={**ground_truth, "objects": objects, "cameras": cameras},
    )


def _flip_objects(objects: Array, camera: Array, size: Any) -> Array:
    """Drop DontCare regions, which have no depth and cannot be projected into the other view."""
    rows = objects[objects[:, o.TYPE] != o.DONT_CARE]
    rows[:, o.X] *= -1
    rows[:, [o.ALPHA, o.ROTATION]] = geometry.wrap_angle(np.pi - rows[:, [o.ALPHA, o.ROTATION]])
    pixels = geometry.project_points(geometry.compute_corners(rows), camera)
    rows[:, o.BOX] = geometry.clip_boxes(geometry.enclose_pixels(pixels), size)
    return rows
