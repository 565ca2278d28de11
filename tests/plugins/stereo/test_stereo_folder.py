"""The `stereo-folder` dataset: drives, tags, depth maps, calibration, signs and pair lists."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from harness import BadInput
from harness_stereo.data.calibration import Camera
from harness_stereo.data.disparity_io import MapEncoding, read_disparity
from harness_stereo.data.stereo_folder import stereo_folder
from support.helpers import get_value
from support.stereo import CALIBRATION, DISPARITY, VIEW, save_image, save_pfm

NAMES = ["city/0001", "city/0002", "road/0001", "road/0002"]
SIGNED = np.tile(np.float32([-4, -2, 0, np.inf, 6, 8, 10, 12]), (6, 1))


class ConstantDisparity(nn.Module):
    def forward(self, left, right):
        return 10 + 0 * left[:, 0]


def write_scenes(root, names=NAMES, values=DISPARITY, role="disparity", pattern="{0}/{role}/{2}"):
    for name in names:
        parts = name.rpartition("/")
        for view in ("left", "right"):
            save_image(root / f"./{pattern.format(*parts, role=view)}.png", VIEW)
        path = root / f"./{pattern.format(*parts, role=role)}"
        if values.dtype == np.uint16:
            save_image(path.with_suffix(".png"), values)
        else:
            save_pfm(path.with_suffix(".pfm"), values, "<")
    return root


@pytest.mark.parametrize("pattern", ["{0}/{role}/{2}", "{role}/{0}/{2}"])
def test_drives_are_groups_tags_and_scene_list_items(tmp_path, pattern):
    split = stereo_folder(root=write_scenes(tmp_path, pattern=pattern)).test
    assert split.ids == NAMES
    assert split.groups == split.tags["drive"] == ["city", "city", "road", "road"]
    assert np.array_equal(split.read(3).truth["disparity"], DISPARITY)
    dataset = stereo_folder(root=tmp_path, test_scenes=["road", "city/2"])
    assert (dataset.test.ids, dataset.train().ids) == (NAMES[1:], NAMES[:1])


def test_linked_drives_are_read_and_cycles_are_not(tmp_path):
    root = write_scenes(tmp_path / "root", NAMES[:2])
    (root / "road").symlink_to(write_scenes(tmp_path / "other", NAMES[2:]) / "road")
    (root / "city" / "parent").symlink_to(root)
    assert stereo_folder(root=root).test.ids == NAMES


def test_incomplete_drive_is_rejected(tmp_path):
    (write_scenes(tmp_path) / "road" / "left").rename(tmp_path / "road" / "cam0")
    with pytest.raises(BadInput, match="the drive 'road' has no directory 'left'"):
        stereo_folder(root=tmp_path)


def test_train_directory_is_not_tested_by_default(tmp_path):
    write_scenes(tmp_path, ["train/a", "val/a"])
    with pytest.raises(BadInput, match=r"set 'train_scenes: \[train\]'"):
        stereo_folder(root=tmp_path)
    assert stereo_folder(root=tmp_path, train_scenes=["train"]).test.ids == ["val/a"]


@pytest.mark.parametrize(
    "text",
    [
        "scene,weather\nroad/0002,1.10\ncity,rain\nroad,sun\nother,fog\n",
        "\ufeffid ; weather;\r\n\r\ncity;rain;\r\nroad/0001.png; sun\r\nroad/2;1.10\r\n;;\r\n",
        'Drive\tFrame\tweather\ncity\t\t"rain"\nroad\t1\tsun\nroad\t2\t1.10',
    ],
)
def test_tag_file_formats(tmp_path, text):
    (write_scenes(tmp_path) / "tags.csv").write_text(text)
    assert stereo_folder(root=tmp_path).test.tags["weather"] == ["rain", "rain", "sun", "1.10"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("scene,weather\ncity,rain", "no row for 2 of 4 scenes, such as 'road/0001'"),
        ("city,rain\nroad,sun", "no row for 2 of 4 scenes, such as 'city/0001'"),
        ("scene,weather\ncity,rain\ncity,sun", "line 3: 'city' has other tags"),
        ("scene,weather\ncity,rain,night", "line 2: there are 3 columns"),
        ("scene,weather,weather", "a distinct name for each tag"),
        ("", "must start with a header"),
    ],
)
def test_invalid_tag_file_is_rejected(tmp_path, text, message):
    (write_scenes(tmp_path) / "tags.csv").write_text(text)
    with pytest.raises(BadInput, match=message):
        stereo_folder(root=tmp_path)


def test_tags_slice_the_results_and_the_drive_tag_groups_them(project):
    root = project.directory / "pairs"
    for name, value in zip("abcd", (11, 11, 13, 15), strict=True):
        write_scenes(root, [name], np.full((6, 8), value))
    project.write("pairs/tags.csv", "scene,time,drive\na,day,x\nb,day,x\nc,night,y\nd,,z")
    assert stereo_folder(root=root).test.groups == list("xxyz")
    entry = {"use": "stereo-folder", "root": "pairs", "slice_by": "time"}
    project.run(datasets=[entry], models=[ConstantDisparity()], metrics=["epe"])
    slices = pd.read_csv(project.output_directory / "slices.csv").set_index("slice")["value"]
    assert slices.to_dict() == {"day": 1, "night": 3, "unknown": 5}


def test_each_scene_has_its_most_specific_calibration(tmp_path):
    write_scenes(tmp_path, [*NAMES, "town/0001", "yard/0001"])
    texts = {
        "calib.txt": "focal_length: 700  # px\nbaseline = 0.5",
        "city/calib_cam_to_cam.txt": CALIBRATION,
        "city/calib/0002.txt": CALIBRATION.replace("P_rect_0", "P").replace(
            "-339.5242", "-55.14272"
        ),
        "calib/road.txt": "cam0=[900 0 1; 0 900 1; 0 0 1]\ndoffs=5\nbaseline=100",
        "calib/town/0001.txt": "focal_length: 10\nbaseline: 2",
    }
    for name, text in texts.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    split = stereo_folder(root=tmp_path).test
    cameras = [split.read(index).truth["camera"].tolist() for index in range(6)]
    expected = [[384.38148, 0], [100, 0], [90, 5], [90, 5], [20, 0], [350, 0]]
    np.testing.assert_allclose(cameras, expected, 1e-6)
    assert {tmp_path / name for name in texts} <= set(split.files)
    (tmp_path / "calib.txt").write_text("fx 700")
    with pytest.raises(BadInput, match=r"calib\.txt has no lines 'focal_length'"):
        stereo_folder(root=tmp_path)
    overridden = stereo_folder(root=tmp_path, focal_length=4, baseline=2).test
    assert overridden.read(0).truth["camera"].tolist() == [8, 0]
    (tmp_path / "calib.txt").unlink()
    with pytest.raises(BadInput, match="'yard/0001' has no calibration file"):
        stereo_folder(root=tmp_path)


@pytest.mark.parametrize(
    ("depth", "options"),
    [(np.float32(25), {}), (np.uint16(25_000), {"depth_scale": 1000})],
)
def test_depth_maps_give_the_disparity_and_depth_errors(project, depth, options):
    write_scenes(project.directory / "pairs", ["a"], (DISPARITY > 9) * depth, "depth")
    entry = {"use": "stereo-folder", "root": "pairs", "focal_length": 700, "baseline": 0.5}
    metrics = ["epe", "depth-error"]
    rows = project.run(datasets=[entry | options], models=[ConstantDisparity()], metrics=metrics)
    # The truth is 350 / 25 = 14 px, and the prediction 350 / 10 = 35 m.
    assert [get_value(rows, name) for name in metrics] == pytest.approx([4, 10])


@given(st.floats(50, 900), st.floats(-5, 60), st.floats(0.01, 5000))
def test_depth_conversion_inverts_the_camera_model(tmp_path_factory, focal_baseline, offset, scale):
    path = tmp_path_factory.getbasetemp() / "depth.npy"
    np.save(path, scale * focal_baseline / (DISPARITY + 6 + offset))
    encoding = MapEncoding(is_depth=True, depth_scale=scale)
    actual = read_disparity(path, encoding, Camera(focal_baseline, offset))
    np.testing.assert_allclose(actual, DISPARITY + 6, atol=1e-3)


@pytest.mark.parametrize(
    ("depth", "options", "message"),
    [
        (np.float32(25), {}, "requires a calibration"),
        (np.uint16(25_000), {"focal_length": 700, "baseline": 0.5}, "set 'depth_scale'"),
        (np.float32(25_000), {"focal_length": 700, "baseline": 0.5}, "check 'depth_scale'"),
        (np.float32(25), {"focal_length": 700, "baseline": 500}, "baseline is in meters"),
    ],
)
def test_depth_map_with_unknown_units_is_rejected(tmp_path, depth, options, message):
    write_scenes(tmp_path, ["a"], np.full((6, 8), depth), "depth")
    with pytest.raises(BadInput, match=message):
        stereo_folder(root=tmp_path, **options).test.read(0)


def test_disparity_sign_selects_the_pixels_to_score(project):
    root = write_scenes(project.directory / "pairs", ["a"], SIGNED)
    with pytest.raises(BadInput, match=r"both positive and negative.*'disparity_sign'"):
        stereo_folder(root=root).test.read(0)
    signs = ["both", "positive", "negative"]
    entry = {"use": "stereo-folder", "root": "pairs", "disparity_sign": signs}
    rows = project.run(datasets=[entry], models=[ConstantDisparity()], metrics=["epe", "d1"])
    assert rows["value"].tolist() == pytest.approx([34 / 6, 3 / 6, 8 / 4, 1 / 4, 14 / 2, 1])


def test_one_negative_value_marks_invalid_pixels(tmp_path):
    write_scenes(tmp_path, ["a"], np.where(DISPARITY > 9, DISPARITY, -1))
    actual = stereo_folder(root=tmp_path).test.read(0).truth["disparity"]
    assert np.array_equal(actual, DISPARITY * (DISPARITY > 9))


def test_pair_list_reads_any_layout(tmp_path):
    write_scenes(tmp_path, pattern="{0}/{2}_{role}")
    path = tmp_path / "list.txt"
    line = "{0}_left.png {0}_right.png {0}_disparity.pfm\r\n"
    path.write_text(line.format(NAMES[2]) + line.format("city\\0001").replace(" ", ","))
    split = stereo_folder(root=tmp_path, pairs=path).test
    assert split.ids == ["road/0001_left", "city/0001_left"]
    assert np.array_equal(split.read(1).truth["disparity"], DISPARITY)
    for text, message in [
        ("a.png b.png", "line 1: expected 3 paths"),
        (line.format("gone"), r"line 1: .*gone_left\.png is missing"),
        (2 * line.format(NAMES[0]), r"line 2: .* is listed twice"),
    ]:
        path.write_text(text)
        with pytest.raises(BadInput, match=message):
            stereo_folder(root=tmp_path, pairs=path)
