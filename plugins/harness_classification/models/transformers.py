"""Image classifiers from Hugging Face transformers."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from harness import BadInput, Dataset, Model, Wrapper, clamp_hub_timeouts, require_extra
from harness_classification.models.input_shape import (
    Checkpoint,
    infer_class_count,
    may_have_pretraining_classes,
)
from harness_classification.models.resizing import Resized
from harness_classification.task import TASK

with require_extra("transformers"):
    import transformers

_PROBE_SIZE = 300, 420
_MAX_PIXEL_ERROR = 0.01  # mean absolute; the processor rounds to 8 bits


def transformers_model(
    dataset: Dataset, checkpoint: Checkpoint, *, name: str | None = None, path: Path | None = None
) -> Model:
    """The image classifier `name` on the hub, or the one saved in the directory `path`.

    Its image processor's resize, crop and normalization are part of the model. If it has the
    dataset's class names in another order, its logits are reordered. For a dataset with other
    classes it gets a new head, which `train:` or a defense must train.
    """
    if (name is None) == (path is None):
        raise BadInput("set either 'name', such as microsoft/resnet-50, or 'path'")
    if path and not (path / "config.json").is_file():
        raise BadInput(f"{path} has no config.json; expected a directory of save_pretrained")
    clamp_hub_timeouts()
    source, options = str(name or path), {"trust_remote_code": False}
    config = transformers.AutoConfig.from_pretrained(source, **options)
    processor = transformers.AutoImageProcessor.from_pretrained(source, **options)
    resized = _create_resized(processor)
    class_count = infer_class_count(dataset, checkpoint, "classifier")
    size = min(resized.crop or [getattr(config, "image_size", 224)])
    is_binary = (config.num_labels, class_count) == (1, 2)
    if not checkpoint and may_have_pretraining_classes(dataset, size):
        class_count = max(class_count, config.num_labels)
    if not is_binary and class_count != config.num_labels:
        config.num_labels = class_count
    transformers.logging.disable_progress_bar()
    network, report = transformers.AutoModelForImageClassification.from_pretrained(
        source,
        config=config,
        dtype=torch.float32,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
        **options,
    )
    mean, std, is_bgr = _measure_normalization(processor, resized)
    resized.model = _Classifier(
        network, is_bgr, _find_class_order(config.id2label, dataset.classes)
    )
    is_trained = not (report["missing_keys"] or report["mismatched_keys"])
    return Model(resized, mean, std, trained=is_trained, task=TASK)


class _Classifier(Wrapper):
    def __init__(self, model: nn.Module, is_bgr: bool, class_order: list[int]) -> None:
        super().__init__(model)
        self.is_bgr, self.class_order = is_bgr, class_order

    def forward(self, images: Tensor) -> Tensor:
        logits = self.model(pixel_values=images.flip(1) if self.is_bgr else images).logits
        return logits[:, self.class_order] if self.class_order else logits


def _find_class_order(labels: dict[int, str], classes: Sequence[str]) -> list[int]:
    """The model's index of each of `classes`; empty unless they are its labels, reordered."""
    indices = {label.lower(): index for index, label in labels.items()}
    order = [indices.get(name.lower(), -1) for name in classes]
    return order if sorted(order) == list(range(len(labels))) != order else []


def _create_resized(processor: Any) -> Resized:
    settings = processor.to_dict()
    size, crop = (dict(settings.get(key) or {}) for key in ("size", "crop_size"))
    resize: Any = size.get("shortest_edge") or (size.get("height"), size.get("width"))
    crop_size = (crop["height"], crop["width"]) if settings.get("do_center_crop") else None
    if isinstance(resize, int) and (fraction := settings.get("crop_pct")):
        # ConvNeXt's convention, which ResNets share: from 384 px, there is no crop.
        crop_size = crop_size or (resize, resize)
        resize = int(resize / fraction) if resize < 384 else (resize, resize)
    if not settings.get("do_resize") or resize == (None, None):
        resize = None
    interpolation = Image.Resampling(settings.get("resample") or 2).name.lower()
    crop_size = crop_size or (resize if isinstance(resize, tuple) else None)
    return Resized(nn.Identity(), resize, crop_size, interpolation, rounds_offset=False)


def _measure_normalization(processor: Any, resized: Resized) -> tuple[Any, Any, bool]:
    """Return the mean, the std and whether the model takes BGR, from the processor's outputs.

    Raises `BadInput` unless these and `resized` reproduce the processor on a test pattern.
    """

    def process(pixels: Tensor) -> Tensor:
        array = (255 * pixels).round().byte().expand(3, *_PROBE_SIZE).permute(1, 2, 0).numpy()
        image = Image.fromarray(np.ascontiguousarray(array))
        return processor(images=image, return_tensors="pt")["pixel_values"][0]

    colors = torch.tensor([[0, 0, 0], [1, 1, 1], [1, 0, 0]])[..., None, None].float()
    black, white, red = (process(color).flatten(1).median(1).values for color in colors)
    std = 1 / (white - black)
    mean, is_bgr = -black * std, bool(red[0] == black[0])
    rows, columns = (torch.arange(size) for size in _PROBE_SIZE)
    pattern = (rows[:, None] / 25 + columns / 35 + torch.arange(3)[:, None, None]).sin() / 2 + 0.5
    expected = process(pattern) * std[:, None, None] + mean[:, None, None]
    actual = resized.transform(pattern[None])[0]
    if is_bgr:
        expected, mean, std = expected.flip(0), mean.flip(0), std.flip(0)
    if actual.shape != expected.shape or (actual - expected).abs().mean() > _MAX_PIXEL_ERROR:
        raise BadInput(
            f"{type(processor).__name__} does more than resize, crop and normalize; "
            "write a model function that preprocesses in torch"
        )
    # Rounded, so that the model's digest does not depend on the hardware.
    return [float(f"{n:.6g}") for n in mean], [float(f"{n:.6g}") for n in std], is_bgr
