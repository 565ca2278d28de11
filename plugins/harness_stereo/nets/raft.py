"""torchvision's RAFT as a stereo model, with its layers and a faster correlation lookup."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.models import get_model
from torchvision.models.optical_flow._utils import make_coords_grid, upsample_flow

from harness_stereo.nets.cost_volume import Stages

_STRIDE = 8
_LEVEL_COUNT = 4
_MIN_SIDE = _STRIDE * 2**_LEVEL_COUNT  # torchvision's limit: two cells at the coarsest level
_LOSS_DECAY = 0.8


class Raft(nn.Module):
    """Pads at the right and bottom by replication, and returns the negative horizontal flow.

    In training mode it returns every iteration's estimate. Unlike torchvision's module, it keeps no
    correlation volume as an attribute, so evaluation does not change its state.
    """

    def __init__(self, size: str, iterations: int, weights_name: str | None = None) -> None:
        super().__init__()
        source = get_model(f"raft_{size}", weights=weights_name)
        self.feature_encoder, self.context_encoder = source.feature_encoder, source.context_encoder
        self.update_block, self.mask_predictor = source.update_block, source.mask_predictor
        self.radius, self.iterations = source.corr_block.radius, iterations

    def forward(self, left: Tensor, right: Tensor) -> Tensor | Stages:
        height, width = left.shape[-2:]
        bottom, side = (max(-size % _STRIDE, _MIN_SIDE - size) for size in (height, width))
        views = F.pad(torch.cat([left, right]), (0, side, 0, bottom), mode="replicate")
        left_features, right_features = self.feature_encoder(views).chunk(2)
        correlation = _Correlation(left_features, right_features, self.radius)
        encoded, state_size = (
            self.context_encoder(views[: len(left)]),
            self.update_block.hidden_state_size,
        )
        state, context = encoded[:, :state_size].tanh(), encoded[:, state_size:].relu()
        flow, maps = torch.zeros_like(state[:, :2]), []
        for iteration in range(1, self.iterations + 1):
            # As in RAFT. The gradient through the whole recurrence gives weaker attacks.
            flow = flow.detach()
            state, update = self.update_block(state, context, correlation.look_up(flow), flow)
            flow = flow + update
            if self.training or iteration == self.iterations:
                mask = None if self.mask_predictor is None else self.mask_predictor(state)
                maps.append(-upsample_flow(flow[:, :1], mask)[:, 0, :height, :width])
        weights = [_LOSS_DECAY**age for age in reversed(range(len(maps)))]
        return Stages(maps, weights) if self.training else maps[0]


class _Correlation:
    """The all-pairs correlation pyramid, as one (N, H * W, cells of all levels) matrix.

    Pooling is linear, so it is applied to the right view's features instead of the larger volume.
    Each level has a border of zeros, which every index outside the level is clamped to.
    """

    def __init__(self, left: Tensor, right: Tensor, radius: int) -> None:
        levels = [F.pad(F.avg_pool2d(right, 2**n), (1, 1, 1, 1)) for n in range(_LEVEL_COUNT)]
        cells = torch.cat([level.flatten(2) for level in levels], 2)
        self.volume = left.flatten(2).mT @ (cells / left.shape[1] ** 0.5)
        self.sizes, self.radius = [level.shape[2:] for level in levels], radius
        self.grid = make_coords_grid(1, *left.shape[2:]).to(left.device)

    def look_up(self, flow: Tensor) -> Tensor:
        """Return (N, C, H, W): each level's bilinear samples in a window around `flow`'s target."""
        scales = 0.5 ** torch.arange(_LEVEL_COUNT, device=flow.device)
        centers = (self.grid + flow).flatten(2)[..., None] * scales  # (N, 2, H * W, levels)
        corners = centers.detach().nan_to_num().floor()
        offsets = torch.arange(1 - self.radius, self.radius + 3, device=flow.device)
        heights, widths = offsets.new_tensor(self.sizes).T[..., None]
        xs, ys = (corners.long()[..., None] + offsets).clamp_min_(0).unbind(1)
        starts = (heights * widths).cumsum(0) - heights * widths
        rows = starts + ys.minimum(heights - 1) * widths
        index = xs.minimum(widths - 1)[..., None] + rows[..., None, :]  # RAFT's order: x, then y
        windows, self.volume = _ChainedGather.apply(self.volume, index.flatten(2))
        x_weight, y_weight = (centers - corners).to(windows)[..., None, None].unbind(1)
        windows = windows.view(index.shape)
        windows = windows[..., :-1, :].lerp(windows[..., 1:, :], x_weight)
        windows = windows[..., :-1].lerp(windows[..., 1:], y_weight)
        return windows.flatten(2).mT.unflatten(2, flow.shape[2:])


class _ChainedGather(torch.autograd.Function):
    """`volume.gather(2, index)`, and an alias of `volume` that only the next call may use.

    The calls then accumulate into one gradient tensor, instead of allocating one each.
    """

    @staticmethod
    def forward(volume: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
        return volume.gather(2, index), volume.view_as(volume)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.save_for_backward(inputs[1])
        ctx.save_for_forward(inputs[1])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        window_gradient, volume_gradient = gradients
        add = Tensor.scatter_add if torch.is_grad_enabled() else Tensor.scatter_add_
        return add(volume_gradient, 2, ctx.saved_tensors[0], window_gradient), None

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> tuple[Tensor, Tensor]:
        return _ChainedGather.forward(tangents[0], ctx.saved_tensors[0])
