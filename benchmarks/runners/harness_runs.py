"""Timed runs of the harness. `harness.run` includes reading, planning, storing and reporting."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
import torch
from core_access import load_for_attack, open_run, open_target
from entry_point import run_function
from patches import scale_dense_steps

import harness

STEREO_EPS = torch.full((1, 1, 1, 1, 1), 2 / 255)


def _run_harness(grid, directory, **options):
    return harness.run(grid, out=directory, quiet=True, device="cpu", debug=True, **options)


def time_grid(grid):
    """Return the seconds of a run, each cell's accuracy, the worst cases and the flags."""
    options = grid.pop("options", {})
    with tempfile.TemporaryDirectory() as directory:
        start = time.perf_counter()
        rows = _run_harness(grid, directory, **options)
        seconds = time.perf_counter() - start
    accuracy = rows[(rows["attack"] != "none") & (rows["metric"] == "accuracy")]
    cells = {f"{row.attack} {row.norm} {row.eps:g}": row.value for row in accuracy.itertuples()}
    worst = {name: cells.pop(name) for name in list(cells) if name.startswith("worst-case")}
    flags = sorted(set(" ".join(rows["flags"]).split()))
    return {"seconds": seconds, "accuracy": cells, "worst": worst, "flags": flags}


def time_command(grid):
    """Return the seconds of `harness run`, with its imports."""
    with tempfile.TemporaryDirectory() as directory:
        (path := Path(directory, "grid.yaml")).write_text(json.dumps(grid))
        shutil.copy("nets.py", directory)
        command, start = [sys.executable, "-m", "harness", "run", path], time.perf_counter()
        subprocess.run(command, cwd=directory, check=True, capture_output=True)
        return {"seconds": time.perf_counter() - start}


def time_run_attack(grid):
    """Return the seconds and accuracies of one call of `run_attack` per cell."""
    model, [(inputs, labels)], specs = load_for_attack(grid)
    cells, start = {}, time.perf_counter()
    for spec in specs:
        name, norm = spec.spec.label, str(spec.threat_model.norm)
        for eps in spec.budgets:
            result = harness.run_attack(model, inputs, labels, name, eps, norm, stop_early=True)
            cells[f"{name} {norm} {eps:g}"] = float(1 - result.success_rate.double().mean())
    return {"seconds": time.perf_counter() - start, "accuracy": cells}


def time_uncached_grid(grid):
    with tempfile.TemporaryDirectory() as cache:
        os.environ["HARNESS_CACHE"] = cache
        return time_grid(grid)


def fill_cache(grid):
    """Train the grid's models, so that later timings do not include training."""
    return time_grid(grid | {"attacks": []})


def time_stages(grid):
    """Return the seconds of the full run, of its planning, and of rebuilding its report."""
    with tempfile.TemporaryDirectory() as directory:
        start = time.perf_counter()
        with open_run(grid, directory) as (variants, run_cells):
            cell_count = sum(len(variant.cells) for variant in variants)
            result = {"cells": cell_count, "planning_s": time.perf_counter() - start}
            run_cells()
        result["seconds"], start = time.perf_counter() - start, time.perf_counter()
        subprocess.check_output([sys.executable, "-m", "harness", "report", directory])
        result["report_s"] = time.perf_counter() - start
        return result | {"page_mb": Path(directory, "index.html").stat().st_size / 2**20}


def time_training(grid):
    """Return each defense's epoch times and clean accuracy, with an empty cache."""
    with tempfile.TemporaryDirectory() as directory:
        os.environ["HARNESS_CACHE"] = directory
        rows = _run_harness(grid, directory)
        epochs = pd.read_csv(f"{directory}/training.csv").dropna(subset="epoch").groupby("defense")
    seconds = epochs["seconds"].agg(list).to_dict()
    return {"seconds": seconds, "accuracy": dict(zip(rows["defense"], rows["value"], strict=True))}


def time_ascent_step(grid):
    """Return the median seconds between consecutive steps of `harness.ascend`."""
    times, steps = [], grid["attacks"][0]["steps"] + 1

    def take_step(state):
        times.append(time.perf_counter())
        return state.stepped(state.eps / 30)

    with open_target(grid) as (_, inputs, create_target):
        target = create_target()
        harness.ascend(target, inputs, STEREO_EPS, norm="linf", steps=steps, move=take_step)
    return {"seconds": float(pd.Series(times).diff().median())}


def time_attack_steps(grid):
    """Return each attack's seconds per step, from the difference of two run lengths."""
    result = {}
    with open_target(grid) as (variant, inputs, create_target):
        for spec in variant.attack_specs:
            attack, options, times = spec.spec.code.function, spec.spec.options, []
            target = create_target()
            for steps in (1, 1, 1 + options["steps"]):  # the first run is a warm-up
                start = time.perf_counter()
                attack(target, inputs, STEREO_EPS, norm="linf", **options | {"steps": steps})
                times.append(time.perf_counter() - start)
            result[spec.spec.label] = (times[2] - times[1]) / options["steps"]
    return result


def measure_cells(grid):
    """Return each cell's EPE and seconds."""
    with tempfile.TemporaryDirectory() as directory:
        rows = _run_harness(grid | {"metrics": ["epe", "seconds"]}, directory)
    return {f"{row.attack} {row.norm} {row.metric}": row.value for row in rows.itertuples()}


def measure_bounds(grid):
    """Return both bounds on the accuracy, and the certifier's seconds."""
    with tempfile.TemporaryDirectory() as directory:
        rows = _run_harness(grid | {"metrics": ["accuracy", "seconds"]}, directory)
    values = rows.set_index(["metric", "attack"])["value"]
    result = {name: values["accuracy", name] for name in ("certified", "worst-case")}
    return result | {
        "seconds": values["seconds", grid["certifiers"][0]["use"]],
        "cpu_seconds": time.process_time(),
    }


def measure_dense_attacks(grid):
    """Return each attack's EPE and passes, with `auto`'s ascents `step_factor` times as long."""
    with scale_dense_steps(grid.pop("step_factor")), tempfile.TemporaryDirectory() as directory:
        rows = _run_harness(grid | {"metrics": ["epe", "passes"]}, directory)
    rows = rows[rows["attack"] != "worst-case"]
    return {f"{row.attack} {row.metric}": row.value for row in rows.itertuples()}


if __name__ == "__main__":
    run_function(globals())
