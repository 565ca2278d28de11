"""Each command as a full process."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("argument", ["--help", "list"])
def test_start_up(benchmark, time_command, record_row, argument):
    benchmark.pedantic(time_command, ("harness", argument), rounds=10)
    record_row("commands", command=argument, seconds=benchmark.stats["median"])
    assert benchmark.stats["median"] < 0.5


def test_the_other_commands(benchmark, time_command, record_row, tmp_path, monkeypatch):
    monkeypatch.setenv("HARNESS_CACHE", str(tmp_path / "cache"))
    imports = benchmark.pedantic(time_command, ("python", "-c", "import torch, timm"), rounds=3)
    record_row("commands", command="importing torch and timm", seconds=imports)
    for command, max_seconds in [
        ("init", 0.5),
        ("new-plugin harness-ripple", 0.5),
        ("schema", 2 * imports),
        ("fetch grid.yaml", 2 * imports),
        ("run grid.yaml --dry-run", 2 * imports),
        ("run grid.yaml --out out", 60),
        ("run grid.yaml --out out", 2 * imports),
        ("report out", imports),
        ("export grid.yaml --out weights", 2 * imports),
    ]:
        record_row(
            "commands",
            command=command,
            seconds=(seconds := time_command("harness", *command.split())),
        )
        assert seconds < max_seconds


def test_the_readme_example(benchmark, time_command, record_row, tmp_path, monkeypatch):
    monkeypatch.setenv("HARNESS_CACHE", str(tmp_path / "cache"))
    command = "harness", "run", Path(__file__).parents[1] / "grid.yaml"
    imports = time_command("python", "-c", "import torch, timm")
    first, second = benchmark.pedantic(time_command, command), time_command(*command)
    record_row(imports=imports, first_run=first, rerun=second)
    assert second < imports / 4


@pytest.mark.parametrize(("attack", "eps"), [("bim", 0.002), ("pgd", 0.03), ("auto", 0.015)])
def test_time_estimate(benchmark, load_grid, run_job, record_row, tmp_path, attack, eps):
    grid = load_grid("robust", "robust-cnn", 600, attacks=[{"use": attack, "eps": eps}])
    (tmp_path / "grid.yaml").write_text(json.dumps(grid))
    command = [sys.executable, "-m", "harness", "run", "grid.yaml", "--dry-run"]
    output = subprocess.check_output(command, cwd=tmp_path, text=True)
    estimate = int(re.search(r"Roughly (\d+) s", output)[1])
    actual = benchmark.pedantic(run_job, ("harness_runs.time_grid", grid))["seconds"]
    record_row(attack=attack, estimate=estimate, actual=actual)
    assert estimate / 5 < actual < 5 * estimate
