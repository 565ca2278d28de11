import gc
import os

import pytest
import torch
from hypothesis import settings

from support.project import DATA_DIRECTORY, Project

pytest_plugins = ["support.skip_policy"]

settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")

if "PYTEST_XDIST_WORKER" in os.environ:  # threads of several processes contend for the cores
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


def pytest_collection_finish():
    gc.freeze()  # or each full collection would traverse the objects of every imported library


def pytest_unconfigure():
    gc.unfreeze()  # or native libraries report the frozen objects as leaks


@pytest.fixture(autouse=True)
def isolate_environment(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("HARNESS_CACHE", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setenv("COLUMNS", "160")
    # Skips the wait for the disk. A Python function would be traced as a dependency of the cells.
    monkeypatch.setattr(os, "fsync", os.fstat)
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def data_directory():
    if not DATA_DIRECTORY.is_dir():
        pytest.skip(f"the real data is not in {DATA_DIRECTORY}; set HARNESS_DATA")
    return DATA_DIRECTORY


@pytest.fixture(scope="session")
def reference_directory(data_directory):
    if not (directory := data_directory.parent / "reference").is_dir():
        pytest.skip(f"the golden files are not in {directory}, the sibling of HARNESS_DATA")
    return directory


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Project(tmp_path)
