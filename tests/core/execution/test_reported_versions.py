"""A report gives the library versions that computed each cell."""

import json

import pytest
import torch

from support.helpers import select_rows
from support.stale_results import (
    FGSM,
)


def test_the_report_gives_the_versions_that_computed_each_cell(project, monkeypatch):
    current_version = str(torch.__version__)
    with monkeypatch.context() as patch:
        patch.setattr(torch, "__version__", "1.2.3")
        project.run()
    project.run()
    assert current_version not in (project.output_directory / "report.md").read_text()
    project.run(attacks=[FGSM])
    report = (project.output_directory / "report.md").read_text()
    assert "torch: 1.2.3 (arrays / linear / none / seed 0: clean)" in report
    assert f"torch: {current_version} (arrays / linear / none / seed 0: fgsm linf 0.02)" in report
    [entry] = json.loads((project.output_directory / "leaderboard.json").read_text())["entries"]
    assert entry["environment"]["torch"] == f"1.2.3 and {current_version}"


def test_an_attack_librarys_files_and_version_are_recorded(project):
    pytest.importorskip("foolbox")
    rows = project.run(attacks=[{"use": "foolbox", "name": "FGSM", "eps": 0.02}])
    assert len(select_rows(rows, status="ok")) == len(rows)
    fingerprints = [
        json.loads(p.read_text()) for p in project.output_directory.glob("store/fingerprints/*")
    ]
    assert any(
        "<site-packages>/foolbox/attacks/base.py" in fingerprint["files"]
        for fingerprint in fingerprints
    )
    assert "- foolbox: " in (project.output_directory / "report.md").read_text()
