"""The public API, cache keys and per-sample results equal those recorded in `pins/`."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

import harness
from harness_dda.bank import Bank
from harness_dda.defenses import dda
from pins import record
from support.project import ROOT


def read_pin(name):
    return json.loads((record.DIRECTORY / f"{name}.json").read_text())


def test_public_names_keep_their_parameters_and_fields():
    actual = record.describe_api()
    for name, expected in read_pin("api").items():
        assert actual[name].split()[: len(expected.split())] == expected.split(), name


def test_built_in_models_keep_their_digests(tmp_path):
    assert record.hash_model_structures(tmp_path) == read_pin("models")


@pytest.mark.parametrize("name", record.GRIDS)
def test_cells_keep_their_keys_and_records(tmp_path, name):
    actual, expected = record.run_grid(name, tmp_path), read_pin(name)
    assert actual.keys() == expected.keys()
    for label, cell in expected.items():
        assert (actual[label]["key"], actual[label]["fooled"]) == (cell["key"], cell["fooled"])
        if " auto " not in label:  # which point its queries end at depends on rounding
            np.testing.assert_allclose(actual[label]["size"], cell["size"], atol=5e-3)


def test_a_released_cache_and_bank_are_reused(tmp_path, monkeypatch):
    fixture = shutil.copytree(ROOT / "tests/stores/trained", tmp_path / "trained")
    shutil.copy(ROOT / "tests/stores/net.py", tmp_path)
    monkeypatch.setitem(dda.__kwdefaults__, "share", 1)  # the default of that release
    monkeypatch.setenv("HARNESS_CACHE", str(fixture / "cache"))
    stored_files = {path: path.read_bytes() for path in fixture.rglob("*.safetensors")}
    expected = pd.read_csv(fixture / "out/results.csv")["value"].tolist()
    options = {"out": fixture / "out", "device": "cpu", "quiet": True}
    assert set(harness.run(fixture / "grid.yaml", dry_run=True, **options)["status"]) == {"done"}
    assert harness.run(fixture / "grid.yaml", **options)["value"].tolist() == expected
    assert {path: path.read_bytes() for path in fixture.rglob("*.safetensors")} == stored_files
    bank = Bank.load(*fixture.rglob("bank.safetensors"))
    assert (bank.perturbations.shape, bank.norm, bank.eps) == ((8, 1, 8, 8), "linf", 0.1)
