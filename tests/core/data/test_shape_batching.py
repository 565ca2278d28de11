"""`Task.collate` and `Split.shapes`, on a task with a variable number of labels per sample."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import harness
from harness import BadInput, Component, Dataset, Metric, Sample, Split, Task
from harness.data.subset import select_subset
from harness.utils.pytree import collate

WIDTHS = [4, 6, 4, 5, 6, 4, 6, 4]


def read_sample(index):
    pixels = torch.rand(1, 4, WIDTHS[index], generator=torch.Generator().manual_seed(index))
    return Sample(pixels, {"values": torch.arange(index % 3 + 1.0)})


SPLIT = Split([str(n) for n in range(8)], read_sample, shapes=[(4, width) for width in WIDTHS])


def compute_errors(output, truth):
    return (output[:, 0] - torch.stack([item["values"].mean() for item in truth])).square()


def create_task():
    return Task(loss=compute_errors, metrics=[], collate=list)


def create_metric():
    return Metric(measure=lambda o: compute_errors(o.output, o.truth), better="lower")


def create_model():
    return nn.Sequential(nn.Conv2d(1, 1, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())


class Plugin:
    @harness.hookimpl
    def harness_tasks(self):
        return [Component("ragged", "Labels of any length", create_task)]


def run_grid(project, split, **sections):
    datasets = [lambda: Dataset("ragged", split, lambda: split)]
    options = {"models": [create_model], "metrics": [create_metric], "plugins": [Plugin()]}
    return project.run(datasets=datasets, **options | sections)


def test_shapes_order_the_selected_samples_from_the_largest():
    assert select_subset(SPLIT, "", limit=6).indices == [1, 4, 3, 0, 2, 5]
    assert select_subset(replace(SPLIT, shapes=None), "", limit=6).indices == [0, 1, 2, 3, 4, 5]
    with pytest.raises(BadInput, match="'shapes' has 1 items, but there are 8 samples"):
        select_subset(replace(SPLIT, shapes=[(4, 4)]), "")


def test_results_are_independent_of_shapes_and_batch_size(project):
    attacks = [{"use": "pgd", "eps": 0.1, "steps": 2}]
    grouped = run_grid(project, SPLIT, attacks=attacks, batch_size=4)
    options = {"attacks": attacks, "batch_size": 1, "out": project.directory / "single"}
    single = run_grid(project, replace(SPLIT, shapes=None), **options)
    assert grouped["value"].tolist() == pytest.approx(single["value"].tolist(), rel=1e-5)
    assert grouped["value"].max() > grouped["value"].min()


def test_training_batches_are_full_shuffled_and_collated_by_the_task(project):
    epochs = []

    def record_batches(model, training):
        epochs.extend([batch.ids for batch in training.batches(epoch)] for epoch in range(2))
        return training.fit(model)

    rows = run_grid(project, SPLIT, defenses=[record_batches], train={"epochs": 1, "batch_size": 4})
    assert (rows["status"] == "ok").all() and epochs[0] != epochs[1]
    for batches in epochs:
        assert sorted("".join(sorted(ids)) for ids in batches) == ["0257", "146", "3"]


def test_the_default_collate_names_the_remedy_for_labels_of_different_sizes():
    with pytest.raises(BadInput, match=r"shapes \(1,\) and \(2,\).*Task.collate"):
        collate([read_sample(index).truth for index in range(2)])
