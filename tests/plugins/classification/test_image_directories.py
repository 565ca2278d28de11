import gzip
import json
import struct

import numpy as np
import pytest
import torchvision
from PIL import Image

from harness import BadInput
from harness_classification.datasets.arrays import arrays
from harness_classification.datasets.class_names import read_class_names
from harness_classification.datasets.image_folder import image_folder, imagenet
from harness_classification.datasets.mnist import mnist
from support.helpers import get_value
from support.image_files import IMAGES, LABELS, encode_png, write_parquet

PNG = encode_png(IMAGES[0, :2, :2])


def write_files(root, names, content=PNG):
    for name in names.split():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
    return root


def get_labels(split):
    return {name: split.read(index).truth for index, name in enumerate(split.ids)}


def test_numeric_class_names_are_ordered_by_value_or_as_torchvision_does(tmp_path):
    write_files(tmp_path, " ".join(f"{label}/a.png" for label in range(12)))
    assert get_labels(image_folder(root=tmp_path).test) == {f"{n}/a.png": n for n in range(12)}
    expected = torchvision.datasets.ImageFolder(tmp_path).classes
    assert image_folder(root=tmp_path, class_order="text").classes == expected


def test_numbered_directories_may_cover_some_classes(tmp_path):
    expected = {"03/a.png": 3, "7/a.png": 7}
    write_files(tmp_path, " ".join(expected))
    for dataset in (image_folder(root=tmp_path, classes=10), imagenet(root=tmp_path, crop=2)):
        assert get_labels(dataset.test) == expected


@pytest.mark.parametrize(
    ("test", "train", "options"),
    [
        ("Testing", "Training", {}),
        ("seg_test/seg_test", "seg_train/seg_train", {}),
        ("val2017", "train2017", {}),
        ("holdout", "train", {}),
        ("night", "day", {"split": "night", "train_split": "day"}),
    ],
)
def test_splits_under_other_names(tmp_path, test, train, options):
    write_files(tmp_path, f"{test}/cat/a.png {test}/dog/a.png {train}/dog/b.png unlabeled/c.png")
    dataset = image_folder(root=tmp_path, **options)
    assert get_labels(dataset.test) == {"cat/a.png": 0, "dog/a.png": 1}
    assert get_labels(dataset.train()) == {"dog/b.png": 1}


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("day/cat/a.png day/dog/a.png night/cat/a.png night/dog/a.png", "select a directory"),
        ("train/cat/a.png val/images/a.png", "set 'labels'"),
        ("train/a.png val/a.png", "set 'labels'"),
        ("a.png", "set 'labels'"),
        ("cat/a.png b.png", "1 images outside its class directories, such as b.png"),
    ],
)
def test_layouts_that_would_give_wrong_labels_are_rejected(tmp_path, names, message):
    with pytest.raises(BadInput, match=message):
        image_folder(root=write_files(tmp_path, names))


@pytest.mark.parametrize(
    "text",
    [
        "ImageId,PredictionString\nb,n15075141 1 2 3 4\na,n01443537 1 2 3 4 n01443537 5 6 7 8",
        "b.JPEG\tn15075141\t0\t0\t9\t9\na.JPEG\tn01443537\t0\t0\t9\t9\n",
        "\ufefffile;width;label\r\nval\\images\\a.JPEG;2;1\r\nval\\images\\b.JPEG;2;999\r\n\r\n",
        "a.JPEG 1 \nb.JPEG 999",
        "label,file\n1,a.JPEG\n999,b.JPEG",
        "n01443537\nn15075141\n",
    ],
)
def test_unsorted_validation_set_is_labeled_by_a_file(tmp_path, text):
    write_files(tmp_path, "val/images/a.JPEG val/images/b.JPEG train/n01443537/c.JPEG")
    (labels := tmp_path / "val/labels.txt").write_text(text)
    dataset = imagenet(root=tmp_path, labels=labels, resize=None, crop=None)
    assert get_labels(dataset.test) == {"images/a.JPEG": 1, "images/b.JPEG": 999}
    assert labels in dataset.test.files and not dataset.remark


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("2.png cat", "no label for 1 images, such as 10.png"),
        ("2.png cat\n10.png cat\n3.png cat", "'3.png' matches 0 images"),
        ("2.png cat\n10.png cat\n2.png dog", "two different labels"),
        ("cat\ndog", "order is ambiguous"),
    ],
)
def test_inconsistent_label_files_are_rejected(tmp_path, text, message):
    (labels := write_files(tmp_path, "2.png 10.png") / "labels.txt").write_text(text)
    with pytest.raises(BadInput, match=message):
        image_folder(root=tmp_path, labels=labels)


def test_every_file_is_read_reported_or_rejected(tmp_path):
    write_files(tmp_path, "images/cat/no_suffix elsewhere/a.png")
    directory = tmp_path / "images/cat"
    for suffix in ("jfif", "jp2", "tga", "pcx", "qoi", "avif", "dib"):
        Image.new("RGB", (2, 2), "white").save(directory / f"a.{suffix}")
    (directory / "linked").symlink_to(tmp_path / "elsewhere")
    dataset = image_folder(root=write_files(tmp_path, "images/cat/a.xml", b"<a/>") / "images")
    assert len(get_labels(dataset.test)) == 9
    assert dataset.remark == "non-image files skipped: 1, such as a.xml"
    Image.new("RGB", (2, 2)).save(directory / "a.eps")
    with pytest.raises(BadInput, match="PostScript program"):
        get_labels(image_folder(root=directory.parent).test)
    with pytest.raises(BadInput, match=r"b\.heic is not an image that Pillow reads"):
        image_folder(root=write_files(directory, "b.heic", b"unknown").parent)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "\ufeffsea lion\r\n1.10 \r\n\r\n"),
        ("a.json", json.dumps(["sea lion", "1.10"])),
        ("a.json", json.dumps({"1": "1.10", "0": ["sea", "lion"]})),
        ("a.json", json.dumps({"1.10": 1, "sea lion": 0})),
    ],
)
def test_class_files(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert read_class_names(tmp_path / name) == ["sea lion", "1.10"]


def test_classes_in_a_grid_are_a_count_numbers_or_a_file(project):
    project.write("classes.txt", "cat\ndog\nant\n")
    entry = {"use": "arrays", "path": "data.npz"}
    forms = enumerate([3, [0, 1, 2], "classes.txt"])
    rows = project.run(datasets=[entry | {"classes": value, "label": n} for n, value in forms])
    assert rows["value"].tolist() == [0.9] * 3


def test_mnist_in_each_format_equals_torchvisions(tmp_path):
    images, labels = IMAGES[:20, :28, :28, 0], LABELS[:20].astype(np.uint8)
    for prefix in ("train", "t10k"):
        for name, values in (("images-idx3", images), ("labels-idx1", labels)):
            header = struct.pack(f">{1 + values.ndim}I", 0x800 + values.ndim, *values.shape)
            content = header + values.tobytes()
            write_files(tmp_path, f"MNIST/raw/{prefix}-{name}-ubyte", content)
            write_files(tmp_path, f"zipped/{prefix}-{name}-ubyte.gz", gzip.compress(content))
    np.savez(tmp_path / "keras.npz", x_test=images, y_test=labels, x_train=images, y_train=labels)
    expected = torchvision.datasets.MNIST(tmp_path, train=False)
    for root in (tmp_path, tmp_path / "zipped", tmp_path / "keras.npz"):
        for split in ((dataset := mnist(root=root)).test, dataset.train()):
            inputs, truth = zip(*map(split.read, range(20)), strict=True)
            assert np.array_equal(inputs, expected.data[:, None])
            assert list(truth) == expected.targets.tolist()
    assert arrays(path=tmp_path / "keras.npz").train
    (tmp_path / "MNIST/raw/t10k-labels-idx1-ubyte").write_bytes(content[:-1])
    with pytest.raises(BadInput, match="idx1-ubyte is truncated"):
        mnist(root=tmp_path)


def test_mnist_downloads_the_hubs_parquet_file(tmp_path, monkeypatch):
    file = write_parquet(tmp_path / "test-0.parquet", slice(3))
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_, **__: file)
    for dataset in (mnist(), mnist(root=tmp_path)):
        assert dataset.test.read(2).inputs.shape == (1, 32, 32) and dataset.test.read(2).truth == 2


def test_mnist_reproduces_a_published_accuracy(project, data_directory):
    dataset = {"use": "mnist", "root": data_directory / "mnist_test.npz", "limit": 1000}
    model = {"use": "small-cnn", "weights": data_directory / "weights/mnist_wong2020.safetensors"}
    assert get_value(project.run(datasets=[dataset], models=[model])) == 0.983
