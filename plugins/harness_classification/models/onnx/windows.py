"""ONNX's operators on spatial windows: convolution, pooling, padding and resizing."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from harness import BadInput


class _Window:
    """The attributes that convolutions and pools share. `pads` has (before, after) per axis."""

    def __init__(self, x: Tensor, kernel: Sequence[int], attributes: dict[str, Any]) -> None:
        self.rank = rank = len(kernel)
        self.strides = attributes.get("strides", [1] * rank)
        self.dilations = attributes.get("dilations", [1] * rank)
        self.spans = [
            (size - 1) * step + 1 for size, step in zip(kernel, self.dilations, strict=True)
        ]
        pads, mode = attributes.get("pads", [0] * 2 * rank), attributes.get("auto_pad", "")
        self.pads = list(zip(pads[:rank], pads[rank:], strict=True))
        if mode.startswith("SAME"):
            axes = zip(x.shape[2:], self.strides, self.spans, strict=True)
            totals = [
                max(0, (size - 1) // stride * stride + span - size) for size, stride, span in axes
            ]
            self.pads = [(n // 2, n - n // 2)[:: 1 if mode == "SAME_UPPER" else -1] for n in totals]

    def pad(self, x: Tensor, value: float = 0) -> Tensor:
        widths = [width for pair in reversed(self.pads) for width in pair]
        return F.pad(x, widths, value=value) if any(widths) else x

    def split_padding(self, x: Tensor, value: float, is_pool: bool) -> tuple[Tensor, list[int]]:
        """Return `x` and the padding that torch can apply without a copy."""
        limits = self.spans if is_pool else [math.inf] * self.rank
        if all(a == b <= limit / 2 for (a, b), limit in zip(self.pads, limits, strict=True)):
            return x, [before for before, _ in self.pads]
        return self.pad(x, value), [0] * self.rank


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None = None, **attributes: Any) -> Tensor:
    window = _Window(x, weight.shape[2:], attributes)
    x, padding = window.split_padding(x, 0, is_pool=False)
    function, groups = getattr(F, f"conv{window.rank}d"), attributes.get("group", 1)
    return function(x, weight, bias, window.strides, padding, window.dilations, groups)


def pool_maximum(
    x: Tensor, *, kernel_shape: list[int], ceil_mode: int = 0, **attributes: Any
) -> Tensor:
    window = _Window(x, kernel_shape, attributes)
    x, padding = window.split_padding(x, -math.inf, is_pool=True)
    function = getattr(F, f"max_pool{window.rank}d")
    return function(x, kernel_shape, window.strides, padding, window.dilations, bool(ceil_mode))


def pool_average(
    x: Tensor,
    *,
    kernel_shape: list[int],
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    **attributes: Any,
) -> Tensor:
    window = _Window(x, kernel_shape, attributes)
    if set(window.dilations) != {1}:
        raise BadInput(f"AveragePool with dilations={window.dilations} is unsupported")

    def pool(values: Tensor) -> Tensor:
        values, padding = window.split_padding(values, 0, is_pool=True)
        function = getattr(F, f"avg_pool{window.rank}d")
        return function(values, kernel_shape, window.strides, padding, bool(ceil_mode))

    return pool(x) if count_include_pad else pool(x) / pool(torch.ones_like(x[:1, :1]))


def pad(
    x: Tensor,
    pads: Tensor,
    value: Tensor | None = None,
    axes: Tensor | None = None,
    *,
    mode: str = "constant",
) -> Tensor:
    indices = range(x.dim()) if axes is None else (axes % x.dim()).tolist()
    pairs = dict(zip(indices, pads.view(2, -1).T.tolist(), strict=True))
    widths = [width for axis in reversed(range(x.dim())) for width in pairs.get(axis, [0, 0])]
    if mode == "constant":
        return F.pad(x, widths, value=0 if value is None else value.item())
    if any(widths[-4:]):
        raise BadInput(f"Pad with mode={mode} is supported only on the spatial axes of NCHW")
    return F.pad(x, widths[:-4], {"edge": "replicate", "wrap": "circular"}.get(mode, mode))


def resize(
    x: Tensor,
    _: Any = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    **attributes: Any,
) -> Tensor:
    mode = attributes.get("mode", "nearest")
    transform = attributes.get("coordinate_transformation_mode", "half_pixel")
    if sizes is None:
        assert scales is not None
        sizes = (torch.tensor(x.shape[-len(scales) :]) * scales.cpu()).long()
    size = sizes[2 - x.dim() :].tolist()
    if mode == "nearest":
        return F.interpolate(
            x, size, mode="nearest" if transform == "asymmetric" else "nearest-exact"
        )
    aligns, antialias = transform == "align_corners", bool(attributes.get("antialias"))
    return F.interpolate(x, size, mode=f"bi{mode}", align_corners=aligns, antialias=antialias)
