"""Makes torchvision's detectors return their candidates: detections before thresholding and NMS.

An attack on the final detections alone lowers one box, and a suppressed neighbor replaces it.
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn
from torchvision.models.detection import FCOS, RetinaNet
from torchvision.models.detection.roi_heads import RoIHeads
from torchvision.models.detection.ssd import SSD

_MIN_SCORE = 1e-3


@contextmanager
def expose_candidates(model: nn.Module) -> Iterator[None]:
    """Relax the post-processing of each torchvision detector in `model`. The output keeps its
    form, so that wrappers still apply, and is a superset of the detections."""
    with ExitStack() as stack:
        for module in list(model.modules()):
            if isinstance(module, RoIHeads | RetinaNet | FCOS | SSD):
                for name, value in _get_overrides(module).items():
                    stack.callback(setattr, module, name, getattr(module, name))
                    setattr(module, name, value)
        yield


def _get_overrides(module: Any) -> dict[str, Any]:
    overrides = {"nms_thresh": 1.0, "detections_per_img": sys.maxsize}
    overrides["score_thresh"] = min(module.score_thresh, _MIN_SCORE)
    # These heads would run on every candidate, and no loss reads them.
    heads = ("mask_roi_pool", "keypoint_roi_pool") if isinstance(module, RoIHeads) else ()
    return overrides | dict.fromkeys(heads)
