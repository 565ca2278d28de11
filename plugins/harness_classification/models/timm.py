"""Networks from timm."""

import statistics
from collections.abc import Sequence
from typing import Annotated, Any

import timm
from pydantic import BeforeValidator, Field, PositiveInt
from torch import nn

from harness import BadInput, Dataset, Model, clamp_hub_timeouts, did_you_mean, one_or_more
from harness_classification.models.input_shape import (
    Checkpoint,
    get_image_shape,
    infer_channel_count,
    infer_class_count,
    may_have_pretraining_classes,
)
from harness_classification.models.resizing import Resized, Size
from harness_classification.task import TASK


def resnet18(dataset: Dataset, checkpoint: Checkpoint, *, pretrained: bool = True) -> Model:
    """ResNet-18 with the ImageNet stem; `pretrained` loads timm/resnet18.a1_in1k.

    It also loads torchvision's checkpoints, which have the same state dict keys.
    """
    return _create_model(
        dataset, checkpoint, "resnet18.a1_in1k", pretrained, get_image_shape(dataset)[1:]
    )


def timm_model(
    dataset: Dataset,
    checkpoint: Checkpoint,
    *,
    name: str,
    pretrained: bool = True,
    image_size: Annotated[
        Sequence[PositiveInt], BeforeValidator(one_or_more), Field(max_length=2)
    ] = (),
) -> Model:
    """The timm model `name`, or hf-hub:OWNER/NAME, with its pretraining normalization.

    With its pretrained head, it resizes and crops other image sizes as its config says. Otherwise
    it runs at the dataset's image size. `image_size` overrides both. For a dataset with other
    classes it gets a new head, which `train:` or a defense must train.
    """
    name = name.removeprefix("hf-hub:").removeprefix("hf_hub:").removeprefix("timm/")
    if "/" not in name and not timm.is_model(name):
        raise BadInput(f"timm has no model '{name}'; {_suggest_name(name)}")
    size = (image_size[0], image_size[-1]) if image_size else None
    return _create_model(
        dataset, checkpoint, f"hf-hub:{name}" if "/" in name else name, pretrained, size
    )


def _create_model(
    dataset: Dataset, checkpoint: Checkpoint, name: str, pretrained: bool, size: Size | None
) -> Model:
    clamp_hub_timeouts()
    config, image_size = _get_config(name), get_image_shape(dataset)[1:]
    channels = infer_channel_count(dataset, checkpoint, _get_last_name(config.first_conv))
    class_count = infer_class_count(dataset, checkpoint, _get_last_name(config.classifier))
    use_pretrained = pretrained and checkpoint is None
    if use_pretrained and may_have_pretraining_classes(dataset, config.input_size[-1]):
        class_count = max(class_count, config.num_classes)
    is_trained = use_pretrained and class_count == config.num_classes
    sizes = [tuple(shape[1:]) for shape in (config.input_size, config.test_input_size) if shape]
    size = size or (sizes[0] if is_trained and image_size not in sizes else image_size)
    options: dict[str, Any] = {"num_classes": class_count, "in_chans": channels}
    if config.fixed_input_size:
        options["img_size"] = size
    network = timm.create_model(name, pretrained=use_pretrained, **options)
    if size != image_size:
        network = resize_as_configured(network, config, size)
    mean, std = config.mean, config.std
    if len(mean) != channels:
        mean, std = [statistics.fmean(mean)], [statistics.fmean(std)]
    return Model(network, mean, std, trained=is_trained, task=TASK)


def resize_as_configured(network: nn.Module, config: Any, size: Size | None = None) -> Resized:
    height, width = size or config.input_size[1:]
    scaled = int(height / config.crop_pct), int(width / config.crop_pct)
    resize = scaled if config.crop_mode == "squash" or height != width else scaled[0]
    return Resized(network, resize, (height, width), config.interpolation)


def _get_config(name: str) -> Any:
    if not name.startswith("hf-hub:"):
        return timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    values = timm.models.load_model_config_from_hf(name.removeprefix("hf-hub:"))[0]
    return timm.models.PretrainedCfg(**values)


def _get_last_name(names: str | tuple[str, ...] | None) -> str:
    return names if isinstance(names, str) else names[-1] if names else ""


def _suggest_name(name: str) -> str:
    hint = did_you_mean(name, timm.list_models())
    return hint if hint.startswith("did") else "see timm.list_models()"
