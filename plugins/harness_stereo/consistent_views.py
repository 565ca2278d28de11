"""Renders a change of the left view into both views, as a change of the scene would appear."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from harness import Windows, random_like
from harness_stereo.disparity_maps import find_left_columns

# The half-widths of the uniform distributions of a patch's pose and lighting.
_ROLL = math.radians(10)
_SHIFT = 0.03  # of its side
_SHRINKAGE = 0.05  # of each side, which is at most the full one: a foreshortening of up to 26°
_GAIN, _COLOR_CAST, _OFFSET = 0.2, 0.05, 0.05
_TILT = 0.01  # pixels of disparity per pixel
_MAX_SLOPE = 0.5  # likewise, along a row; at 1 the right camera sees only the patch's edge
_MAX_OVERHANG = math.sin(_ROLL) / 2 + _SHIFT
_FIT_ROUNDS = 5


def create_renderers(
    get_disparity: Callable[[Any, torch.Size], Tensor],
) -> dict[str, Callable[[Tensor, Tensor, Any], Tensor]]:
    """Return `Task.renderers`. get_disparity: (truth, image size) -> the left view's, (N, H, W)."""

    def bind_geometry(render: Callable[..., Tensor]) -> Callable[[Tensor, Tensor, Any], Tensor]:
        return lambda left, clean, truth: render(left, clean, get_disparity(truth, left.shape[-2:]))

    return {"patch": bind_geometry(render_patch), "*": bind_geometry(shift_perturbation)}


def shift_perturbation(left: Tensor, clean: Tensor, disparities: Tensor) -> Tensor:
    """Add each left pixel's change to the right pixel that shows the same point.

    No change is used twice, so the right view's norm is at most the left view's.
    """
    sources = find_left_columns(disparities)[:, None, None]
    delta = (left - clean[:, :1]).gather(4, sources.clamp_min(0).expand_as(left))
    return torch.cat([left, (clean[:, 1:] + delta * (sources >= 0)).clamp(0, 1)], 1)


def render_patch(left: Tensor, clean: Tensor, disparities: Tensor) -> Tensor:
    """Draw the changed rectangle of `left` as a plane on the surface that it covers.

    Its pose and lighting are random, and the same for both cameras.
    """
    boxes = torch.stack(Windows.enclose_changes(left.detach() - clean[:, :1]), 1).flatten(1)
    random_values = 2 * random_like(clean.new_empty(len(clean), 9 + clean.shape[2])) - 1
    frames = []
    for row, (top, first, height, width) in enumerate(boxes.tolist()):
        if not height:  # the gradient at the clean input shows where a patch would matter
            frames.append(torch.cat([left[row], clean[row, 1:]]))
            continue
        window = ..., slice(top, top + height), slice(first, first + width)
        pose, lighting = random_values[row, :7], random_values[row, 7:]
        texture = _illuminate_texture(left[row][window], lighting)
        # In any pose the patch stays within these rows.
        margin = 1 + math.ceil(_MAX_OVERHANG * max(height, width))
        band = range(max(0, top - margin), min(clean.shape[-2], top + height + margin))
        y = torch.arange(band.start, band.stop).to(clean)[:, None] - (top + (height - 1) / 2)
        x = torch.arange(clean.shape[-1]).to(clean) - (first + (width - 1) / 2)
        layers = F.pad(texture, (0, 0, 0, 0, 0, 1), value=1).expand(2, -1, -1, -1)
        grid = _compute_grid(disparities[row][window], x, y, pose)
        colors, opacity = F.grid_sample(layers, grid, align_corners=False).tensor_split([-1], 1)
        above, inside, below = clean[row].tensor_split([band.start, band.stop], 2)
        frames.append(torch.cat([above, (colors + (1 - opacity) * inside).clamp(0, 1), below], 2))
    return torch.stack(frames)


def _illuminate_texture(texture: Tensor, lighting: Tensor) -> Tensor:
    gains = (1 + _GAIN * lighting[0]) * (1 + _COLOR_CAST * lighting[2:, None, None])
    lit = texture * gains + _OFFSET * lighting[1]
    return lit + (lit.clamp(0, 1) - lit).detach()  # a saturated value keeps its gradient


def _compute_grid(disparity: Tensor, x: Tensor, y: Tensor, pose: Tensor) -> Tensor:
    """Return where the pixels of both views sample the texture, (2, rows, columns, 2), in [-1, 1].

    disparity: of the scene behind the patch.
    x, y: the columns and rows, relative to the patch's center in the left view.
    """
    height, width = disparity.shape
    slope_x, slope_y, offset = _fit_plane(disparity) + F.pad(_TILT * pose[:2], (0, 1))
    # A plane's disparity is affine, so x_right = x - disparity(x, y) has a closed-form inverse.
    x_left = (x + slope_y * y + offset) / (1 - slope_x.clamp(-_MAX_SLOPE, _MAX_SLOPE))
    x = torch.stack([x.expand_as(x_left), x_left]) - _SHIFT * width * pose[2]
    y = y - _SHIFT * height * pose[3]
    cos, sin = (_ROLL * pose[4]).cos(), (_ROLL * pose[4]).sin()
    scales = 1 - _SHRINKAGE * (1 + pose[5:])
    u, v = (cos * x + sin * y) / (scales[0] * width), (cos * y - sin * x) / (scales[1] * height)
    return 2 * torch.stack([u, v], 3)


def _fit_plane(disparity: Tensor) -> Tensor:
    """Return the slopes in x and y and the central value, with about the least absolute error."""
    axes = [torch.arange(n, device=disparity.device) - (n - 1) / 2 for n in disparity.shape]
    y, x = torch.meshgrid(*axes, indexing="ij")
    terms = torch.stack([x, y, torch.ones_like(x)], 2).flatten(0, 1).cpu().double()
    values = disparity.flatten().cpu().double()
    weights = torch.ones_like(values)
    for _ in range(_FIT_ROUNDS):
        weighted = terms.T * weights
        plane = torch.linalg.pinv(weighted @ terms) @ (weighted @ values)
        weights = 1 / (terms @ plane - values).abs().clamp_min(0.1)
    return plane.to(disparity)
