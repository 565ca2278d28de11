"""The built-in disparity model components."""

from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn

from harness import Model, Taps
from harness_stereo.disparity.task import TASK
from harness_stereo.nets.aanet import AANet
from harness_stereo.nets.anynet import AnyNet
from harness_stereo.nets.psmnet import PSMNet
from harness_stereo.nets.small import SmallStereo

Checkpoint = Mapping[str, Tensor] | None
MultipleOf16 = Annotated[int, Field(gt=0, multiple_of=16)]
MultipleOf12 = Annotated[int, Field(gt=0, multiple_of=12)]
MultipleOf4 = Annotated[int, Field(gt=0, multiple_of=4)]


def small_stereo(*, max_disparity: MultipleOf4 = 48, width: PositiveInt = 16) -> Model:
    """Three convolutions, a correlation and a soft argmax, for quick experiments on a CPU."""
    taps = Taps(shared=["features"], fused=["aggregation"])
    return _create_model(SmallStereo(max_disparity, width), taps)


def anynet(*, max_disparity: MultipleOf16 = 192) -> Model:
    """AnyNet (Wang et al. 2019) up to stage 3. A checkpoint's stage 4 weights are ignored."""
    volumes = [f"volume_postprocess.{stage}" for stage in range(3)]
    taps = Taps(shared=["feature_extraction"], fused=volumes)
    return _create_model(AnyNet(max_disparity), taps, unused_keys=("refine_spn.",))


def aanet(checkpoint: Checkpoint, *, max_disparity: MultipleOf12 = 192) -> Model:
    """AANet (Xu and Zhang 2020). Loads the authors' training and inference checkpoints."""
    return _create_aanet(checkpoint, max_disparity, is_plus=False)


def aanet_plus(checkpoint: Checkpoint, *, max_disparity: MultipleOf12 = 192) -> Model:
    """AANet+ (Xu and Zhang 2020). Loads the authors' training and inference checkpoints."""
    return _create_aanet(checkpoint, max_disparity, is_plus=True)


def psmnet(
    *, max_disparity: MultipleOf16 = 192, align_corners: bool = True, factor: PositiveFloat = 1
) -> Model:
    """PSMNet (Chang and Chen 2018).

    Set `align_corners` to true for the authors' 2018 checkpoints and to false for the 2021 one.
    `factor` scales the output; their 2018 Scene Flow checkpoint requires about 1.17.
    """
    taps = Taps(shared=["feature_extraction"], fused=["classif1", "classif2", "classif3"])
    return _create_model(PSMNet(max_disparity, align_corners, factor), taps)


def raft(
    checkpoint: Checkpoint,
    *,
    size: Literal["small", "large"] | None = None,
    iterations: PositiveInt = 12,
    pretrained: bool = True,
) -> Model:
    """torchvision's RAFT (Teed and Deng 2020). The disparity is the negative horizontal flow.

    `size` is that of `weights:`, or else `large`. Without `weights:`, `pretrained` downloads
    torchvision's C_T_V2 weights, which were trained on synthetic data only.
    """
    from harness_stereo.nets.raft import Raft  # importing torchvision takes a second

    is_small = checkpoint is not None and not any("mask_predictor." in key for key in checkpoint)
    is_downloaded = pretrained and checkpoint is None
    weights_name = "C_T_V2" if is_downloaded else None
    network = Raft(size or ("small" if is_small else "large"), iterations, weights_name)
    taps = Taps(shared=["feature_encoder"], fused=["update_block.motion_encoder"])
    return Model(network, [0.5], [0.5], trained=is_downloaded, task=TASK, taps=taps)


def _create_aanet(checkpoint: Checkpoint, max_disparity: int, is_plus: bool) -> Model:
    has_coarse_heads = checkpoint is None or "aggregation.final_conv.1.weight" in checkpoint
    taps = Taps(shared=["fpn"], fused=["aggregation"])
    return _create_model(AANet(max_disparity, has_coarse_heads, is_plus), taps)


def _create_model(network: nn.Module, taps: Taps, unused_keys: tuple[str, ...] = ()) -> Model:
    mean, std = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
    return Model(network, mean, std, trained=False, task=TASK, unused_keys=unused_keys, taps=taps)
