"""The scorer on KITTI's validation split."""

import subprocess
import sys
import tarfile
from pathlib import Path


def test_the_scorer_on_3769_frames(benchmark, data_directory, record_row, tmp_path):
    with tarfile.open(data_directory / "kitti_ap_val.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    command = [Path(sys.executable).with_name("kitti-ap"), "label_2", "results"]
    options = {"cwd": tmp_path / "kitti_ap_val"}
    benchmark.pedantic(subprocess.check_output, (command,), options, rounds=3)
    record_row(seconds=benchmark.stats["median"])
    assert benchmark.stats["median"] < 10
