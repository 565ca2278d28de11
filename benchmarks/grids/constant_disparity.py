"""The baseline of a stereo defense: it ignores the images, so no attack affects it."""

import torch
from torch import nn

from harness import Dataset, Model

SCENE_COUNT = 100


def fit_constant(dataset: Dataset):
    """Predicts each row's median disparity in the first training scenes."""
    split = dataset.train()
    return create_constant([split.read(index).truth["disparity"] for index in range(SCENE_COUNT)])


def create_constant(disparities):
    maps = torch.cat(disparities, 1)
    medians = maps.where(maps > 0, torch.nan).nanmedian(1).values
    return Model(
        RowMedians(medians.nan_to_num(medians.nan_to_num(torch.inf).min())), task="disparity"
    )


class RowMedians(nn.Module):
    def __init__(self, medians):
        super().__init__()
        self.register_buffer("medians", medians[:, None])

    def forward(self, left, right):
        return self.medians[-left.shape[2] :] + 0 * left[:, 0]
