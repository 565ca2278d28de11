"""`save_inputs` writes exactly the inputs that were scored, and they load again as a dataset."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

import harness
from harness import BadInput, Dataset, Sample, Split
from harness.data.saved_inputs import encode_archive
from harness.data.subset import select_subset
from harness.utils.hashing import compute_digest
from support.helpers import get_value

PGD = {"use": "pgd", "eps": 0.02, "steps": 3}
SAVED = PGD | {"save_inputs": True}
DIRECTORY = Path("out/adversarial-inputs/arrays/linear/none/seed0/pgd_linf_0.02")


@pytest.fixture
def use_small_chunks(monkeypatch):
    monkeypatch.setattr("harness.execution.scheduler._CHUNK_SAMPLES", 16)


def read_images(directory):
    split = harness.load_saved_inputs(directory).test
    return torch.stack([split.read(index).inputs for index in range(len(split.ids))])


def test_saved_pixels_are_those_of_the_attack_bit_for_bit(project, use_small_chunks):
    def add_pattern(target, inputs, eps):
        return inputs + eps * (1000 * inputs).sin()

    entry = {"use": add_pattern, "label": "pgd", "eps": [0, 0.02], "save_inputs": True}
    project.run(attacks=[entry])
    is_correct = project.model(project.inputs).argmax(1).numpy() == project.labels
    expected = project.inputs.clone()
    expected[is_correct] = add_pattern(None, expected[is_correct], torch.tensor(0.02))
    assert read_images(DIRECTORY).equal(expected)
    assert read_images(DIRECTORY.with_name("pgd_linf_0")).equal(project.inputs)
    with np.load(DIRECTORY / "000016.npz") as archive:
        assert archive["ids"].tolist() == list(map(str, range(16, 32)))
        assert np.array_equal(archive["labels"], project.labels[16:32])
        predictions = project.model(torch.from_numpy(archive["images"])).argmax(1).numpy()
        assert np.array_equal(archive["is_misclassified"], predictions != archive["labels"])


def test_the_inputs_of_an_audit_replace_those_of_its_attack(project):
    def audit(target, inputs, eps, start, *, norm, round_index, effort=1):
        return harness.ascend(target, inputs, eps, norm=norm, steps=1).inputs

    idle = harness.attack(audit=audit)(lambda target, inputs, eps: inputs)
    rows = project.run(attacks=[{"use": idle, "label": "pgd", "eps": 0.3, "save_inputs": True}])
    predictions = project.model(read_images(DIRECTORY.with_name("pgd_linf_0.3"))).argmax(1)
    assert (predictions.numpy() == project.labels).mean() == get_value(rows, attack="pgd") == 0


def test_a_cached_cell_is_saved_once_and_again_if_a_file_is_lost(project, use_small_chunks):
    def get_status():
        return project.run(attacks=[SAVED], dry_run=True)["reason"].tolist()

    expected = get_value(project.run(attacks=[PGD]), attack="pgd")
    assert get_status() == ["", "its inputs are not saved"]
    assert get_value(project.run(attacks=[SAVED]), attack="pgd") == expected < 0.9
    assert get_status() == ["", ""]
    images = read_images(DIRECTORY)
    (DIRECTORY / "000016.npz").unlink()
    with pytest.raises(BadInput, match="incomplete, with 24 of 40 samples"):
        read_images(DIRECTORY)
    project.run(attacks=[SAVED])
    assert read_images(DIRECTORY).equal(images)
    # Another grid in the same output directory reads them, and does not remove them.
    for _ in range(2):
        rows = project.run(datasets=[{"use": "saved-inputs", "path": str(DIRECTORY)}])
        assert get_value(rows) == expected


def test_outdated_files_are_replaced_and_edited_files_are_not(project, use_small_chunks):
    project.run(attacks=[SAVED])
    project.run(datasets=[{"use": "arrays", "path": "data.npz", "limit": 8}], attacks=[SAVED])
    assert len(read_images(DIRECTORY)) == 8
    (DIRECTORY / "000000.npz").write_text("notes")
    with pytest.raises(BadInput, match="will not overwrite"):
        project.run(attacks=[SAVED])
    with pytest.raises(BadInput, match=r"cannot read .*000000\.npz"):
        read_images(DIRECTORY)
    with pytest.raises(BadInput, match=r"directory of one cell, such as .*pgd_linf_0\.02"):
        read_images(Path("out"))


def test_files_of_two_cells_do_not_load_as_one(project, use_small_chunks):
    project.run(attacks=[SAVED | {"eps": [0.01, 0.02]}])
    shutil.copy(DIRECTORY.with_name("pgd_linf_0.01") / "000016.npz", DIRECTORY)
    with pytest.raises(BadInput, match="several cells"):
        read_images(DIRECTORY)


def test_stereo_frames_of_different_sizes_reproduce_the_cell(project):
    class Network(torch.nn.Module):
        def forward(self, left, right):
            return 10 + 20 * (left - right).mean(1)

    samples = [
        Sample(torch.rand(2, 3, 6, width), {"disparity": 20 * torch.rand(6, width), "boxes": [[1]]})
        for width in (8, 8, 10)
    ]
    tags, groups = {"weather": ["rain", "sun", "sun"]}, ["a", "b", "c"]
    split = Split(["1.10", "b/1", "ü"], samples.__getitem__, tags=tags, groups=groups)
    entry = {"use": Dataset("disparity", split), "label": "drives"}
    rows = project.run(datasets=[entry], models=[Network()], attacks=[SAVED | {"views": "left"}])
    [directory] = Path("out/adversarial-inputs").glob("drives/*/none/seed0/*")
    loaded = harness.load_saved_inputs(directory).test
    assert (loaded.ids, loaded.tags, loaded.groups) == (split.ids, tags, groups)
    assert loaded.read(2).inputs[1].equal(samples[2].inputs[1])
    saved = project.run(datasets=[{"use": "saved-inputs", "path": directory}], models=[Network()])
    assert get_value(saved, "epe") == get_value(rows, "epe", attack="pgd")
    assert get_value(saved, "epe") > get_value(rows, "epe", attack="none")


def test_a_ground_truth_that_needs_a_pickle_is_rejected_before_the_run(project):
    split = Split(
        ["0"],
        lambda _: Sample(torch.rand(2, 3, 6, 8), {"disparity": torch.ones(6, 8), "source": Path()}),
    )
    model = torch.nn.Sequential()
    model.forward = lambda left, right: left[:, 0]
    with pytest.raises(BadInput, match=r"cannot store the \w*Path in 'labels.source'"):
        project.run(datasets=[Dataset("disparity", split)], models=[model], attacks=[SAVED])


ARRAYS = arrays(st.sampled_from(["f4", "f8", "i8", "?"]), array_shapes(min_dims=1, min_side=0))
LEAVES = st.none() | st.integers(-9, 9) | st.floats() | st.text(max_size=2)
LEAVES |= ARRAYS | ARRAYS.map(torch.tensor)
KEYS = st.sampled_from(["a", "a.b", "a_b", "b", "a#0"])
TRUTHS = st.recursive(
    LEAVES, lambda v: st.lists(v) | st.tuples(v, v) | st.dictionaries(KEYS, v), max_leaves=5
)


@given(st.lists(TRUTHS, min_size=1, max_size=3))
def test_any_ground_truth_round_trips(tmp_path_factory, truths):
    samples = [Sample(torch.rand(1, 2, 2), truth) for truth in truths]
    split = Split(list(map(str, range(len(samples)))), samples.__getitem__)
    arguments = Dataset("task", split), select_subset(split, ""), range(len(samples)), samples
    directory = tmp_path_factory.mktemp("saved")
    (directory / "000000.npz").write_bytes(encode_archive(*arguments, "cell"))
    loaded = list(map(harness.load_saved_inputs(directory).test.read, range(len(samples))))
    assert compute_digest(loaded) == compute_digest(samples)
    assert [type(sample.truth) for sample in loaded] == list(map(type, truths))
