"""The strength of a search in bfloat16, which is emulated if the CPU does not have it."""

import pytest
import torch

import harness
from harness.acceleration import mixed_precision


@pytest.mark.parametrize("defense", ["none", "bit-depth"])
@pytest.mark.parametrize("attack", ["pgd", "auto"])
def test_strength(benchmark, load_grid, record_row, monkeypatch, tmp_path, attack, defense):
    monkeypatch.setattr(mixed_precision, "select_dtype", lambda device: torch.bfloat16)
    entry = {"use": attack, "eps": {"linf": "2/255", "l2": 0.5}, "precision": ["mixed", "float32"]}
    grid = load_grid("robust", "robust-cnn", 150, attacks=[entry], defenses=[defense])
    options = {"out": tmp_path, "device": "cpu", "quiet": True, "debug": True}
    rows = benchmark.pedantic(harness.run, (grid,), options)
    mixed, exact = (
        round(150 * rows[rows["attack"].str.contains(name)]["value"].sum())
        for name in ("mixed", "float32")
    )
    record_row(attack=attack, defense=defense, robust_in_mixed=mixed, robust_in_float32=exact)
    assert any("mixed-precision" in p.read_text() for p in tmp_path.glob("store/cells/*.json"))
    assert mixed <= exact
