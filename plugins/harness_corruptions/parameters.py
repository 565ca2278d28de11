"""Each corruption's function, and its arguments at severities 1 to 5, in three parameter sets.

A function takes (N, views, C, H, W) images in [0, 1] and does not modify them. It returns a new
tensor, which may exceed that range.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

from torch import Tensor

from harness_corruptions import blur, color, digital, elastic, frost, noise, spatter, weather, zoom

ParameterSet = Literal["imagenet", "cifar10", "imagecorruptions"]
_Table = dict[str, tuple[Callable[..., Tensor], Sequence[Any]]]

_MAX_CIFAR_SIZE, _IMAGENET_SIZE = 64, (224, 224)

# fmt: off
_IMAGENET: _Table = {
    "gaussian_noise": (noise.add_gaussian_noise, [0.08, 0.12, 0.18, 0.26, 0.38]),
    "shot_noise": (noise.add_shot_noise, [60, 25, 12, 5, 3]),
    "impulse_noise": (noise.add_impulse_noise, [0.03, 0.06, 0.09, 0.17, 0.27]),
    "speckle_noise": (noise.add_speckle_noise, [0.15, 0.2, 0.35, 0.45, 0.6]),
    "gaussian_blur": (blur.apply_gaussian_blur, [1, 2, 3, 4, 6]),
    "glass_blur": (blur.apply_glass_blur, [
        (0.7, 1, 2), (0.9, 2, 1), (1, 2, 3), (1.1, 3, 2), (1.5, 4, 2)]),
    "defocus_blur": (blur.apply_defocus_blur, [(3, 0.1), (4, 0.5), (6, 0.5), (8, 0.5), (10, 0.5)]),
    "motion_blur": (blur.apply_motion_blur, [(10, 3), (15, 5), (15, 8), (15, 12), (20, 15)]),
    "zoom_blur": (zoom.apply_zoom_blur, [
        (1.11, 0.01), (1.16, 0.01), (1.21, 0.02), (1.26, 0.02), (1.31, 0.03)]),
    "fog": (weather.add_fog, [(1.5, 2), (2, 2), (2.5, 1.7), (2.5, 1.5), (3, 1.4)]),
    "frost": (frost.add_frost, [(1, 0.4), (0.8, 0.6), (0.7, 0.7), (0.65, 0.7), (0.6, 0.75)]),
    "snow": (weather.add_snow, [
        (0.1, 0.3, 3, 0.5, 10, 4, 0.8), (0.2, 0.3, 2, 0.5, 12, 4, 0.7),
        (0.55, 0.3, 4, 0.9, 12, 8, 0.7), (0.55, 0.3, 4.5, 0.85, 12, 8, 0.65),
        (0.55, 0.3, 2.5, 0.85, 12, 12, 0.55)]),
    "spatter": (spatter.add_spatter, [
        (0.65, 0.3, 4, 0.69, 0.6, False), (0.65, 0.3, 3, 0.68, 0.6, False),
        (0.65, 0.3, 2, 0.68, 0.5, False), (0.65, 0.3, 1, 0.65, 1.5, True),
        (0.67, 0.4, 1, 0.65, 1.5, True)]),
    "contrast": (color.reduce_contrast, [0.4, 0.3, 0.2, 0.1, 0.05]),
    "brightness": (color.raise_brightness, [0.1, 0.2, 0.3, 0.4, 0.5]),
    "saturate": (color.change_saturation, [(0.3, 0), (0.1, 0), (2, 0), (5, 0.1), (20, 0.2)]),
    "jpeg_compression": (digital.compress_jpeg, [25, 18, 15, 10, 7]),
    "pixelate": (digital.pixelate_images, [0.6, 0.5, 0.4, 0.3, 0.25]),
    "elastic_transform": (partial(elastic.warp_affine_elastic, unit=244), [
        (2, 0.7, 0.1), (2, 0.08, 0.2), (0.05, 0.01, 0.02), (0.07, 0.01, 0.02), (0.12, 0.01, 0.02)]),
}
_CIFAR10_ARGUMENTS: dict[str, Sequence[Any]] = {
    "gaussian_noise": [0.04, 0.06, 0.08, 0.09, 0.1],
    "shot_noise": [500, 250, 100, 75, 50],
    "impulse_noise": [0.01, 0.02, 0.03, 0.05, 0.07],
    "speckle_noise": [0.06, 0.1, 0.12, 0.16, 0.2],
    "gaussian_blur": [0.4, 0.6, 0.7, 0.8, 1],
    "glass_blur": [(0.05, 1, 1), (0.25, 1, 1), (0.4, 1, 1), (0.25, 1, 2), (0.4, 1, 2)],
    "defocus_blur": [(0.3, 0.4), (0.4, 0.5), (0.5, 0.6), (1, 0.2), (1.5, 0.1)],
    "motion_blur": [(6, 1), (6, 1.5), (6, 2), (8, 2), (9, 2.5)],
    "zoom_blur": [(1.06, 0.01), (1.11, 0.01), (1.16, 0.01), (1.21, 0.01), (1.26, 0.01)],
    "fog": [(0.2, 3), (0.5, 3), (0.75, 2.5), (1, 2), (1.5, 1.75)],
    "frost": [(1, 0.2), (1, 0.3), (0.9, 0.4), (0.85, 0.4), (0.75, 0.45)],
    "snow": [
        (0.1, 0.2, 1, 0.6, 8, 3, 0.95), (0.1, 0.2, 1, 0.5, 10, 4, 0.9),
        (0.15, 0.3, 1.75, 0.55, 10, 4, 0.9), (0.25, 0.3, 2.25, 0.6, 12, 6, 0.85),
        (0.3, 0.3, 1.25, 0.65, 14, 12, 0.8)],
    "spatter": [
        (0.62, 0.1, 0.7, 0.7, 0.5, False), (0.65, 0.1, 0.8, 0.7, 0.5, False),
        (0.65, 0.3, 1, 0.69, 0.5, False), (0.65, 0.1, 0.7, 0.69, 0.6, True),
        (0.65, 0.1, 0.5, 0.68, 0.6, True)],
    "contrast": [0.75, 0.5, 0.4, 0.3, 0.15],
    "brightness": [0.05, 0.1, 0.15, 0.2, 0.3],
    "saturate": [(0.3, 0), (0.1, 0), (1.5, 0), (2, 0.1), (2.5, 0.2)],
    "jpeg_compression": [80, 65, 58, 50, 40],
    "pixelate": [0.95, 0.9, 0.85, 0.75, 0.65],
    "elastic_transform": [
        (0, 0, 0.08), (0.05, 0.2, 0.07), (0.08, 0.06, 0.06), (0.1, 0.04, 0.05), (0.1, 0.03, 0.03)],
}
# fmt: on
_CIFAR10_KEYWORDS: dict[str, dict[str, float]] = {
    "frost": {"scale": 0.2},
    "elastic_transform": {"unit": 32},
}
_TABLES: dict[ParameterSet, _Table] = {
    "imagenet": _IMAGENET,
    "cifar10": {
        name: (partial(function, **_CIFAR10_KEYWORDS.get(name, {})), _CIFAR10_ARGUMENTS[name])
        for name, (function, _) in _IMAGENET.items()
    },
    "imagecorruptions": _IMAGENET
    | {
        "zoom_blur": (partial(zoom.apply_zoom_blur, is_centered=False), _IMAGENET["zoom_blur"][1]),
        "elastic_transform": (elastic.warp_elastic, [12.5, 16.25, 21.25, 25, 30]),
    },
}


def choose_parameter_set(size: Sequence[int]) -> ParameterSet:
    """ImageNet-C's elastic transform is defined for one size, and moves pixels far from their
    ground truth. So other large images get the variant that was made for detection."""
    if max(size) <= _MAX_CIFAR_SIZE:
        return "cifar10"
    return "imagenet" if tuple(size) == _IMAGENET_SIZE else "imagecorruptions"


def apply_corruption(
    images: Tensor, name: str, severity: int, parameter_set: ParameterSet, **keywords: Any
) -> Tensor:
    function, levels = _TABLES[parameter_set][name]
    level = levels[severity - 1]
    return function(images, *(level if isinstance(level, tuple) else [level]), **keywords)
