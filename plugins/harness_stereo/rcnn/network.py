"""The Stereo R-CNN network. Its module names are those of the authors' checkpoints."""

from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from harness import freeze_statistics
from harness_stereo.detection.objects import Array
from harness_stereo.detection.task import IS_END_TO_END
from harness_stereo.nets.cost_volume import resize_maps
from harness_stereo.nets.layers import relu
from harness_stereo.rcnn import losses
from harness_stereo.rcnn.alignment_loss import compute_alignment_loss
from harness_stereo.rcnn.configs import Config
from harness_stereo.rcnn.decoding import Frame, decode_detections
from harness_stereo.rcnn.losses import Heads
from harness_stereo.rcnn.pooling import pool_rois
from harness_stereo.rcnn.proposals import RegionChooser, Regions, StereoRpn, create_anchors
from harness_stereo.rcnn.sampling import create_generator, label_anchors
from harness_stereo.rcnn.solver import Calibration
from harness_stereo.rcnn.targets import Cars, create_cars

_BGR_MEAN = 102.9801, 115.9465, 122.7717
_MAX_WIDTH = 2484
_INIT_STDS = {"RCNN_cls_score": 0.01, "RCNN_bbox_pred": 0.001, "RCNN_dim_orien_pred": 0.001}


class StereoRcnn(nn.Module):
    def __init__(self, config: Config, short_side: int) -> None:
        super().__init__()
        self.design, self.short_side = config, short_side
        width, head_width = config.pyramid_width, config.head_width
        self.RCNN_rpn = StereoRpn(config)
        for index, stage in enumerate(config.create_stages()):
            self.add_module(f"RCNN_layer{index}", stage)
        self.RCNN_toplayer = nn.Conv2d(config.stage_widths[3], width, 1)
        for index in (1, 2, 3):
            self.add_module(f"RCNN_smooth{index}", nn.Conv2d(width, width, 3, padding=1))
            lateral = nn.Conv2d(config.stage_widths[3 - index], width, 1)
            self.add_module(f"RCNN_latlayer{index}", lateral)
        self.RCNN_top = nn.Sequential(
            *(nn.Conv2d(2 * width, head_width, 7), relu(), nn.Dropout(config.dropout)),
            *(nn.Conv2d(head_width, head_width, 1), relu(), nn.Dropout(config.dropout)),
        )
        layers: list[nn.Module] = [
            *(nn.Conv2d(width, width, 3, padding=1) for _ in range(config.keypoint_layers)),
            nn.ConvTranspose2d(width, width, 2, 2),
        ]
        self.RCNN_kpts = nn.Sequential(*(m for layer in layers for m in (layer, relu())))
        self.RCNN_cls_score = nn.Linear(head_width, 2)
        self.RCNN_bbox_pred = nn.Linear(head_width, 12)
        self.RCNN_dim_orien_pred = nn.Linear(head_width, 10)
        self.kpts_class = nn.Conv2d(width, 6, 1)
        self.uncert = nn.Parameter(torch.full((6,), -1.0))  # loss weights are exp(-uncert)
        self.chooser = RegionChooser(config)
        self.pyramid, self.roi_features = nn.Identity(), nn.Identity()  # feature hook points
        for name, std in _INIT_STDS.items():
            nn.init.normal_(self.get_parameter(f"{name}.weight"), std=std)
            nn.init.zeros_(self.get_parameter(f"{name}.bias"))

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.design.as_published:
            freeze_statistics(self)
        return self

    def forward(
        self, left: Tensor, right: Tensor, *, cameras: Tensor, objects: list[Array] | None = None
    ) -> Any:
        """Return each frame's detections or, given `objects`, its loss."""
        image_size, matrices = (left.shape[2], left.shape[3]), cameras.cpu().double().numpy()
        views, scale = self.preprocess_images(torch.cat([left, right]))
        size, pyramid = views.shape[2:], self.compute_pyramid(views)
        logits, deltas = self.RCNN_rpn(pyramid)
        anchors, cars = create_anchors(pyramid, self.design), None
        if objects is not None:
            cars = [
                create_cars(*frame, image_size, left.device).scale_pixels(scale, size[1])
                for frame in zip(objects, matrices, strict=True)
            ]
        regions = self.chooser(logits, deltas, anchors, size, cars)
        heads = self.run_box_head(pyramid, regions.pairs, size[0])
        offset = 0.5 if self.design.as_published else 0
        frames = (  # lazy, since the training loss does not use the calibration
            Frame(views[n :: len(left)], scale, image_size, Calibration.from_cameras(pair), offset)
            for n, pair in enumerate(matrices)
        )
        if objects is not None and cars is not None:
            labels = [label_anchors(anchors, c.pairs, size, create_generator(self)) for c in cars]
            rows = zip(logits, deltas, labels, cars, strict=True)
            rpn = [
                losses.compute_rpn_losses(frame_logits, frame_deltas, anchors, *matches, frame_cars)
                for frame_logits, frame_deltas, matches, frame_cars in rows
            ]
            rcnn = self.compute_head_losses(pyramid, regions, heads, cars, size[0])
            terms = torch.stack([torch.stack(a + b) for a, b in zip(rpn, rcnn, strict=True)])
            total = (terms * (-self.uncert).exp() + self.uncert).sum(1)
            if not IS_END_TO_END.get():
                return total
            scores = [frame_heads.logits.softmax(1)[:, 1] for frame_heads in heads]
            arguments = frames, objects, matrices, scores, regions.cars
            return total + torch.stack(list(map(compute_alignment_loss, *arguments)))
        keypoints = [partial(self._predict_bins, pyramid, n, size[0]) for n in range(len(left))]
        return list(map(decode_detections, frames, regions.pairs, heads, keypoints))

    def preprocess_images(self, images: Tensor) -> tuple[Tensor, float]:
        """Return mean-subtracted BGR in 0 to 255, resized as by OpenCV, and the scale factor."""
        views = images.flip(1) * 255 - images.new_tensor(_BGR_MEAN)[:, None, None]
        scale = self.short_side / min(images.shape[2:])
        if scale != 1:
            size = [round(side * scale) for side in images.shape[2:]]
            views = torch.ops.aten.upsample_bilinear2d(views, size, False, scale, scale)
        return (views[..., :_MAX_WIDTH] if views.shape[3] > _MAX_WIDTH else views), scale

    def compute_pyramid(self, views: Tensor) -> list[Tensor]:
        """Return the levels P2 to P6, with the left views first in the batch."""
        stages = [views]
        for index in range(5):
            stages.append(self.get_submodule(f"RCNN_layer{index}")(stages[-1]))
        levels = [self.RCNN_toplayer(stages.pop())]
        for index in (1, 2, 3):
            lateral = self.get_submodule(f"RCNN_latlayer{index}")(stages.pop())
            merged = resize_maps(levels[0], lateral.shape[2:]) + lateral
            levels.insert(0, self.get_submodule(f"RCNN_smooth{index}")(merged))
        return [*self.pyramid(levels), levels[-1][:, :, ::2, ::2]]

    def run_box_head(self, pyramid: list[Tensor], pairs: Tensor, height: int) -> list[Heads]:
        count, regions = pairs.shape[:2]
        frames = torch.arange(count, device=pairs.device)[:, None, None]
        images = (frames + frames.new_tensor([0, count])).expand(-1, regions, -1)
        pooled = pool_rois(pyramid, pairs.reshape(-1, 4), images.flatten(), 7, height)
        fused = self.RCNN_top(pooled.view(count * regions, -1, 7, 7))
        fused = self.roi_features(fused.reshape(count, regions, -1))
        logits = self.RCNN_cls_score(fused)
        deltas = self.RCNN_bbox_pred(fused).unflatten(2, (2, 6))
        shapes = self.RCNN_dim_orien_pred(fused).unflatten(2, (2, 5))
        return list(map(Heads, logits, deltas, shapes))

    def run_keypoint_head(
        self, pyramid: list[Tensor], boxes: Tensor, images: Tensor, height: int
    ) -> Tensor:
        """Return (R, 6, BINS) logits for boxes in the left views."""
        return self.kpts_class(self.RCNN_kpts(pool_rois(pyramid, boxes, images, 14, height))).sum(2)

    def _predict_bins(
        self, pyramid: list[Tensor], frame: int, height: int, boxes: Tensor
    ) -> Tensor:
        return self.run_keypoint_head(pyramid, boxes, boxes.new_full((len(boxes),), frame), height)

    def compute_head_losses(
        self,
        pyramid: list[Tensor],
        regions: Regions,
        heads: list[Heads],
        cars: list[Cars],
        height: int,
    ) -> list[list[Tensor]]:
        is_car = regions.cars >= 0
        boxes, images = regions.pairs[is_car][:, 0], is_car.nonzero()[:, 0]
        logits = self.run_keypoint_head(pyramid, boxes, images, height)
        results = []
        for n, keypoints in enumerate(logits.split(is_car.sum(1).tolist())):
            mask = is_car[n]
            targets = losses.compute_targets(regions.pairs[n, mask], regions.cars[n, mask], cars[n])
            results.append(losses.compute_head_losses(heads[n], keypoints, mask, targets))
        return results
