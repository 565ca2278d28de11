"""Stored files survive a crash, or are recomputed."""

import json
import os

import pytest

from support.helpers import get_value
from support.stale_results import (
    RECIPE,
    TRAINABLE,
    list_weights_files,
    remove_fingerprints,
)


@pytest.mark.parametrize("has_checksums", [True, False])
def test_damaged_files_are_named_and_recomputed(project, has_checksums):
    sections = {"datasets": TRAINABLE, "defenses": ["standard"], "train": RECIPE}
    path = project.write("grid.yaml", json.dumps(project.create_grid(**sections)))
    expected = get_value(project.run(**sections))
    if not has_checksums:
        remove_fingerprints(project)
    [weights], [cell] = (
        list_weights_files(),
        (project.output_directory / "store/cells").glob("*.parquet"),
    )
    weights.write_bytes(weights.read_bytes()[:200])
    cell.write_bytes(bytes(cell.stat().st_size))
    result = project.run_cli("run", path, "--out", project.output_directory)
    assert result.exit_code == 0
    assert f"{weights} is damaged" in result.stderr
    assert f"{cell} is damaged" in result.stderr
    assert get_value(project.run(**sections)) == expected


def test_files_are_synced_before_they_are_renamed(project, monkeypatch):
    synced_inodes = set()
    monkeypatch.setattr(os, "fsync", lambda fd: synced_inodes.add(os.fstat(fd).st_ino))
    project.run(datasets=TRAINABLE, defenses=["standard"], train=RECIPE)
    files = [*list_weights_files(), *(project.output_directory / "store/cells").iterdir()]
    assert {file.stat().st_ino for file in files} <= synced_inodes
