import pickle
import selectors
import shutil
import socket

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from harness import BadInput
from harness.data.conversion import to_dataset
from harness.data.subset import select_subset
from harness_classification.datasets.arrays import arrays, digits
from harness_classification.datasets.cifar import cifar10, cifar100
from harness_classification.datasets.image_folder import image_folder, imagenet
from harness_classification.datasets.labels import create_split
from harness_classification.datasets.parquet import parquet
from harness_classification.datasets.preprocessing import ImageDecoder
from support.image_files import IMAGES, LABELS, encode_png, write_parquet


def assert_samples_equal(split, images=IMAGES, labels=LABELS):
    assert len(split.ids) == len(labels)
    for index in [*range(len(labels)), 3, len(labels) - 1, 0]:
        pixels, label = split.read(index)
        np.testing.assert_array_equal(pixels, images[index].transpose(2, 0, 1))
        assert label == labels[index]


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    "layout", [np.asarray, np.asfortranarray, lambda x: x.transpose(0, 3, 1, 2)]
)
def test_arrays_in_any_layout(tmp_path, save, layout):
    save(tmp_path / "a.npz", images=layout(IMAGES), labels=LABELS[:, None].astype(float))
    assert_samples_equal(arrays(path=tmp_path / "a.npz").test)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"images": np.full((40, 4, 4, 3), 200.0)},
            r"sample 0: pixels must be .* span \[200, 200\]",
        ),
        ({"images": np.full((40, 4, 4, 3), np.nan)}, "span"),
        ({"images": np.zeros((39, 4, 4, 3), np.uint8)}, "to match the labels"),
        ({"labels": np.full(40, -1)}, "label -1 of sample 0 is out of range"),
        ({"labels": np.arange(40)}, "label 39 is out of range for a model with 3 outputs"),
        ({"labels": np.eye(40)}, "one integer per image"),
        ({"labels": np.array([{}] * 40)}, "not a numeric .npz"),
    ],
)
def test_invalid_arrays_are_reported(project, changes, message):
    project.save_data(**changes)
    with pytest.raises(BadInput, match=message):
        project.run()


def test_missing_and_truncated_files_are_reported(project):
    table = write_parquet(project.directory / "t.parquet")
    for use, path in (("arrays", project.directory / "data.npz"), ("parquet", table)):
        path.write_bytes(path.read_bytes()[:500])
        with pytest.raises(BadInput, match=f"{path.name} is truncated"):
            project.run(datasets=[{"use": use, "path": path}])
        with pytest.raises(BadInput, match=r"no such file.*missing"):
            project.run(datasets=[{"use": use, "path": "missing"}])


def test_parquet_shards_and_splits(tmp_path):
    write_parquet(tmp_path / "data" / "test-00000.parquet", slice(120))
    write_parquet(tmp_path / "data" / "test-00001.parquet", slice(120, None))
    write_parquet(tmp_path / "data" / "train-00000.parquet", slice(5))
    dataset = parquet(path=tmp_path)
    assert_samples_equal(dataset.test)
    assert_samples_equal(dataset.train(), labels=LABELS[:5])


def test_parquet_with_named_labels(tmp_path):
    dataset = parquet(
        path=write_parquet(tmp_path / "a.parquet", labels=np.array(["dog", "cat"] * 75))
    )
    assert dataset.classes == ["cat", "dog"]
    assert_samples_equal(dataset.test, labels=[1, 0] * 75)


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize(
    ("load", "path", "key"),
    [
        (cifar10, "cifar-10-batches-py/test_batch", "labels"),
        (cifar100, "cifar-100-python/test", "fine_labels"),
    ],
)
def test_cifar_in_torchvisions_layout(tmp_path, load, path, key, protocol, order):
    (tmp_path / path).parent.mkdir()
    pixels = np.asarray(IMAGES.transpose(0, 3, 1, 2).reshape(150, -1), order=order)
    batch = {"data": pixels, key: LABELS.tolist()}
    (tmp_path / path).write_bytes(pickle.dumps(batch, protocol))
    assert_samples_equal(load(root=tmp_path).test)


def test_a_cifar_batch_cannot_run_code(tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    (tmp_path / "test_batch").write_bytes(pickle.dumps(Touch()))
    with pytest.raises(BadInput, match="not a CIFAR batch"):
        cifar10(root=tmp_path)
    assert not (tmp_path / "touched").exists()


def test_cifar_downloads_only_the_split_that_is_used(tmp_path, monkeypatch):
    requests = []

    def download(repository, name, **options):
        requests.append((repository, name))
        return write_parquet(tmp_path / name, label="fine_label")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert_samples_equal(cifar100().test)
    assert requests == [("uoft-cs/cifar100", "cifar100/test-00000-of-00001.parquet")]
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_, **__: 1 / 0)
    with pytest.raises(BadInput, match=r"could not download.*root"):
        cifar10()


def test_a_download_uses_a_timeout_that_the_selector_accepts(tmp_path, monkeypatch):
    from huggingface_hub import constants

    def download(repository, name, **options):
        reader, writer = socket.socketpair()
        with reader, writer, selectors.DefaultSelector() as selector:
            selector.register(writer, selectors.EVENT_WRITE)
            selector.select(constants.HF_HUB_ETAG_TIMEOUT)
        return write_parquet(tmp_path / name)

    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert len(cifar10().test.ids) == len(LABELS)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_seen_in_training_does_not_depend_on_the_dtype(project, dtype):
    project.save_data("train.npz", images=(project.images / 255).astype(dtype))
    datasets = [{"use": "arrays", "path": "data.npz", "train_path": "train.npz"}]
    rows = project.run(datasets=datasets, defenses=["standard"], train={"epochs": 1})
    assert rows["flags"].tolist() == ["seen-in-training"]


def test_image_folder_handles_mixed_formats_nesting_and_hidden_files(tmp_path):
    gray = IMAGES[0, :, :, 0]
    files = {
        "Val/chât noir/a.PNG": encode_png(IMAGES[0]),
        "Val/chât noir/deeper/b.png": encode_png(
            np.dstack([IMAGES[1], np.full((32, 32), 255, np.uint8)])
        ),
        "Val/dog/c.png": encode_png(gray),
        "Val/dog/d.png": encode_png(gray.astype(np.uint16) * 257),
        "Val/dog/._c.png": b"resource fork",
        "Val/dog/Thumbs.db": b"",
        "Val/.ipynb_checkpoints/e.png": encode_png(gray),
        "train/ant/f.png": encode_png(gray),
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content)
    dataset = image_folder(root=tmp_path)
    assert dataset.classes == ["ant", "chât noir", "dog"]
    assert_samples_equal(dataset.test, [*IMAGES[:2], *[np.dstack([gray] * 3)] * 2], [1, 1, 2, 2])
    (tmp_path / "Val/dog/c.png").write_bytes(encode_png(gray)[:200])
    with pytest.raises(BadInput, match=r"c\.png is truncated"):
        dataset.test.read(2)


def test_imagenet_labels_are_correct_for_a_subset(tmp_path):
    for name in ("n15075141", "n01443537"):  # toilet tissue and goldfish
        (tmp_path / name).mkdir()
        (tmp_path / name / "a.png").write_bytes(encode_png(IMAGES[0]))
    test = imagenet(root=tmp_path).test
    assert [test.read(index).truth for index in (0, 1)] == [1, 999]
    shutil.move(tmp_path / "n15075141", tmp_path / "cats")
    with pytest.raises(BadInput, match="cats is not one of the 1000 classes"):
        imagenet(root=tmp_path)


@given(st.integers(20, 90), st.integers(20, 90), st.integers(16, 40))
def test_resize_and_crop_match_torchvision(width, height, resize):
    from torchvision import transforms

    image = Image.fromarray(IMAGES[0]).resize((width, height))
    expected = transforms.CenterCrop(15)(transforms.Resize(resize, Image.BICUBIC)(image))
    actual = ImageDecoder(resize, 15).decode(encode_png(np.asarray(image)), "")
    np.testing.assert_array_equal(actual, np.asarray(expected).transpose(2, 0, 1))


def test_limit_is_stratified_on_a_dataset_sorted_by_class():
    def select_labels(labels, limit):
        split = create_split(None, labels, list("abcdefghij"), ())
        return labels[select_subset(split, "", limit).indices]

    assert np.bincount(select_labels(np.sort(LABELS), 20)).tolist() == [2] * 10
    assert np.bincount(select_labels(np.repeat([0, 1], [90, 10]), 20)).tolist() == [18, 2]
    assert select_labels(LABELS[::-1], 3).tolist() == [9, 8, 7]


def test_sample_selects_a_seeded_random_subset():
    subsets = [select_subset(digits().test, "", sample=50, seed=seed).indices for seed in (0, 0, 1)]
    assert subsets[0] == subsets[1] != subsets[2]
    assert len(set(subsets[0])) == 50


def test_tensors_and_torch_datasets_are_datasets(project):
    pair = project.inputs, torch.from_numpy(project.labels)
    entries = [
        {"use": lambda: pair, "task": "classification", "label": "pair"},
        {"use": torch.utils.data.TensorDataset(*pair), "task": "classification"},
    ]
    assert project.run(datasets=entries)["value"].tolist() == [0.9, 0.9]


@pytest.mark.parametrize("form", ["arrays", "tensors", "torchvision"])
def test_limit_is_stratified_on_user_data_sorted_by_class(project, form):
    by_class = np.argsort(project.labels, kind="stable")
    images, labels = project.inputs[by_class], torch.from_numpy(project.labels[by_class])
    dataset = torch.utils.data.TensorDataset(images, labels)
    dataset.targets = labels.tolist()
    sources = {"arrays": (images.numpy(), labels.numpy()), "tensors": (images, labels)}
    subset = select_subset(
        to_dataset(sources.get(form, dataset), "classification").test, "", limit=3
    )
    assert sorted(int(subset.read(n).truth) for n in range(3)) == [0, 1, 2]
