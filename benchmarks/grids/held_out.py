from dataclasses import replace
from pathlib import Path

from harness import Split
from harness_classification.datasets.cifar import cifar10


def cifar10_held_out(*, root: Path, count: int = 2000):
    """Tests on the last training images and trains on the rest. The test split is never read."""
    dataset = cifar10(root=root)
    full_split = dataset.train()
    train_count = len(full_split.ids) - count
    held_out = Split(
        full_split.ids[train_count:],
        lambda index: full_split.read(train_count + index),
        full_split.files,
    )
    remaining = Split(full_split.ids[:train_count], full_split.read, full_split.files)
    return replace(dataset, test=held_out, train=lambda: remaining)
