"""Scenes that a published checkpoint was trained on get the flag `seen-in-training`."""

import shutil
import tarfile

import pytest
import torch

from harness_stereo.data.kitti import kitti2012, kitti2015
from harness_stereo.data.kitti_object import kitti_object
from harness_stereo.data.scene_flow import scene_flow
from harness_stereo.training_data import find_training_scenes
from support.stereo import write_kitti

MODEL_SOURCE = """
import torch
class Constant(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.value = torch.nn.Parameter(torch.zeros(()))
    def forward(self, left, right):
        return self.value + 0 * left[:, 0]
def load(name: str):
    model = Constant()
    model.load_state_dict(torch.load(name))
    return model
"""


def touch_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root / names[0]


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    root = write_kitti(tmp_path_factory.mktemp("datasets"), 14)
    directories = "colored_0", "colored_1", "disp_occ"
    touch_files(root, *(f"training/{name}/000000_10.png" for name in directories))
    for sequence in ("things/%s/TEST/A/0", "things/%s/TRAIN/A/0", "monkaa/%s/rain"):
        views = (f"{sequence % 'frames_finalpass'}/{view}/0.png" for view in ("left", "right"))
        touch_files(root, *views, f"{sequence % 'disparity'}/left/0.pfm")
    return [load(root=root) for load in (kitti2015, kitti2012, scene_flow)]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("aanet_kitti12-e20bb24d.pth", [14, 1, 2]),
        ("aanet+_kitti15-2075aea1 (1).safetensors", [14, 1, 2]),
        ("aanet_sceneflow-5aa5a24e.pth", [0, 0, 2]),
        ("pretrained_model_KITTI2015.tar", [14, 0, 2]),
        ("pretrained_model_KITTI2012.tar", [0, 1, 2]),
        ("kitti2015_ck/checkpoint.tar", [13, 0, 2]),
        ("raft_large_C_T_SKHT_V2-ff5fadd5.pth", [14, 0, 1]),
        ("raft_small_C_T_V2-01064c6d.pth", [0, 0, 1]),
        ("mine/checkpoint.tar", [0, 0, 0]),
    ],
)
def test_checkpoint_is_recognized_by_name(tmp_path, datasets, name, expected):
    (link := tmp_path / "link.pt").symlink_to(path := touch_files(tmp_path, name))
    for file in (path, link):
        assert [len(find_training_scenes(file, dataset)) for dataset in datasets] == expected


def test_content_overrides_the_name(tmp_path, datasets, data_directory):
    path = touch_files(tmp_path, "kitti2015_ck/checkpoint.tar")
    shutil.copyfile(data_directory / "weights/anynet_kitti2012.tar", path)
    assert [len(find_training_scenes(path, dataset)) for dataset in datasets] == [0, 1, 2]


def test_validation_scenes_of_anynet_are_read_beside_it(tmp_path, datasets):
    path, names = touch_files(tmp_path, "kitti2015_ck/checkpoint.tar"), set(datasets[0].test.ids)
    path.with_name("split.txt").write_text("\n".join(map(str, [0, 13, *range(50, 88)])))
    assert names - find_training_scenes(path, datasets[0]) == {"000000", "000013"}
    path.with_name("split.txt").write_text("1 2 3")
    assert names - find_training_scenes(path, datasets[0]) == {"000013"}


def test_stereo_rcnn_saw_only_the_standard_train_split(tmp_path, data_directory):
    path, root = touch_files(tmp_path, "stereo_rcnn_12_6477.pth"), tmp_path / "kitti"
    (root / "ImageSets").mkdir(parents=True)
    (root / "training").symlink_to(data_directory / "kitti_object/training")
    names = set(kitti_object(root=root).test.ids)
    assert find_training_scenes(path, kitti_object(root=root)) == names
    with tarfile.open(data_directory / "kitti_ap_val.tar.xz") as archive:
        texts = {n: archive.extractfile(f"kitti_ap_val/{n}.txt").read() for n in ("train", "val")}
    expected = names & set(texts["train"].decode().split())
    assert 0 < len(expected) < len(names)
    for name, text in texts.items():
        (list_path := root / f"ImageSets/{name}.txt").write_bytes(text)
        assert find_training_scenes(path, kitti_object(root=root)) == expected
        list_path.write_text("\n".join(names))
    assert find_training_scenes(path, kitti_object(root=root)) == names


def test_flag_follows_the_file_that_a_model_is_built_from(project):
    write_kitti(project.directory / "kitti")
    project.write("stereo.py", MODEL_SOURCE)
    names = "pretrained_model_KITTI2015.tar", "pretrained_model_KITTI2012.tar"
    for name in names:
        torch.save({"value": torch.tensor(9.0)}, name)
    models = [
        {"use": "stereo.py:Constant", "weights": list(names)},
        {"use": "stereo.py:load", "name": list(names)},
    ]
    datasets = [{"use": "kitti2015", "root": "kitti", "label": "mine"}]
    rows = project.run(datasets=datasets, models=models, metrics=["epe"])
    assert rows["flags"].tolist() == ["seen-in-training", ""] * 2
