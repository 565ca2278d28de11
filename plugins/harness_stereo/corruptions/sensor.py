"""Converts between stored pixel values and linear light."""

from torch import Tensor

from harness import BadInput

_GAMMA = 2.2


def to_linear(pixels: Tensor) -> Tensor:
    return pixels.pow(_GAMMA)


def to_pixels(light: Tensor) -> Tensor:
    """Clip and quantize as a camera does. Floats would retain detail that 8 bits lose."""
    return quantize_pixels(light.clamp(0, 1).pow_(1 / _GAMMA))


def quantize_pixels(pixels: Tensor) -> Tensor:
    return (pixels * 255).round_().div_(255)


def check_pairs(inputs: Tensor) -> None:
    if inputs.dim() != 5 or inputs.shape[1] != 2:
        raise BadInput(
            f"this corruption needs both views, (2, C, H, W), not {tuple(inputs.shape[1:])}; "
            "remove 'views' from its entry"
        )
