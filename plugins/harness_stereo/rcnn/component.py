"""The `stereo-rcnn` model component."""

from typing import Annotated, Literal

from pydantic import Field

from harness import Model, Taps
from harness_stereo.detection.task import TASK
from harness_stereo.rcnn.configs import CONFIGS
from harness_stereo.rcnn.network import StereoRcnn

_TAPS = Taps(shared=["pyramid"], fused=["RCNN_rpn.fused", "roi_features"], held=["chooser"])


def stereo_rcnn(
    *,
    backbone: Literal["resnet101", "light"] = "resnet101",
    short_side: Annotated[int, Field(ge=32, le=2048)] | None = None,
) -> Model:
    """Stereo R-CNN (Li, Chen and Shen 2019), a 3D car detector.

    `resnet101` loads the checkpoints of the authors' branch 1.0, and `light` trains on a CPU.
    Images are resized so that the shorter side is `short_side` pixels: 600, or 188 for `light`.
    """
    config = CONFIGS[backbone]
    network = StereoRcnn(config, short_side or config.short_side)
    return Model(network, trained=False, task=TASK, taps=_TAPS, optional_keys=("uncert",))
