"""Models and datasets whose misreading would be silent or obscure."""

import io

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import harness
from harness.checkpoints.state_dicts import select_state_dict
from harness.data.image_io import read_image
from support.helpers import get_value


class Preprocessed(nn.Module):
    def __init__(self, preprocess, model):
        super().__init__()
        self.preprocess, self.model = preprocess, model

    def forward(self, inputs):
        return self.model(self.preprocess(inputs))


def run_model(project, model, inputs, labels):
    dataset = {"use": (inputs, labels), "task": "classification"}
    return project.run(datasets=[dataset], models=[{"use": model}])


@pytest.mark.parametrize("preprocess", [lambda x: x / x.max(), lambda x: x - x.min()])
def test_an_extreme_over_the_batch_is_flagged(project, preprocess):
    inputs = project.inputs.clone()
    inputs[:, 0, 0, :2] = torch.tensor([0.0, 1.0])  # each row has the batch's extremes
    rows = run_model(project, Preprocessed(preprocess, project.model), inputs, project.labels)
    assert "batch-dependent" in rows["flags"][0]


def test_an_odd_fixed_batch_size_is_padded(project):
    model = Preprocessed(lambda x: x.view(7, 48), project.model)
    assert get_value(run_model(project, model, project.inputs, project.labels)) == 0.9


def test_a_column_of_binary_float_labels(project):
    model = nn.Sequential(nn.Flatten(), nn.Linear(48, 1))
    labels = (model(project.inputs) > 0).float()
    labels[:4] = 1 - labels[:4]
    model[1].weight.data *= 100
    model[1].bias.data *= 100
    assert get_value(run_model(project, model, project.inputs, labels)) == 0.9


def test_16_bit_images_in_memory_stay_gray(project):
    pixels = project.images[..., 0]
    model = nn.Sequential(nn.Flatten(), nn.Linear(16, 3))
    labels = model(torch.from_numpy(pixels) / 255).argmax(1).tolist()
    samples = [
        (Image.fromarray(p * np.uint16(257)), n) for p, n in zip(pixels, labels, strict=True)
    ]
    dataset = {"use": lambda: samples, "task": "classification"}
    assert get_value(project.run(datasets=[dataset], models=[{"use": model}])) == 1


def test_an_image_of_32_bit_integers_is_rejected():
    Image.fromarray(np.full((4, 4), 200, np.int32)).save(file := io.BytesIO(), "TIFF")
    with pytest.raises(harness.BadInput, match="32-bit integers, which have no known range"):
        read_image(file, "L")


def test_selecting_a_list_of_tensors_names_the_cause():
    saved = {"model": {"weight": torch.ones(3)}, "ema": [torch.ones(3)]}
    with pytest.raises(harness.BadInput, match="a list without names"):
        select_state_dict(saved, "ema")
