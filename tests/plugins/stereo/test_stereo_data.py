"""The stereo readers, on small generated datasets and on the real ones, and the renderer."""

import shutil

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from harness import BadInput
from harness_stereo.data.kitti import kitti2012, kitti2015
from harness_stereo.data.middlebury import eth3d, middlebury
from harness_stereo.data.rendering import BASELINE, Box, Intrinsics
from harness_stereo.data.scene_flow import scene_flow
from harness_stereo.data.stereo_folder import stereo_folder
from harness_stereo.data.synthetic_street import street
from harness_stereo.nets.cost_volume import get_right_columns, sample_rows
from support.stereo import DISPARITY, VIEW, save_image, save_pfm, write_kitti


def test_kitti_2015_is_read_with_its_object_maps_and_calibration(tmp_path):
    dataset = kitti2015(root=write_kitti(tmp_path))
    views, ground_truth = dataset.test.read(1)
    assert dataset.test.ids == ["000000", "000001", "000002", "000003"]
    assert dataset.train is None
    assert np.array_equal(views, [VIEW.transpose(2, 0, 1), 255 - VIEW.transpose(2, 0, 1)])
    assert np.array_equal(ground_truth["disparity"], DISPARITY)
    assert ground_truth["foreground"].sum() == 2 * 8
    assert ground_truth["camera"].tolist() == pytest.approx([721.5377 * 0.5327, 0], 1e-4)


def test_truth_defaults_to_occ_if_present_and_sets_the_remark(tmp_path):
    root = write_kitti(tmp_path)
    full, visible = kitti2015(root=root), kitti2015(root=root / "training", truth="noc")
    assert (full.remark, visible.remark) == ("", "non-occluded pixels")
    assert not visible.test.read(0).truth["disparity"][:, :2].any()
    shutil.rmtree(root / "training" / "disp_occ_0")
    assert kitti2015(root=root).remark == visible.remark
    with pytest.raises(BadInput, match=r"disp_occ_0 is missing.*'truth: noc'"):
        kitti2015(root=root, truth="occ")


def test_kitti_2012_has_different_directory_names(tmp_path):
    directory = write_kitti(tmp_path) / "training"
    names = {"image_2": "colored_0", "image_3": "colored_1", "disp_occ_0": "disp_occ"}
    for old, new in (names | {"calib_cam_to_cam": "calib"}).items():
        (directory / old).rename(directory / new)
    for path in (directory / "calib").iterdir():
        path.write_text(path.read_text().replace("P_rect_0", "P"))
    ground_truth = kitti2012(root=tmp_path).test.read(0).truth
    assert np.array_equal(ground_truth["disparity"], DISPARITY)
    assert ground_truth["camera"][0] == pytest.approx(384.38, 1e-4)


def run_scene_selection(project, options):
    """Return the tested scenes or the error. A grid file covers YAML's parsing of numbers."""
    write_kitti(project.directory / "kitti")
    grid = f"datasets: [{{use: kitti2015, root: kitti, {options}}}]\nmodels: [flat.py:flat]\n"
    project.write("flat.py", FLAT)
    result = project.run_cli("run", project.write("g.yaml", grid), "--out", "out")
    if result.exit_code:
        return result.output
    lines = (project.output_directory / "samples.csv").read_text().splitlines()[1:]
    return sorted({int(line.split(",")[9]) for line in lines})


FLAT = """
import torch
class Flat(torch.nn.Module):
    def forward(self, left, right):
        return left[:, 0]
def flat():
    return Flat()
"""


@pytest.mark.parametrize(
    "options",
    [
        "test_scenes: [1, 2]",
        "test_scenes: 1-2",
        "test_scenes: '000001, 2'",
        "test_scenes: [000001, 000002_10.png]",
        "test_scenes: [000001_10, 000002_10]",
        "train_scenes: [0, 3]",
        "test_scenes: list.txt, train_scenes: 0",
    ],
)
def test_scene_list_formats(project, options):
    (project.directory / "list.txt").write_bytes(b"\xef\xbb\xbf000001_10.PNG \r\n\r\n2 # mine\r\n")
    assert run_scene_selection(project, options) == [1, 2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("test_scenes: [1, 9]", "there is no scene '9'"),
        ("test_scenes: 0-99999999999", "there is no scene '4'"),
        ("test_scenes: 3-1", "has start > end"),
        ("test_scenes: []", "lists no scenes"),
        ("test_scenes: 0-2, train_scenes: 2-3", "000002 is in both"),
        ("train_scenes: 0-3", "no scene to test on"),
        ("test_scenes: gone.txt", "no such scene list file"),
    ],
)
def test_invalid_scene_list_is_rejected(project, options, message):
    assert message in run_scene_selection(project, options)


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("disp_occ_0/000002_10.png", DISPARITY.astype(np.uint8), "8-bit"),
        ("disp_occ_0/000002_10.png", VIEW, "8-bit or color"),
        ("disp_occ_0/000002_10.png", np.ones((5, 8), np.uint16), "is 8 x 5, but the left view"),
        ("disp_occ_0/000002_10.png", None, "is missing; it is the disparity"),
        ("image_3/000002_10.png", None, "is missing; it is the right view"),
        ("image_3/000002_10.png", VIEW[:, 1:], "is 7 x 6, but the left view"),
        ("image_2/000002_10.png", b"\x89PNG", "truncated"),
        ("calib_cam_to_cam/000002.txt", b"P_rect_02: 1 2", "'P_rect_02' with 12 numbers"),
        ("calib_cam_to_cam/000002.txt", None, "is missing"),
    ],
)
def test_error_names_an_invalid_file_and_the_cause(project, file, content, cause):
    path = write_kitti(project.directory / "kitti") / "training" / file
    path.unlink()
    if content is not None:
        path.write_bytes(content) if isinstance(content, bytes) else save_image(path, content)
    with pytest.raises(BadInput) as error:
        project.run(datasets=[{"use": "kitti2015", "root": "kitti"}], models=["anynet"])
    assert file in str(error.value)
    assert cause in str(error.value)


@pytest.mark.parametrize(
    "reader", [kitti2015, kitti2012, middlebury, eth3d, scene_flow, stereo_folder]
)
def test_error_names_an_invalid_directory_and_its_contents(tmp_path, reader):
    (tmp_path / "photos").mkdir()
    with pytest.raises(BadInput, match=f"{tmp_path} should contain .* but contains photos"):
        reader(root=tmp_path)
    with pytest.raises(BadInput, match=r"no such directory: .*gone"):
        reader(root=tmp_path / "gone")


def test_stereo_folder_reads_every_disparity_format(tmp_path):
    for name in "abcd":
        save_image(tmp_path / "Left" / f"{name}.PNG", VIEW[..., 0])
        save_image(tmp_path / "right" / f"{name}.bmp", VIEW)
    (tmp_path / "Left" / "._a.png").write_text("metadata")
    infinite_map = np.where(DISPARITY > 0, DISPARITY, np.inf)
    save_image(tmp_path / "disparity" / "a.png", (DISPARITY * 256).astype(np.uint16))
    save_pfm(tmp_path / "disparity" / "b.pfm", infinite_map, "<")
    save_pfm(tmp_path / "disparity" / "c.pfm", infinite_map, ">")
    np.save(tmp_path / "disparity" / "d.npy", infinite_map)
    split = stereo_folder(root=tmp_path, focal_length=700, baseline=0.5).test
    assert split.ids == list("abcd")
    for views, ground_truth in map(split.read, range(4)):
        assert views.shape == (2, 3, 6, 8)
        assert np.array_equal(ground_truth["disparity"], DISPARITY)
        assert ground_truth["camera"].tolist() == [350, 0]
    save_pfm(tmp_path / "disparity" / "b.pfm", -DISPARITY, "<")
    with pytest.raises(BadInput, match=r"b\.pfm contains negative disparities"):
        split.read(1)
    save_pfm(tmp_path / "disparity" / "b.pfm", 0 * DISPARITY, "<")
    with pytest.raises(BadInput, match=r"b\.pfm has no valid pixel"):
        split.read(1)


def test_scene_flow_tests_on_test_and_groups_by_sequence(tmp_path):
    sequences = ["things/%s/TEST/A/0000", "things/%s/TEST/A/0001", "things/%s/TRAIN/A/0000"]
    for sequence in [*sequences, "monkaa/%s/rain"]:
        for frame in ("0006", "0007"):
            for side in ("left", "right"):
                save_image(tmp_path / (sequence % "frames_finalpass") / side / f"{frame}.png", VIEW)
            save_pfm(tmp_path / (sequence % "disparity") / "left" / f"{frame}.pfm", DISPARITY, "<")
    dataset = scene_flow(root=tmp_path, max_disparity=20)
    assert (len(dataset.test.ids), len(set(dataset.test.groups))) == (4, 2)
    assert len(dataset.train().ids) == 4
    assert dataset.remark == "synthetic"
    assert np.array_equal(dataset.test.read(3).truth["disparity"], DISPARITY * (DISPARITY < 20))


def compute_warp_error(sample, shift=0.0):
    """Return the median color difference between the left view and the warped right view."""
    left, right = torch.as_tensor(sample.inputs).float()[:, None]
    disparity = sample.truth["disparity"]
    warped = sample_rows(right, get_right_columns(disparity[None, None] + shift))[0, :, 0]
    return float((warped - left[0]).abs().mean(0)[disparity > 0].median())


@pytest.mark.parametrize(
    ("reader", "count", "camera"), [(middlebury, 2, [120, 52]), (eth3d, 1, [42.892, 0])]
)
def test_real_ground_truth_warps_the_right_view_onto_the_left(
    data_directory, reader, count, camera
):
    root = data_directory / reader.__name__
    full, visible = (reader(root=root, truth=t).test for t in ("occ", "noc"))
    assert len(full.ids) == count
    sample = visible.read(count - 1)
    assert compute_warp_error(sample) < min(
        compute_warp_error(sample, -1), compute_warp_error(sample, 1)
    )
    assert sample.truth["camera"].tolist() == pytest.approx(camera, 1e-4)
    valid = [(split.read(0).truth["disparity"] > 0).sum() for split in (visible, full)]
    assert 0 < valid[0] < valid[1]


@settings(max_examples=8)
@given(st.integers(0, 1000))
def test_a_rendered_scenes_disparity_is_exact(seed):
    sample = street(seed=seed).test.read(0)
    assert compute_warp_error(sample) < min(
        3, compute_warp_error(sample, -0.2), compute_warp_error(sample, 0.2)
    )
    assert sample.truth["disparity"].max() < 192 / 4


@settings(max_examples=8)
@given(st.integers(0, 1000))
def test_each_foreground_pixel_lies_in_one_of_the_boxes(seed):
    ground_truth, intrinsics = street(seed=seed).test.read(0).truth, Intrinsics.from_kitti(0.25)
    rows, columns = np.nonzero(ground_truth["foreground"].numpy())
    z = intrinsics.focal_length * BASELINE / ground_truth["disparity"].numpy()[rows, columns]
    x = (columns - intrinsics.center_x) * z / intrinsics.focal_length
    y = (rows - intrinsics.center_y) * z / intrinsics.focal_length
    is_inside = np.zeros(len(z), bool)
    for box in (Box(*numbers, ()) for numbers in ground_truth["boxes"]):
        cos, sin = np.cos(box.rotation), np.sin(box.rotation)
        local_x, local_z = (
            (x - box.x) * cos - (z - box.z) * sin,
            (x - box.x) * sin + (z - box.z) * cos,
        )
        offsets = np.abs([local_x, local_z, y - box.y + box.height / 2]).T
        is_inside |= (offsets < np.array([box.length, box.width, box.height]) / 2 + 1e-3).all(1)
    assert len(z) and is_inside.all()


def test_scenes_depend_only_on_seed_and_split():
    first, second = street(scale=0.1), street(scale=0.1, test=3, train=3)
    assert torch.equal(first.test.read(2).inputs, second.test.read(2).inputs)
    for split in (first.train(), street(scale=0.1, seed=1).test):
        assert not torch.equal(first.test.read(2).inputs, split.read(2).inputs)


def test_an_alpha_channel_and_sixteen_bits_do_not_change_a_view(tmp_path):
    directory = write_kitti(tmp_path) / "training"
    Image.fromarray(VIEW).convert("RGBA").save(directory / "image_2" / "000000_10.png")
    save_image(directory / "image_3" / "000000_10.png", VIEW[..., 0].astype(np.uint16) * 257)
    left, right = kitti2015(root=tmp_path).test.read(0).inputs
    assert np.array_equal(left, VIEW.transpose(2, 0, 1))
    assert (right == VIEW[..., 0]).all()
