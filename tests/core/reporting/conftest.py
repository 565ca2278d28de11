"""Runs that several reporting tests read. None of them may modify these."""

import pytest

from support.frames import FRAME_REQUIREMENTS, run_frames
from support.leaderboards import FGSM, MARKUP_LABEL, NEGATED_MODEL
from support.project import Project


@pytest.fixture(scope="session")
def reports(tmp_path_factory):
    """The parent of the output directories `classes` and `frames`."""
    directory = tmp_path_factory.mktemp("reports")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        patch.setenv("HARNESS_CACHE", str(directory / "cache"))
        project = Project(directory)
        project.run(
            out=directory / "classes",
            datasets=[{"use": "arrays", "path": "data.npz", "pictures": True}],
            models=[
                NEGATED_MODEL,
                "nets.py:linear",
                {"use": "nets.py:linear", "label": MARKUP_LABEL},
            ],
            attacks=[FGSM, {"use": "pgd", "eps": 0.02, "only": {"model": ["linear", "negated"]}}],
            metrics=["accuracy", {"use": "latency", "repeats": 5}],
        )
        run_frames(project, out=directory / "frames", require=FRAME_REQUIREMENTS)
    return directory
