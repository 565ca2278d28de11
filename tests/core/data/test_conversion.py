import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch.utils import data

from harness import BadInput
from harness.data.conversion import to_dataset
from harness.data.subset import select_subset
from support.image_files import IMAGES

PIXELS, LABELS = IMAGES[:6, :5, :7], np.array([0, 0, 1, 1, 2, 2])
INPUTS = torch.from_numpy(PIXELS).permute(0, 3, 1, 2) / 255
TENSORS = data.TensorDataset(INPUTS, torch.from_numpy(LABELS))


class Stream(data.IterableDataset):
    def __iter__(self):
        return zip(INPUTS, LABELS, strict=True)


def collate_files(indices):
    return {"pixel_values": INPUTS[indices], "labels": LABELS[indices]}


def read_batch(value, limit=None):
    subset = select_subset(to_dataset(value, "classification").test, "", limit)
    return next(subset.read_batches(len(PIXELS), torch.device("cpu")))


FORMS = {
    "nhwc-uint8": (PIXELS, LABELS),
    "nhwc-int64": [PIXELS.astype(int), LABELS[:, None]],
    "nhwc-float": (torch.from_numpy(PIXELS / 255), pd.Series(LABELS, index=range(6, 0, -1))),
    "columns": {"x": PIXELS, "y": LABELS, "ids": range(6)},
    "pillow-list": (list(map(Image.fromarray, PIXELS)), LABELS.tolist()),
    "extra-fields": [(x, y, "a.png", 3) for x, y in TENSORS],
    "mappings": [{"image": x, "label": y, "path": "a.png"} for x, y in TENSORS],
    "stream": Stream(),
    "loader": data.DataLoader(TENSORS, 4, shuffle=True, drop_last=True),
    "stream-loader": data.DataLoader(Stream(), 4),
    "collate-function": data.DataLoader(range(6), 4, collate_fn=collate_files),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_batch(form):
    batch = read_batch(FORMS[form])
    torch.testing.assert_close(batch.inputs, INPUTS)
    assert batch.truth.tolist() == LABELS.tolist()


def test_loader_keeps_the_subset_of_its_sampler():
    batch = read_batch(data.DataLoader(TENSORS, sampler=data.SubsetRandomSampler([5, 2])))
    assert batch.ids == ["2", "5"] and batch.inputs.equal(INPUTS[[2, 5]])


def test_limit_is_stratified_through_a_loader_and_a_subset():
    loader = data.DataLoader(data.Subset(TENSORS, range(1, 6)))
    assert read_batch(loader, limit=3).truth.tolist() == [0, 1, 2]


def test_grayscale_arrays_get_a_channel_dimension():
    assert read_batch((PIXELS[..., 0], LABELS)).inputs.equal(INPUTS[:, :1])


def test_rounding_outside_the_unit_interval_is_clamped():
    inputs = read_batch((INPUTS.round() * (1 + 2e-7) - 1e-7, LABELS)).inputs
    assert inputs.equal(INPUTS.round())


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ((INPUTS.round() - 0.01, LABELS), "span"),
        (data.DataLoader(TENSORS, sampler=data.WeightedRandomSampler([1] * 6, 6)), "repeats"),
        ([(INPUTS[0], INPUTS[1], 0)], "images of one shape"),
        ([{"image": INPUTS[0], "label": 0, "target": 1}], "exactly one of the keys label"),
        (3, "returned int"),
    ],
)
def test_ambiguous_data_is_rejected(value, message):
    with pytest.raises(BadInput, match=message):
        read_batch(value)
