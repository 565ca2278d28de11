"""The `disparity` task.

Inputs are (N, 2, C, H, W): the left view, then the right. See `ground_truth` for the labels.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from harness import Batch, Dataset, Goal, Task, Unsuitable, did_you_mean, per_row
from harness_stereo.consistent_views import create_renderers
from harness_stereo.disparity.ground_truth import (
    average_valid_pixels,
    get_true_disparity,
    interpolate_disparity,
)
from harness_stereo.disparity.validation import validate_output
from harness_stereo.disparity.visualization import render_panels
from harness_stereo.nets.cost_volume import Stages
from harness_stereo.training_data import find_training_scenes, select_declared_scenes

TASK = "disparity"
_CROP_SIZE = 256, 512
_SIGNS = {"nearer": 1, "farther": -1}


def disparity() -> Task:
    """Stereo matching: `model(left, right)` returns the left view's disparity in pixels."""
    return Task(
        loss=_compute_loss,
        metrics=["epe", "d1"],
        predict=lambda model, views: _extract_disparity(_call_model(model, views), views),
        forward=_run_forward,
        check=validate_output,
        goal=_create_goal,
        views=("left", "right"),
        augmentations={"crop": _crop_batch, "flip": _flip_batch},
        draw=lambda o, _: render_panels(o.output[0], get_true_disparity(o.truth)[0]),
        weighted_losses=[_compute_squared_error, _compute_signed_error],
        find_training_ids=find_training_scenes,
        select_ids=select_declared_scenes,
        patch_sites=_find_patch_sites,
        renderers=create_renderers(interpolate_disparity),
    )


def _compute_loss(output: Tensor | Stages, ground_truth: Any) -> Tensor:
    expected = get_true_disparity(ground_truth)
    if not isinstance(output, Stages):
        return average_valid_pixels((output - expected).abs(), expected)
    losses = [
        weight * F.smooth_l1_loss(stage.float(), expected, reduction="none")
        for stage, weight in zip(*output, strict=True)
    ]
    return average_valid_pixels(torch.stack(losses).sum(0), expected)


def _compute_squared_error(output: Tensor, ground_truth: Any) -> Tensor:
    """Weight each pixel by its error, since errors grow most where mismatches have started."""
    expected = get_true_disparity(ground_truth)
    return average_valid_pixels((output - expected).square(), expected)


def _compute_signed_error(output: Tensor, ground_truth: Any) -> Tensor:
    """Raise every disparity: the error is bounded below the true value, but not above it."""
    expected = get_true_disparity(ground_truth)
    return average_valid_pixels(output - expected, expected)


def _call_model(model: nn.Module, views: Tensor) -> Any:
    if views.dim() != 5 or views.shape[1] != 2 or views.shape[4] <= 4 < views.shape[2]:
        raise Unsuitable(f"a stereo sample is (2, C, H, W), not {tuple(views.shape[1:])}")
    # Unlike the results of `unbind`, these allow the in-place normalization that some models do.
    return model(views[:, 0], views[:, 1])


def _run_forward(model: nn.Module, views: Tensor, ground_truth: Any) -> Tensor | Stages:
    output = _call_model(model, views)
    return output if isinstance(output, Stages) else _extract_disparity(output, views)


def _extract_disparity(output: Any, views: Tensor) -> Tensor:
    if isinstance(output, Mapping | list | tuple):
        outputs = list(output.values() if isinstance(output, Mapping) else output)
        if len(outputs) == 1:
            return _extract_disparity(outputs[0], views)
        names = ", ".join(map(str, output if isinstance(output, Mapping) else range(len(outputs))))
        raise Unsuitable(
            f"the model returns {len(outputs)} outputs; select the disparity with "
            f"'output:' in its entry ({names})"
        )
    count, size = len(views), tuple(views.shape[-2:])
    actual = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
    if actual not in ((count, *size), (count, 1, *size)):
        message = f"a stereo model must return {(count, *size)} disparities, not {actual}"
        advice = "; for optical flow, set 'interface: {output_channel: 0, output_scale: -1}'"
        raise Unsuitable(message + advice * (actual == (count, 2, *size)))
    return output.reshape(count, *size)


def _create_goal(name: str, dataset: Dataset) -> Goal:
    """`nearer` increases the disparity of the valid pixels, and `farther` decreases it."""
    if (sign := _SIGNS.get(name.lower())) is None:
        raise Unsuitable(f"unknown goal '{name}'; {did_you_mean(name, ['any', *_SIGNS])}")
    return Goal(
        aim=lambda _, ground_truth: get_true_disparity(ground_truth),
        loss=lambda output, expected: sign * average_valid_pixels(output - expected, expected),
    )


def _find_patch_sites(ground_truth: Any, size: torch.Size) -> Tensor:
    """The valid pixels; of the foreground, in a sample that has one."""
    is_valid = get_true_disparity(ground_truth) != 0
    if not (isinstance(ground_truth, Mapping) and "foreground" in ground_truth):
        return is_valid
    is_foreground = is_valid & (ground_truth["foreground"].reshape(is_valid.shape) != 0)
    return is_foreground.where(is_foreground.any((1, 2), keepdim=True), is_valid)


def _crop_batch(batch: Batch) -> Batch:
    """Take a random 256 x 512 crop of each pair, as in AnyNet's and PSMNet's training."""
    size = batch.inputs.shape[-2:]
    height, width = map(min, size, _CROP_SIZE)
    tops = torch.randint(size[0] - height + 1, (len(batch.ids),)).tolist()
    lefts = torch.randint(size[1] - width + 1, (len(batch.ids),)).tolist()

    def crop_maps(maps: Tensor) -> Tensor:
        rows = zip(maps, tops, lefts, strict=True)
        return torch.stack([row[..., y : y + height, x : x + width] for row, y, x in rows])

    return _transform_maps(batch, crop_maps)


def _flip_batch(batch: Batch) -> Batch:
    """Flip each pair vertically with probability 0.5. A horizontal flip would swap the views."""
    is_flipped = torch.rand(len(batch.ids)).to(batch.inputs.device) < 0.5
    return _transform_maps(batch, lambda maps: maps.flip(-2).where(per_row(is_flipped, maps), maps))


def _transform_maps(batch: Batch, transform: Callable[[Tensor], Tensor]) -> Batch:
    def visit(node: Any) -> Any:
        if isinstance(node, Mapping):
            return {name: visit(value) for name, value in node.items()}
        is_map = isinstance(node, Tensor) and node.shape[-2:] == batch.inputs.shape[-2:]
        return transform(node) if is_map and node.dim() > 2 else node

    return replace(batch, inputs=visit(batch.inputs), truth=visit(batch.truth))
