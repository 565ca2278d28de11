"""The scorer against KITTI's official evaluator, and as a command."""

import json
import subprocess
import sys
import tarfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from harness_stereo.detection import objects as o
from harness_stereo.detection.average_precision import (
    _get_threshold_ranks,
    compute_curve,
    score_frames,
)
from harness_stereo.detection.cli import app, score_directories
from harness_stereo.detection.iou import compute_ious
from harness_stereo.detection.matching import Frames

CAR = "Car 0.00 0 -1.75 683.34 170.98 803.44 257.43 1.49 1.56 4.34 2.51 1.49 14.75 -1.59"


def test_every_curve_is_the_official_one(reference_directory):
    golden = json.loads((reference_directory / "kitti-object.golden.json").read_text())
    labels, detections = (
        [
            o.parse_objects("\n".join(f[field]), "", scored=field != "labels")
            for f in golden["frames"]
        ]
        for field in ("labels", "detections")
    )
    scores = score_frames(Frames(labels, detections))
    for category, measures in golden["expected"].items():
        assert scores[category].keys() == measures.keys()
        for measure, levels in measures.items():
            for level, expected in levels.items():
                for name in ("curve", "R11", "R40"):
                    assert scores[category][measure][level][name] == pytest.approx(
                        expected[name], abs=1e-6
                    )


def test_point_gnn_gets_its_official_ap(data_directory, tmp_path):
    with tarfile.open(data_directory / "kitti_ap_val.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    directory = tmp_path / "kitti_ap_val"
    paths = directory / "label_2", directory / "results", directory / "val.txt"
    scores = score_directories(*paths)["Car"]
    official = {
        ("2d", "R40"): (96.74, 93.44, 90.85),
        ("bev", "R40"): (93.20, 89.59, 86.98),
        ("3d", "R40"): (90.85, 82.29, 77.72),
        ("2d", "R11"): (90.72, 89.92, 89.34),
        ("bev", "R11"): (89.82, 88.31, 87.16),
        ("3d", "R11"): (87.89, 78.34, 77.38),
    }
    for (measure, points), expected in official.items():
        actual = [level[points] for level in scores[measure].values()]
        assert actual == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize(
    ("count", "r11", "r40"), [(41, 100, 100), (9, 300 / 11, 20), (1, 100 / 11, 0)]
)
def test_ground_truth_scores_100_given_enough_objects(count, r11, r40):
    frames = [o.parse_objects(f"{CAR} {n / 50}", "", scored=True) for n in range(count)]
    for levels in score_frames(Frames(frames, frames))["Car"].values():
        for result in levels.values():
            assert (result["R11"], result["R40"]) == pytest.approx((r11, r40))


@given(st.integers(1, 5000))
def test_threshold_ranks_equal_a_linear_scan(count):
    expected, recall = [], 0.0
    for rank in range(1, count):
        if not (rank + 1) / count - recall < recall - rank / count:
            expected.append(rank - 1)
            recall += 1 / 40
    assert _get_threshold_ranks(count).tolist() == expected


@given(st.integers(0, 1000))
def test_the_events_of_resampled_frames_give_those_frames_curve(seed):
    rng, car = np.random.default_rng(seed), o.parse_objects(CAR, "", scored=False)

    def sample_cars():
        cars = car.repeat(rng.integers(4), 0)
        cars[:, o.BOX] += rng.normal(0, 8, (len(cars), 4))
        cars[:, o.SCORE] = rng.integers(5, size=len(cars))
        return cars

    labels, detections = [sample_cars() for _ in range(6)], [sample_cars() for _ in range(6)]
    indices, rule = rng.integers(6, size=9), (o.CAR, "2d", "hard", 0.7)
    events = Frames(labels, detections).compute_events(*rule)
    recomputed = Frames(
        [labels[n] for n in indices], [detections[n] for n in indices]
    ).compute_events(*rule)
    assert compute_curve(np.concatenate([events[n] for n in indices])) == pytest.approx(
        compute_curve(np.concatenate(recomputed))
    )


def test_ious_of_a_square_and_its_45_degree_rotation():
    first = o.as_objects([0, 0, 0, 0, 0, 0, 10, 10, 2, 1, 1, 0, 0, 5, 0, 0])
    second = first + o.as_objects([0, 0, 0, 0, 5, 0, 5, 0, 0, 0, 0, 0, 1, 0, np.pi / 4, 0])
    octagon = 2 * (2**0.5 - 1)
    expected = {"2d": 1 / 3, "bev": octagon / (2 - octagon), "3d": octagon / (4 - octagon)}
    assert {
        name: values[0] for name, values in compute_ious(first, second).items()
    } == pytest.approx(expected)


@pytest.fixture
def directories(tmp_path):
    for name, line in (("labels", CAR), ("results", f"{CAR} 0.9")):
        (tmp_path / name).mkdir()
        for frame in range(50):
            (tmp_path / name / f"{frame:06}.txt").write_text(f"{line}\n")
    return tmp_path / "labels", tmp_path / "results"


def run_kitti_ap(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def test_the_command_prints_json_or_a_table_without_torch(directories):
    code = "from harness_stereo.detection.cli import app; import sys\n"
    code += "app(standalone_mode=False); assert 'torch' not in sys.modules"
    printed = subprocess.check_output([sys.executable, "-c", code, *directories, "--json"])
    levels = {name: {"R11": 100, "R40": 100} for name in ("easy", "moderate", "hard")}
    assert json.loads(printed) == {"Car": dict.fromkeys(["2d", "aos", "bev", "3d"], levels)}
    assert "100.00" in run_kitti_ap(*directories).stdout


def test_bom_whitespace_and_case_do_not_change_the_score(directories):
    expected = run_kitti_ap(*directories, "--json").stdout
    saved = "\ufeff\r\n  " + CAR.upper().replace(" ", " \t") + " 9e-1 \r\n\r\n"
    (directories[1] / "000003.txt").write_bytes(saved.encode())
    (directories[1] / "._000003.txt").write_bytes(b"\xff")
    (directories[1] / "000004.txt").rename(directories[1] / "000004.TXT")
    assert run_kitti_ap(*directories, "--json").stdout == expected


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (CAR, "16 fields"),
        (f"{CAR} 0,9", "'0,9'"),
        (f"{CAR} nan", "NaN"),
        (f"0 {CAR[4:]} 1", "type name"),
    ],
)
def test_malformed_line_is_rejected_with_its_line_number(directories, line, cause):
    (directories[1] / "000007.txt").write_text(f"{CAR} 1\n\n{line}\n")
    result = run_kitti_ap(*directories)
    assert result.exit_code == 2 and "000007.txt:3: " in result.stderr and cause in result.stderr


def test_missing_result_file_never_increases_the_recall(directories, tmp_path):
    for frame in range(25):
        (directories[1] / f"{frame:06}.txt").unlink()
    rejected = run_kitti_ap(*directories)
    assert rejected.exit_code == 2 and "25 of 50 frames have no result file" in rejected.stderr
    (list_path := tmp_path / "val.txt").write_text("\n".join(f"{n:06}" for n in range(50)))
    result = run_kitti_ap(*directories, "--frames", list_path, "--json")
    assert json.loads(result.stdout)["Car"]["3d"]["easy"]["R40"] == 50
    list_path.write_text("30-39")
    assert "too few objects for AP (10)" in run_kitti_ap(*directories, "--frames", list_path).stderr
