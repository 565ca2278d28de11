"""The layouts and split lists of AANet and PSMNet, and Middlebury's resolutions."""

import shutil

import numpy as np
import pytest
from torch import nn

from harness import BadInput
from harness_stereo.data.kitti import kitti2012, kitti2015
from harness_stereo.data.middlebury import middlebury
from harness_stereo.data.scene_flow import scene_flow
from support.stereo import DISPARITY, VIEW, save_image, save_pfm, write_kitti

AANET_LINE = "{0}/{1}/{3}_10.png {0}/{2}/{3}_10.png {0}/disp_occ_0/{3}_10.png\n"
THINGS_TEST, THINGS_TRAIN, MONKAA = "TEST/A/0000", "TRAIN/A/0000", "a_rain_x2"
# The directories of frames and of disparities: FlyingThings3D's, then Monkaa's.
SCENE_FLOW_LAYOUTS = {
    "aanet": (
        ("FlyingThings3D/frames_finalpass", "FlyingThings3D/disparity"),
        ("Monkaa/frames_finalpass", "Monkaa/disparity"),
    ),
    "psmnet": (
        ("frames_cleanpass", "frames_disparity"),
        ("monkaa_frames_cleanpass", "monkaa_disparity"),
    ),
    "archives": (
        (
            "flyingthings3d__frames_cleanpass/frames_cleanpass",
            "flyingthings3d__disparity/disparity",
        ),
        ("monkaa__frames_cleanpass/frames_cleanpass", "monkaa__disparity/disparity"),
    ),
}


def write_frame(frame_directory, disparity_directory, values, stem="0006"):
    for view in ("left", "right"):
        save_image(frame_directory / view / f"{stem}.png", VIEW)
    save_pfm(disparity_directory / "left" / f"{stem}.pfm", values, "<")


def test_kitti_is_found_in_the_layout_of_aanet(tmp_path):
    write_kitti(tmp_path / "KITTI/kitti_2015/data_scene_flow", 3)
    directory = write_kitti(tmp_path / "KITTI/kitti_2012/data_stereo_flow", 2) / "training"
    for old, new in {
        "image_2": "colored_0",
        "image_3": "colored_1",
        "disp_occ_0": "disp_occ",
    }.items():
        (directory / old).rename(directory / new)
    shutil.rmtree(directory / "disp_noc_0")
    for root in (tmp_path, tmp_path / "KITTI"):
        assert [len(load(root=root).test.ids) for load in (kitti2015, kitti2012)] == [3, 2]
    write_kitti(tmp_path / "KITTI/kitti_2015/copy", 1)
    with pytest.raises(BadInput, match="set 'root' to one"):
        kitti2015(root=tmp_path)


def test_kitti_split_list_of_aanet(tmp_path):
    root, path = write_kitti(tmp_path), tmp_path / "KITTI_2015_val.txt"
    lines = [
        AANET_LINE.format("training", "image_2", "image_3", "000000"),
        AANET_LINE.format("kitti_2015/data_scene_flow/training", "image_2", "image_3", "000002"),
        "image_2\\000003_10.png",
    ]
    path.write_text("".join(lines))
    assert kitti2015(root=root, test_scenes=path).test.ids == ["000000", "000002", "000003"]
    for other_scene in (("testing", "image_2", "image_3"), ("training", "colored_0", "colored_1")):
        path.write_text(AANET_LINE.format(*other_scene, "000000"))
        with pytest.raises(BadInput, match="there is no scene"):
            kitti2015(root=root, test_scenes=path)


@pytest.mark.parametrize("layout", SCENE_FLOW_LAYOUTS)
def test_scene_flow_layouts_take_the_split_lists_of_aanet(tmp_path, layout):
    things, monkaa = SCENE_FLOW_LAYOUTS[layout]
    sequences = {THINGS_TEST: things, THINGS_TRAIN: things, MONKAA: monkaa}
    for offset, (sequence, names) in enumerate(sequences.items(), 1):
        write_frame(*(tmp_path / name / sequence for name in names), DISPARITY + offset)

    def list_offsets(split):
        return sorted(split.read(n).truth["disparity"][0, 0] for n in range(len(split.ids)))

    dataset = scene_flow(root=tmp_path)
    assert (list_offsets(dataset.test), list_offsets(dataset.train())) == ([1], [2, 3])
    assert ("clean pass" in dataset.remark) == (layout != "aanet")
    left = f"FlyingThings3D/frames_finalpass/{THINGS_TRAIN}/left/0006.png"
    (path := tmp_path / "val.txt").write_text(f"{left} {left.replace('left', 'right')} a.pfm")
    dataset = scene_flow(root=tmp_path, test_scenes=path)
    assert (list_offsets(dataset.test), list_offsets(dataset.train())) == ([2], [3])
    dataset = scene_flow(root=tmp_path, train_scenes=path)
    assert (list_offsets(dataset.test), list_offsets(dataset.train())) == ([1], [2])


def test_flying_things_subset_has_negative_disparities(tmp_path):
    for split in ("train", "val"):
        directory = tmp_path / "FlyingThings3D_subset" / split
        write_frame(directory / "image_clean", directory / "disparity", -DISPARITY, "0000000")
    dataset = scene_flow(root=tmp_path, max_disparity=20)
    assert dataset.test.ids == ["FlyingThings3D_subset/val/image_clean/left/0000000"]
    assert len(dataset.train().ids) == 1
    assert np.array_equal(dataset.test.read(0).truth["disparity"], DISPARITY * (DISPARITY < 20))


class ConstantDisparity(nn.Module):
    def forward(self, left, right):
        return 10 + 0 * left[:, 0]


def test_middlebury_thresholds_are_in_pixels_at_full_resolution(project):
    errors = np.tile(np.float32([0.2, 0.4, 0.6, 0.8, 1.2, 1.8, 2.2, 3.2]), (6, 1))
    for name in ("all/trainingF", "all/trainingH", "all/trainingQ", "scenes"):
        for view in ("im0", "im1"):
            save_image(project.directory / name / "Piano" / f"{view}.png", VIEW)
        save_pfm(project.directory / name / "Piano" / "disp0GT.pfm", 10 + errors, "<")
    # With the count of the 8 errors above 1 and 2 px, after scaling the thresholds.
    cases = [
        ({"root": "all/trainingF"}, [4, 2]),
        ({"root": "all", "resolution": "half"}, [6, 4]),
        ({"root": "all/trainingQ"}, [7, 6]),
        ({"root": "scenes", "resolution": "quarter"}, [7, 6]),
        ({"root": "all/trainingQ", "scale_thresholds": False}, [4, 2]),
    ]
    entries = [{"use": "middlebury", "label": str(n)} | case[0] for n, case in enumerate(cases)]
    rows = project.run(datasets=entries, models=[ConstantDisparity()], metrics=["bad-1", "bad-2"])
    assert (8 * rows["value"]).tolist() == [count for _, counts in cases for count in counts]
    assert middlebury(root=project.directory / "scenes").remark == "bad-N in image pixels"
    with pytest.raises(BadInput, match="several resolutions; set 'resolution'"):
        middlebury(root=project.directory / "all")
    with pytest.raises(BadInput, match="no half resolution"):
        middlebury(root=project.directory / "all/trainingQ", resolution="half")
