"""3D boxes in both views and in the bird's-eye view. Labels are blue, and detections orange."""

from collections.abc import Callable

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor

from harness_stereo.detection import objects as o
from harness_stereo.detection.geometry import compute_corners, project_points
from harness_stereo.detection.objects import Array

_BLUE, _ORANGE, _MIN_SCORE = (0, 230, 255), (255, 140, 0), 0.5
_EDGES = [
    *((n + face, (n + 1) % 4 + face) for n in range(4) for face in (0, 4)),
    *((n, n + 4) for n in range(4)),
]
_PIXELS_PER_METER, _MAX_Z, _MAX_X = 10, 60, 12


def render_panels(
    views: Tensor, cameras: Array, labels: Array, detections: Array
) -> dict[str, str | Tensor]:
    cars = labels[labels[:, o.TYPE] == o.CAR]
    groups = (cars, _BLUE), (detections[detections[:, o.SCORE] >= _MIN_SCORE], _ORANGE)

    def render_boxes(image: Image.Image, to_pixels: Callable[[Array], Array]) -> Tensor:
        canvas = ImageDraw.Draw(image)
        for objects, color in groups:
            for line in to_pixels(compute_corners(objects))[:, _EDGES].reshape(-1, 4):
                if np.abs(line).max() < 1e5:  # false for NaN, i.e. behind the camera
                    canvas.line(line.tolist(), color, width=1 + image.width // 610)
        return torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255

    def render_view(view: int) -> Tensor:
        pixels = (views[view].permute(1, 2, 0).expand(-1, -1, 3) * 255).round().byte().cpu()
        image = Image.fromarray(pixels.numpy())
        return render_boxes(image, lambda xyz: project_points(xyz, cameras[view]))

    size = _MAX_Z * _PIXELS_PER_METER, 2 * _MAX_X * _PIXELS_PER_METER
    ground = Image.new("RGB", size, "#20242b")
    for x in range(0, ground.width, 10 * _PIXELS_PER_METER):
        ImageDraw.Draw(ground).line([x, 0, x, ground.height], "#454c58")
    bev = render_boxes(ground, lambda xyz: (xyz[..., [2, 0]] + (0, _MAX_X)) * _PIXELS_PER_METER)
    return {"left boxes": render_view(0), "right boxes": render_view(1), "from above": bev}
