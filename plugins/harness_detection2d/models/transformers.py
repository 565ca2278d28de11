"""Object detectors from Hugging Face transformers."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torchvision.ops import box_convert

from harness import BadInput, Dataset, Model, Wrapper, clamp_hub_timeouts, require_extra
from harness_detection2d.detector import Detector
from harness_detection2d.models.preprocessing import Preprocessor
from harness_detection2d.task import TASK

with require_extra("transformers"):
    import transformers


def transformers_detector(
    dataset: Dataset,
    *,
    name: str | None = None,
    path: Path | None = None,
    classes: Sequence[str] | None = None,
    rename: Mapping[str, str] | None = None,
    image_size: PositiveInt | None = None,
) -> Model:
    """The object detector `name` on the hub, or the one saved in the directory `path`.

    Its image processor's resize, normalization and post-processing are part of the model, with no
    score threshold. `classes` replaces its config's name of each label, and `rename` maps those
    names to the dataset's. `image_size` is the shorter side that images are resized to.
    """
    if (name is None) == (path is None):
        raise BadInput("set either 'name', such as facebook/detr-resnet-50, or 'path'")
    if path and not (path / "config.json").is_file():
        raise BadInput(f"{path} has no config.json; expected a directory of save_pretrained")
    clamp_hub_timeouts()
    source, options = str(name or path), {"trust_remote_code": False}
    processor = transformers.AutoImageProcessor.from_pretrained(source, **options)
    if not hasattr(processor, "post_process_object_detection"):
        raise BadInput(f"{source} is not an object detector: it has a {type(processor).__name__}")
    transformers.logging.disable_progress_bar()
    network, report = transformers.AutoModelForObjectDetection.from_pretrained(
        source, dtype=torch.float32, output_loading_info=True, **options
    )
    names = network.config.id2label
    if classes is None:
        classes = [names.get(label, "") for label in range(max(names) + 1)]
    elif len(classes) != len(names):
        raise BadInput(f"'classes' has {len(classes)} names, but {source} has {len(names)} labels")
    pipeline = _Pipeline(network, processor, image_size)
    is_trained = not report["missing_keys"]
    return Model(Detector(pipeline, classes, dataset, rename), trained=is_trained, task=TASK)


class _Pipeline(Wrapper):
    def __init__(self, model: nn.Module, processor: Any, image_size: int | None) -> None:
        super().__init__(model)
        self.processor, self.preprocessor = processor, Preprocessor(processor, image_size)

    def forward(self, images: Tensor, targets: Sequence[Mapping[str, Tensor]] | None = None) -> Any:
        pixels, (height, width) = self.preprocessor(images), images.shape[-2:]
        if targets is None:
            output, sizes = self.model(pixel_values=pixels), [(height, width)] * len(images)
            return self.processor.post_process_object_detection(
                output, threshold=0.0, target_sizes=sizes
            )
        scale = images.new_tensor([width, height, width, height])
        labels = [
            {
                "class_labels": t["labels"],
                "boxes": box_convert(t["boxes"] / scale, "xyxy", "cxcywh"),
            }
            for t in targets
        ]
        return self.model(pixel_values=pixels, labels=labels).loss
