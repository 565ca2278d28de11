"""Which files the readers assign to each split, and which datasets have a gallery by default."""

import json
import pickle
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness import BadInput
from harness_classification.datasets.arrays import digits
from harness_classification.datasets.cifar import cifar10
from harness_classification.datasets.image_folder import image_folder, imagenet
from harness_classification.datasets.parquet import parquet
from harness_stereo.data.kitti import kitti2015
from harness_stereo.data.kitti_object import kitti_object
from harness_stereo.data.middlebury import eth3d, middlebury
from harness_stereo.data.scene_flow import scene_flow
from harness_stereo.data.stereo_folder import stereo_folder
from harness_stereo.data.synthetic_street import street
from support.image_files import IMAGES, write_parquet
from support.stereo import DISPARITY, VIEW, save_image, save_pfm, write_kitti

# The stems of the test files, the train files, and files that belong to neither split.
LAYOUTS = [
    ("test-00000-of-00002 test-00001-of-00002", "train-00000-of-00001", "validation-0"),
    ("data/test-00000-of-00001-9f2c", "data/train-00000-of-00001-77ab", ""),
    ("en/test/0000 en/test/0001", "en/train/0000", "en/validation/0000"),
    ("en/partial-test/0000", "en/partial-train/0000", ""),
    ("Test/data-00000-of-00001", "Train/data-00000-of-00001", ""),
    ("test/test-0", "train/train-0", ""),
    ("test/test-0", "test/train-0", ""),
    ("train/test-0", "train/train-0", ""),
    ("test-a test-b", "train-a train-b", ""),
    ("test_0 test_1", "train_0", ""),
    ("mnist-test", "mnist-train", ""),
    ("testset", "trainset", ""),
    ("val-0", "training-0", "values"),
    ("test-0", "train-0", "test_hard-00000-of-00001 train_extra-00000-of-00001"),
    ("test-0", "train-0", "other/test-0 other/train-0 .cache/test-0"),
    ("test/0000", "", "validation-0"),
    ("a/test-0", "", "b/train-0"),
    ("0000 0001", "", ""),
    ("part-00000-9f2c.snappy part-00001-9f2c.snappy", "", ""),
]


def write_shards(root, stems):
    return [write_parquet(root / f"{stem}.parquet", slice(1)) for stem in stems.split()]


@pytest.mark.parametrize(("test_stems", "train_stems", "unused_stems"), LAYOUTS)
@pytest.mark.parametrize("root_name", ["test", "train"])
def test_parquet_splits_depend_only_on_names_below_path(
    tmp_path, root_name, test_stems, train_stems, unused_stems
):
    root = tmp_path / root_name
    expected_test, expected_train = write_shards(root, test_stems), write_shards(root, train_stems)
    write_shards(root, unused_stems)
    dataset = parquet(path=root)
    assert dataset.test.files == expected_test
    assert (dataset.train().files if dataset.train else []) == expected_train


@given(
    st.lists(st.sampled_from(["test", "train", "val", "en"]), min_size=1, max_size=3),
    st.sampled_from(["{split}-0000{index}-of-00002", "{split}/000{index}", "{split}_{index}"]),
    st.integers(0, 3),
)
def test_parquet_never_mixes_splits_for_any_directory_names(parts, pattern, depth):
    with tempfile.TemporaryDirectory() as temporary_directory:
        config = Path(temporary_directory, *parts)
        expected_test, expected_train = (
            write_shards(config, " ".join(pattern.format(split=split, index=n) for n in (0, 1)))
            for split in ("test", "train")
        )
        dataset = parquet(path=Path(temporary_directory, *parts[:depth]))
        assert (dataset.test.files, dataset.train().files) == (expected_test, expected_train)


@pytest.mark.parametrize(
    ("stems", "message"),
    [
        ("en/test-0 fr/test-0", "configs: 'en', 'fr'; set 'path' to one"),
        ("en/test/0 fr/validation/0", "configs: 'en', 'fr'; set 'path' to one"),
        ("en/test-0 test/test-0", "configs: '.', 'en'; set 'path' to one"),
        ("test-0 test/0", "several directories: '.', 'test'; set 'path' to one"),
        ("test_easy test_hard", "'test_easy', 'test_hard'; select one with the 'split' option"),
        ("test-00000-of-00001 test-00000-of-00002", "several exports"),
        ("test-00000-of-00001-9f2c test-00000-of-00001-77ab", "several exports"),
        ("train-0", "its splits are 'train'; select one with 'split'"),
        ("mnist-train", "its splits are 'mnist-train'"),
        ("pretraining", "its splits are 'pretraining'"),
        ("cats dogs", "its splits are 'cats', 'dogs'; select one with 'split'"),
        ("", "it has no .parquet files"),
    ],
)
def test_an_ambiguous_parquet_layout_is_rejected_with_the_choices(tmp_path, stems, message):
    (root := tmp_path / "test").mkdir()
    write_shards(root, stems)
    with pytest.raises(BadInput, match=message):
        parquet(path=root)


def test_parquet_options_select_the_splits(tmp_path):
    files = write_shards(tmp_path, "ood/0 test_1 test_2 train_large train_small")
    assert parquet(path=tmp_path, split="ood").test.files == files[:1]
    dataset = parquet(path=tmp_path, split="test_2")
    assert dataset.test.files == [files[2]]
    with pytest.raises(BadInput, match=r"'train_large', 'train_small'; .* 'train_split' option"):
        dataset.train()
    assert parquet(path=tmp_path, train_split="train_small").train().files == [files[4]]
    with pytest.raises(BadInput, match="has no split 'trian'; its splits are"):
        parquet(path=tmp_path, train_split="trian").train()


def test_cifar_selects_parquet_files_like_parquet(tmp_path):
    root = tmp_path / "test"
    test_file, train_file = write_shards(root, "test-0 train-0")
    dataset = cifar10(root=root)
    assert (dataset.test.files, dataset.train().files) == ([test_file], [train_file])
    write_shards(tmp_path, "other/test-0")
    with pytest.raises(BadInput, match=r"several configs: .*'other'; set 'root' to one"):
        cifar10(root=tmp_path)


def write_images(root, directories):
    for directory in directories.split():
        save_image(root / directory / "0.png", VIEW)
    return root


def test_image_folder_recognizes_synonyms_of_the_split_names(tmp_path):
    root = write_images(tmp_path / "test", "training/cat testing/cat")
    dataset = image_folder(root=root)
    assert dataset.classes == ["cat"]
    assert dataset.test.files == [root / "testing/cat/0.png"]
    assert dataset.train().files == [root / "training/cat/0.png"]


def test_image_folder_accepts_classes_named_like_splits(tmp_path):
    dataset = image_folder(root=write_images(tmp_path, "test_tube/a train vehicle/train"))
    assert dataset.classes == ["test_tube", "train", "vehicle"]


@pytest.mark.parametrize(
    ("directories", "message"),
    [
        ("a/train/cat a/test/cat b/train/cat b/val/cat", "'a', 'b'; set 'root' to one"),
        ("val/cat validation/cat", "several validation splits: 'val', 'validation'"),
    ],
)
def test_an_ambiguous_image_folder_is_rejected_with_the_choices(tmp_path, directories, message):
    with pytest.raises(BadInput, match=message):
        image_folder(root=write_images(tmp_path, directories))


def test_stereo_folder_rejects_directories_that_differ_in_case(tmp_path):
    if len(list(write_images(tmp_path, "left Left").iterdir())) == 1:
        pytest.skip("the file system ignores case")
    with pytest.raises(BadInput, match="differ only in case"):
        stereo_folder(root=tmp_path)


def write_scene(directory):
    for name in ("im0.png", "im1.png"):
        save_image(directory / "scene" / name, VIEW)
    save_pfm(directory / "scene/disp0GT.pfm", DISPARITY, "<")
    return directory


def test_eth3d_reads_ground_truth_beside_root_only_if_the_scenes_have_none(tmp_path):
    root = write_scene(tmp_path / "scenes")
    save_pfm(tmp_path / "two_view_training_gt/scene/disp0GT.pfm", 2 * DISPARITY, "<")
    assert np.array_equal(eth3d(root=root).test.read(0).truth["disparity"], DISPARITY)
    (root / "scene/disp0GT.pfm").unlink()
    assert np.array_equal(eth3d(root=root).test.read(0).truth["disparity"], 2 * DISPARITY)


def test_no_dataset_read_from_a_users_directory_is_public(tmp_path):
    write_shards(tmp_path / "hub", "test-0")
    batch = {"data": IMAGES[:1].reshape(1, -1), "labels": [0]}
    (tmp_path / "test_batch").write_bytes(pickle.dumps(batch))
    write_images(tmp_path / "flow", "frames_finalpass/a/left frames_finalpass/a/right")
    save_pfm(tmp_path / "flow/disparity/a/left/0.pfm", DISPARITY, "<")
    objects = write_images(tmp_path / "objects", "image_2 image_3")
    for name in ("calib", "label_2"):
        (objects / name).mkdir()
        (objects / name / "0.txt").touch()
    roots = [
        (cifar10, tmp_path),
        (cifar10, tmp_path / "hub"),
        (imagenet, write_images(tmp_path / "imagenet", "n01443537")),
        (kitti2015, write_kitti(tmp_path / "kitti")),
        (kitti_object, objects),
        (middlebury, write_scene(tmp_path / "scenes")),
        (eth3d, tmp_path / "scenes"),
        (scene_flow, tmp_path / "flow"),
    ]
    assert [reader.__name__ for reader, root in roots if reader(root=root).is_public] == []


def test_downloaded_bundled_and_rendered_datasets_are_public(tmp_path, monkeypatch):
    [file] = write_shards(tmp_path, "test-0")
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_, **__: file)
    assert cifar10().is_public and digits().is_public and street().is_public


@pytest.mark.parametrize("options", [{}, {"pictures": True}])
def test_images_in_kittis_layout_are_embedded_only_on_request(project, options):
    project.write("flat.py", "import torch\nclass Flat(torch.nn.Module):\n"
                  "    def forward(self, left, right): return 30 * left[:, 0] + right[:, 0]"
    )  # fmt: skip
    project.run(
        datasets=[{"use": "kitti2015", "root": write_kitti(project.directory / "kitti")} | options],
        models=["flat.py:Flat"],
        attacks=[{"use": "fgsm", "eps": "2/255"}],
    )
    png_signature = "iVBORw0"  # in base 64
    assert (png_signature in (project.output_directory / "index.html").read_text()) == bool(options)


@pytest.mark.parametrize(
    ("entry", "is_embedded"),
    [
        ({"use": "kitti2015", "root": "drive"}, False),
        ({"use": "mine.py:load_drive"}, False),
        ({"use": "kitti2015", "root": "drive", "pictures": True}, True),
        ({"use": "cifar10"}, True),
    ],
)
def test_a_report_on_a_0_2_0_store_applies_the_current_default(project, entry, is_embedded):
    datasets = [{"use": "arrays", "path": "data.npz", "pictures": True}]
    project.run(datasets=datasets, attacks=[{"use": "fgsm", "eps": 0.1}])
    path = project.output_directory / "store/manifest.json"
    manifest = json.loads(path.read_text())
    del manifest["subjects"][0]["is_public"]
    manifest["entries"]["dataset"]["arrays"]["written"] = entry
    path.write_text(json.dumps(manifest))
    assert project.run_cli("report", project.output_directory).exit_code == 0
    assert ("iVBORw0" in (project.output_directory / "index.html").read_text()) == is_embedded
