"""The component that generates the common corruptions."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from torch import Tensor

from harness import BadInput, Batch, Dataset, corruption
from harness_corruptions.benchmark import ALEXNET_ERRORS, TEST_NAMES, Name
from harness_corruptions.frost import list_photographs
from harness_corruptions.parameters import ParameterSet, apply_corruption, choose_parameter_set
from harness_corruptions.pixels import quantize_pixels_


def _check_options(frost_images: Path | None = None, **_: Any) -> None:
    if frost_images:
        list_photographs(frost_images)


def _get_reference_errors(
    dataset: Dataset, parameters: str = "auto", **_: Any
) -> Mapping[str, float] | None:
    """AlexNet's errors apply only to ImageNet's classes under ImageNet-C's parameters."""
    if len(dataset.classes) != 1000 or not dataset.classes[0].startswith(("n01440764", "tench")):
        return None
    if parameters == "auto":
        parameters = choose_parameter_set(dataset.test.read(0).inputs.shape[-2:])
    return ALEXNET_ERRORS if parameters == "imagenet" else None


@corruption(
    names=TEST_NAMES,
    check=_check_options,
    caveat="generated images, not the released files; frost is procedural without 'frost_images'",
    reference_errors=_get_reference_errors,
)
def common_corruptions(
    batch: Batch,
    severity: int,
    *,
    name: Name,
    parameters: Literal["auto"] | ParameterSet = "auto",
    frost_images: Path | None = None,
) -> Tensor:
    """The 15 corruptions of ImageNet-C, or those in `name`, which has 4 more for validation.

    `parameters: auto` is cifar10 up to 64 x 64 pixels, imagenet at 224 x 224, and otherwise
    imagecorruptions. `frost_images` is a directory of photographs, in place of procedural frost.
    """
    inputs = batch.inputs
    if inputs.shape[-3] not in (1, 3):
        raise BadInput(f"{name} needs images with 1 or 3 channels, not {inputs.shape[-3]}")
    if parameters == "auto":
        parameters = choose_parameter_set(inputs.shape[-2:])
    keywords = {"directory": frost_images} if name == "frost" else {}
    images = inputs.reshape(len(inputs), -1, *inputs.shape[-3:])
    corrupted = apply_corruption(images, name, severity, parameters, **keywords)
    return quantize_pixels_(corrupted).reshape(inputs.shape)
