"""The stereo region proposal network (RPN), its anchors, and the selection of regions."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from harness_stereo.rcnn import boxes
from harness_stereo.rcnn.configs import Config
from harness_stereo.rcnn.sampling import create_generator, sample_rois
from harness_stereo.rcnn.targets import Cars

_RATIOS = 0.5, 1, 2


class Regions(NamedTuple):
    pairs: Tensor  # (N, R, 2, 4)
    cars: Tensor  # (N, R): the index of each region's car, or -1


class StereoRpn(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.RPN_Conv = nn.Conv2d(config.pyramid_width, config.rpn_width, 3, padding=1)
        self.RPN_cls_score = nn.Conv2d(2 * config.rpn_width, 2 * len(_RATIOS), 1)
        self.RPN_bbox_pred_left_right = nn.Conv2d(2 * config.rpn_width, 6 * len(_RATIOS), 1)
        self.fused = nn.Identity()  # a feature hook point

    def forward(self, pyramid: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Return each anchor's (background, object) logits and six box deltas."""
        fused = self.fused([torch.cat(self.RPN_Conv(p).relu_().chunk(2), 1) for p in pyramid])

        def run_head(layer: nn.Module, count: int) -> Tensor:
            levels = (layer(level).permute(0, 2, 3, 1) for level in fused)
            return torch.cat([level.reshape(len(level), -1, count) for level in levels], 1)

        return run_head(self.RPN_cls_score, 2), run_head(self.RPN_bbox_pred_left_right, 6)


def create_anchors(pyramid: list[Tensor], config: Config) -> Tensor:
    """Return (A, 4) anchors, ordered by level, row, column and aspect ratio."""
    device, levels = pyramid[0].device, []
    root = torch.tensor(_RATIOS, device=device).sqrt()
    shapes = torch.stack([-root, -1 / root, root, 1 / root], 1) * config.anchor_size / 2
    for index, level in enumerate(pyramid):
        ranges = (torch.arange(side, device=device) for side in level.shape[2:])
        rows, columns = torch.meshgrid(*ranges, indexing="ij")
        centers = torch.stack([columns, rows] * 2, 2).view(-1, 1, 4)
        levels.append(((centers + shapes) * 2 ** (index + 2)).view(-1, 4))
    return torch.cat(levels)


def compute_objectness(logits: Tensor, config: Config) -> Tensor:
    if config.as_published:  # its softmax and its loss pair the six channels differently
        return logits.reshape(len(logits), -1, 2, 3).softmax(2).flatten(2)[..., 1::2].flatten(1)
    return logits[..., 1] - logits[..., 0]


class RegionChooser(nn.Module):
    """Returns the proposals or, given `cars`, a sample of the proposals and ground-truth boxes."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.design = config

    @torch.no_grad()
    def forward(
        self,
        logits: Tensor,
        deltas: Tensor,
        anchors: Tensor,
        size: Sequence[int],
        cars: list[Cars] | None = None,
    ) -> Regions:
        frames = zip(compute_objectness(logits.float(), self.design), deltas.float(), strict=True)
        proposals = [self._select_proposals(*f, anchors, size, cars is not None) for f in frames]
        if cars is None:
            pairs = torch.stack(proposals)
            return Regions(pairs, pairs.new_full(pairs.shape[:2], -1, dtype=torch.long))
        sampled = [
            sample_rois(pairs, frame.pairs, self.design.roi_count, create_generator(self))
            for pairs, frame in zip(proposals, cars, strict=True)
        ]
        return Regions(*map(torch.stack, zip(*sampled, strict=True)))

    def _select_proposals(
        self, scores: Tensor, deltas: Tensor, anchors: Tensor, size: Sequence[int], for_loss: bool
    ) -> Tensor:
        """Return the top proposals after NMS, padded with zero boxes."""
        count = self.design.post_nms_counts[for_loss]
        scores, best = scores.topk(min(len(scores), self.design.pre_nms_counts[for_loss]))
        pairs = boxes.decode_pairs(deltas[best], anchors[best, None], size)
        left, right = (boxes.apply_nms(view, scores, 0.7) for view in pairs.unbind(1))
        selected = pairs[left[torch.isin(left, right)][:count]]
        return torch.cat([selected, selected.new_zeros(count - len(selected), 2, 4)])
