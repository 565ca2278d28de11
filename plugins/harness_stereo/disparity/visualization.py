"""Color maps of disparities and their errors, each above its color bar, for the gallery."""

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor
from torch.nn import functional as F

# From dark blue to bright yellow, so that the order is preserved in grayscale.
_PALETTE = (0.05, 0.03, 0.3), (0.4, 0.1, 0.6), (0.8, 0.25, 0.45), (1, 0.6, 0.2), (1, 1, 0.6)
_MAX_ERROR = 20
_WIDTH, _GAP, _BAR_HEIGHT, _LABEL_HEIGHT, _FONT_SIZE, _TICK_COUNT = 640, 4, 14, 30, 19, 5


def render_panels(predicted: Tensor, expected: Tensor) -> dict[str, str | Tensor]:
    """The ground truth sets the color scale, so that it is the same for all models."""
    predicted, expected = predicted.float().cpu(), expected.float().cpu()
    step = _TICK_COUNT - 1  # limits that are multiples of it give integer ticks
    low, high = expected.min().clamp_max(0) / step, expected.max().clamp_min(1) / step
    limits, is_valid = (step * int(low.floor()), step * int(high.ceil())), expected != 0
    error = (predicted - expected).abs()
    return {
        "true disparity": _render_map(expected, limits, is_valid),
        "disparity": _render_map(predicted, limits, torch.ones_like(is_valid)),
        f"error up to {_MAX_ERROR} px": _render_map(error, (0, _MAX_ERROR), is_valid),
    }


def _render_map(values: Tensor, limits: tuple[int, int], is_valid: Tensor) -> Tensor:
    """Return (3, H, `_WIDTH`), so that the labels are legible for any map. Invalid is black."""
    size = max(1, round(_WIDTH * values.shape[0] / values.shape[1])), _WIDTH
    maps = torch.stack([values, is_valid.float()])[None]
    values, mask = F.interpolate(maps, size, mode="nearest-exact")[0]
    colors = _colorize((values - limits[0]) / (limits[1] - limits[0])) * mask
    return torch.cat([colors, _render_color_bar(*limits)], 1)


def _render_color_bar(low: int, high: int) -> Tensor:
    labels = Image.new("L", (_WIDTH, _LABEL_HEIGHT), "white")
    canvas = ImageDraw.Draw(labels)
    for fraction in np.linspace(0, 1, _TICK_COUNT).tolist():
        x, text = fraction * (_WIDTH - 1), f"{low + fraction * (high - low):g}"
        text += "+ px" * (fraction == 1)
        anchor = {0.0: "la", 1.0: "ra"}.get(fraction, "ma")
        canvas.line([x, 0, x, 4], "black", 2)
        canvas.text((x, 4), text, "black", anchor=anchor, font_size=_FONT_SIZE)
    gradient = _colorize(torch.linspace(0, 1, _WIDTH).expand(_BAR_HEIGHT, -1))
    ticks = torch.from_numpy(np.array(labels)).expand(3, -1, -1) / 255
    return torch.cat([torch.ones(3, _GAP, _WIDTH), gradient, ticks], 1)


def _colorize(fractions: Tensor) -> Tensor:
    palette = fractions.new_tensor(_PALETTE)
    position = fractions.nan_to_num(1).clamp(0, 1) * (len(palette) - 1)
    lower = position.long().clamp_max(len(palette) - 2)
    colors = torch.lerp(palette[lower], palette[lower + 1], (position - lower)[..., None])
    return colors.permute(2, 0, 1)
