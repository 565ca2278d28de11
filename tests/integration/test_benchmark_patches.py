"""The benchmarks' baselines patch private names, which must follow every rename."""

import runpy

import pytest

from support.project import ROOT

PATCHES = runpy.run_path(ROOT / "benchmarks/runners/patches.py")


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("disable_optimizations", ()),
        ("replace_linearization", (None, None)),
        ("scale_dense_steps", (2,)),
        ("limit_chunk_size", (2,)),
    ],
)
def test_patch_targets_exist(name, arguments):
    with PATCHES[name](*arguments):  # raises AttributeError for a missing target
        pass
