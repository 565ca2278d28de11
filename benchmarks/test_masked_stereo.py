"""On masked stereo models, `auto` reaches the error of a hand-written surrogate, or is flagged."""

from pathlib import Path

import pytest

import harness

GRID = Path(__file__).parent / "grids" / "masked-stereo.yaml"


@pytest.mark.parametrize("model", ["anynet", "raft", "block"])
def test_auto_matches_the_surrogate(benchmark, data_directory, record_row, tmp_path, model):
    options = {"out": tmp_path, "only": [f"model={model}"], "quiet": True, "debug": True}
    rows = benchmark.pedantic(harness.run, (GRID,), options).query("metric == 'epe'")
    errors, flags = (rows.set_index("attack")[name] for name in ("value", "flags"))
    record_row(model=model, flags=flags["auto"], **errors.drop("worst-case"))
    assert errors["auto"] >= 0.95 * errors["by-hand"] or flags["auto"]
