"""A small stereo network that trains in seconds on a CPU."""

from torch import Tensor, nn

from harness_stereo.nets.cost_volume import StereoNet, compute_correlation, soft_argmax
from harness_stereo.nets.layers import add_norm, conv, relu

_SHARPNESS = 4  # the softmax scale; lets correlation give an estimate before any training


class SmallStereo(StereoNet):
    multiple = 4

    def __init__(self, max_disparity: int, width: int) -> None:
        super().__init__()
        self.candidates = max_disparity // 4
        self.features = nn.Sequential(
            add_norm(nn.Conv2d(3, width, 4, 2, 1, bias=False), relu()),
            add_norm(nn.Conv2d(width, 2 * width, 4, 2, 1, bias=False), relu()),
            add_norm(conv(2 * width, 2 * width)),
        )
        self.aggregation = nn.Sequential(
            add_norm(conv(self.candidates, 2 * width), relu()),
            add_norm(conv(2 * width, 2 * width, dilation=2), relu()),
            nn.Conv2d(2 * width, self.candidates, 3, padding=1),
        )

    def compute_stages(self, left: Tensor, right: Tensor) -> list[Tensor]:
        volume = compute_correlation(self.features(left), self.features(right), self.candidates)
        return [soft_argmax(_SHARPNESS * (volume + self.aggregation(volume)))]
