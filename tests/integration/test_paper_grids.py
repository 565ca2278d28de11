"""The full-scale grids are too large to run here, so they are planned on placeholder files."""

import shutil

import pytest
import torch

from harness.config.grid import read_grid
from harness.execution.run_context import create_run_context
from harness_stereo.disparity import models
from harness_stereo.rcnn.component import stereo_rcnn
from support.project import ROOT
from support.stereo import write_kitti


@pytest.fixture
def placeholder_files(tmp_path, monkeypatch):
    monkeypatch.setenv("HARNESS_DATA", str(tmp_path))
    directory = write_kitti(tmp_path / "kitti2015", scenes=200) / "training"
    for new, old in {
        "colored_0": "image_2",
        "colored_1": "image_3",
        "disp_occ": "disp_occ_0",
    }.items():
        shutil.copytree(directory / old, tmp_path / "kitti2012" / new)
    (tmp_path / "weights").mkdir()
    for name in ("aanet_kitti15-fb2a0d23.pth", "aanet_kitti12-e20bb24d.pth"):
        torch.save(models.aanet(None).network.state_dict(), tmp_path / "weights" / name)


@pytest.mark.parametrize(
    ("name", "variants", "cells"),
    [("attacks", 1, 1 + 4 * 5), ("defenses", 2 * (1 + 12 * 5), 1 + 5 * 5)],
)
def test_the_smoothstereo_grids_have_the_papers_cells(
    placeholder_files, tmp_path, name, variants, cells
):
    grid = read_grid(ROOT / f"benchmarks/grids/smoothstereo-{name}.yaml")
    with create_run_context(grid, tmp_path, "cpu") as run:
        assert [len(variant.cells) for variant in run.plan.variants] == [cells] * variants
        assert not run.plan.skipped


def test_the_detection_grid_has_the_papers_cells(data_directory, tmp_path, monkeypatch):
    """Use the light network instead of the authors' 400 MB checkpoint."""
    monkeypatch.setenv("HARNESS_DATA", str(tmp_path))
    (directory := tmp_path / "kitti_object").mkdir()
    (directory / "training").symlink_to(data_directory / "kitti_object" / "training")
    (directory / "train.txt").write_text("000000\n000001\n")
    (directory / "val.txt").write_text("000050\n")
    (tmp_path / "weights").mkdir()
    state = stereo_rcnn(backbone="light").network.state_dict()
    torch.save(state, tmp_path / "weights" / "stereo_rcnn_12_6477.pth")
    text = (ROOT / "benchmarks/grids/smoothstereo-detection.yaml").read_text()
    (tmp_path / "grid.yaml").write_text(
        text.replace("stereo-rcnn,", "stereo-rcnn, backbone: light,")
    )
    with create_run_context(read_grid(tmp_path / "grid.yaml"), tmp_path, "cpu") as run:
        assert [len(variant.cells) for variant in run.plan.variants] == [1 + 3 * 2] * (1 + 11 * 2)
        assert not run.plan.skipped
