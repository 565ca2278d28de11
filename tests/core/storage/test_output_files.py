"""A run overwrites and deletes only files that it wrote, and reports write failures."""

import json
import resource
import shutil
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest

import harness
from harness import BadInput
from harness.data import sample_digests
from harness.storage.output_files import LEDGER_DIRECTORY, REPORT_FILE_NAMES
from harness.storage.store import Store

TRAINING = {
    "datasets": [{"use": "arrays", "path": "data.npz", "train_path": "data.npz"}],
    "defenses": ["standard"],
    "train": {"epochs": 1},
}
FILE_METRIC = """
import harness
def top():
    return harness.Metric(measure=lambda outcome: outcome.output.amax(1), file=str)
"""


def list_files(directory):
    return {path.relative_to(directory).as_posix() for path in directory.rglob("*.*")}


@pytest.mark.parametrize("name", [*REPORT_FILE_NAMES, "store/manifest.json"])
def test_a_users_file_is_never_overwritten_or_deleted(project, name):
    path = project.write(f"out/{name}", '{"user": "data"}')
    with pytest.raises(BadInput, match=name):
        project.run()
    assert path.read_text() == '{"user": "data"}'
    assert list_files(project.output_directory) == {name}


@pytest.mark.parametrize("has_ledger", [True, False])
def test_a_rerun_replaces_only_files_that_the_harness_wrote(project, has_ledger):
    project.write("top.py", FILE_METRIC)
    sections = {"metrics": ["accuracy", "top.py:top"]}
    attacks = [{"use": "deepfool", "eps": [0.01, 0.02]}]
    datasets = [TRAINING["datasets"][0] | {"slice_by": "class", "limit": 9}]
    defenses = ["none", "standard"]
    project.run(
        **TRAINING | {"datasets": datasets, "defenses": defenses}, attacks=attacks, **sections
    )
    assert set(REPORT_FILE_NAMES) < list_files(project.output_directory)
    user_files = {"notes.txt", "figures/user.svg", "top/arrays/linear/none/seed0/clean/notes.txt"}
    for name in user_files:
        project.write(f"out/{name}", "user data")
    if not has_ledger:  # as release 0.2.0 left it
        shutil.rmtree(project.output_directory / LEDGER_DIRECTORY)
    sections["datasets"] = [{"use": "arrays", "path": "data.npz", "limit": 5}]
    project.run(**sections)
    project.run(out=project.directory / "fresh", **sections)
    actual, expected = (
        {name for name in list_files(project.directory / run) if not name.startswith("store")}
        for run in ("out", "fresh")
    )
    assert actual == expected | user_files


def test_an_edited_report_file_is_preserved(project):
    project.run()
    path = project.output_directory / "results.csv"
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    project.run()
    path.write_text(edited := path.read_text() + "my note")
    with pytest.raises(BadInput, match=r"edited.*results\.csv"):
        project.run()
    assert project.run_cli("report", project.output_directory).exit_code == 2
    assert path.read_text() == edited


def test_report_and_export_keep_users_files(project):
    path = project.write("grid.yaml", json.dumps(project.create_grid(**TRAINING)))
    project.run(**TRAINING)
    for _ in range(2):
        assert project.run_cli("export", path, "--out", "weights").exit_code == 0
        assert project.run_cli("report", project.output_directory, "--out", "merged").exit_code == 0
    files = [*Path("weights").glob("*.safetensors"), Path("merged/index.html")]
    for file in files:
        file.write_text("user data")
    assert project.run_cli("export", path, "--out", "weights").exit_code == 2
    assert project.run_cli("report", project.output_directory, "--out", "merged").exit_code == 2
    assert [file.read_text() for file in files] == ["user data"] * 2


@pytest.mark.parametrize(
    ("running", "starting", "is_allowed"),
    [
        (("1/2", ["a"]), ("2/2", ["a"]), True),
        (("1/2", ["a"]), (None, ["a"]), False),
        ((None, ["a"]), ("1/2", ["a"]), False),
        (("1/2", ["a"]), ("01/2", ["a"]), False),
        (("1/2", ["a"]), ("2/3", ["a"]), False),
        (("1/2", ["a"]), ("2/2", ["b"]), False),
    ],
)
def test_only_shards_of_one_plan_share_a_directory(tmp_path, running, starting, is_allowed):
    def can_start():
        try:
            with Store(tmp_path).lock_run(*starting):
                return True
        except BadInput:
            return False

    with Store(tmp_path).lock_run(*running):
        assert can_start() == is_allowed
    assert can_start()


def test_an_unwritable_cache_stops_only_training(project, monkeypatch):
    monkeypatch.setattr(sample_digests, "_MIN_FILE_AGE_NS", 0)
    # File modes do not apply to root, but no user can create a directory inside a file.
    monkeypatch.setenv("HARNESS_CACHE", str(project.write("file", "") / "cache"))
    assert project.run()["value"].tolist() == [0.9]
    assert "set HARNESS_CACHE to a writable directory" in project.run(**TRAINING)["error"][0]


@contextmanager
def limit_file_size(byte_count):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def test_a_cache_without_space_names_the_file_and_the_cause(project):
    with limit_file_size(500_000):
        rows = project.run(**TRAINING, models=[{"use": "small-cnn", "hidden": 10_000}])
    assert "File too large" in rows["error"][0]
    assert str(harness.cache_folder("trained")) in rows["error"][0]
