"""Chunks, shards, workers and fault tolerance."""

import errno
import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack

import distributed
import pandas as pd
import pytest
import torch
from PIL import Image

import harness
from harness import BadInput, read_image
from harness.execution.dask_worker import check_versions
from harness.storage.store import Store
from support.helpers import select_rows

ATTACKS = """
import os, signal, time
from pathlib import Path

def log_calls(target, inputs, eps):
    with Path(__file__).with_name("calls").open("a") as calls:
        calls.write(f"{len(inputs)}\\n")
    return (inputs + eps * target.evaluate(inputs).gradient.sign()).clamp(0, 1)

def crash_once(target, inputs, eps):
    if (marker := Path(__file__).with_name("crash-marker")).exists():
        marker.unlink()
        os.kill(os.getpid(), signal.SIGKILL)
    return inputs + eps

def crash(target, inputs, eps):
    os.kill(os.getpid(), signal.SIGKILL)

def hang(target, inputs, eps):
    time.sleep(600)

def train(model, training):
    def update_weights(directory):
        with Path(__file__).with_name("trainings").open("a") as log:
            log.write("once\\n")
        model[1].weight.data += 0.1 * torch.randn_like(model[1].weight)

    import torch
    return training.cached(model, update_weights)
"""
PGD = {"use": "pgd", "eps": [0.01, 0.02], "steps": 5}


@pytest.fixture
def project(project):
    project.write("custom.py", ATTACKS)
    return project


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr("harness.execution.scheduler._CHUNK_SAMPLES", 12)


def test_chunked_cell_equals_the_unchunked_cell(project, monkeypatch):
    grid = {"attacks": [PGD, {"use": "fmn", "eps": 0.02}], "defenses": ["none", "gaussian-noise"]}
    expected = project.run(out=project.directory / "full", **grid)
    monkeypatch.setattr("harness.execution.scheduler._CHUNK_SAMPLES", 12)
    pd.testing.assert_frame_equal(project.run(**grid), expected)
    assert not list((project.output_directory / "store/cells").glob("*-*"))


def test_cell_resumes_from_its_last_chunk_after_a_full_disk(project, small_chunks, monkeypatch):
    grid = project.write(
        "g.yaml",
        json.dumps(project.create_grid(attacks=[{"use": "custom.py:log_calls", "eps": 0.02}])),
    )
    write = Store.write_cell

    def write_until_disk_full(self, key, records, provenance):
        if key.endswith("-24-36") and provenance["labels"]["eps"]:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        write(self, key, records, provenance)

    with monkeypatch.context() as patch:
        patch.setattr(Store, "write_cell", write_until_disk_full)
        result = project.run_cli("run", grid, "--out", project.output_directory)
    assert result.exit_code == 1 and "Finished cells are kept" in result.stderr
    (project.directory / "calls").unlink()
    assert project.run_cli("run", grid, "--out", project.output_directory).exit_code == 0
    assert (project.directory / "calls").read_text().split() == ["11", "4"]


def test_out_of_memory_halves_the_batch_size_and_retries(project):
    def allocate_per_batch(target, inputs, eps):
        torch.empty(2**60 if len(inputs) > 5 else 1, dtype=torch.uint8)
        return (inputs + eps * target.evaluate(inputs).gradient.sign()).clamp(0, 1)

    rows = project.run(
        attacks=[{"use": use, "eps": 0.02} for use in (allocate_per_batch, "fgsm")], batch_size=32
    )
    assert rows["value"][1] == rows["value"][2] < rows["value"][0]


def test_shards_merge_from_one_or_several_directories(project):
    trained = {"use": "nets.py:linear", "label": "trained", "train": {"epochs": 1}}
    grid = project.create_grid(
        datasets=[{"use": "arrays", "path": "data.npz", "train_path": "data.npz"}],
        models=["nets.py:linear", trained],
        defenses=["none", "bit-depth"],
        attacks=[PGD],
    )
    expected = harness.run(grid, out="full", quiet=True)
    shards = [harness.run(grid, out=f"shard{n}", shard=f"{n}/2", quiet=True) for n in (1, 2)]
    assert [set(select_rows(p, model="trained")["defense"]) for p in shards] == [
        {"none", "bit-depth"},
        set(),
    ]
    assert project.run_cli("report", "shard1", "shard2", "--out", "merged").exit_code == 0
    assert pd.read_csv("merged/results.csv").equals(pd.read_csv("full/results.csv"))
    with Store(project.directory / "shard1").lock_run("1/2"):
        assert harness.run(grid, out="shard1", shard="2/2", quiet=True).equals(expected)
    with pytest.raises(BadInput, match="I from 1 to N"):
        harness.run(grid, shard="0/2")


def test_cluster_matches_a_local_run_when_a_worker_is_killed(project, small_chunks):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
    grid = project.create_grid(
        datasets=[{"use": "arrays", "path": "data.npz", "train_path": "data.npz"}],
        defenses=["none", "custom.py:train"],
        attacks=[PGD, {"use": "custom.py:crash_once", "eps": 0.02}],
        metrics=["accuracy", {"use": "latency", "repeats": 5}],
    )
    with ExitStack() as processes:

        def start_dask(name, *arguments):
            (directory := project.directory / name).mkdir()
            command = [sys.executable, "-m", "dask", *arguments, "--host", "127.0.0.1"]
            command += ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
            environment = os.environ | {"HARNESS_CACHE": str(directory)}
            process = subprocess.Popen(
                command, cwd=directory, env=environment, stderr=subprocess.DEVNULL
            )
            processes.enter_context(process)
            processes.callback(process.kill)
            return process

        start_dask("scheduler", "scheduler", "--port", port)
        options = f"127.0.0.1:{port}", "--nthreads", "1", "--no-nanny"
        workers = [start_dask(name, "worker", *options) for name in "ab"]
        with distributed.Client(f"127.0.0.1:{port}") as client:
            client.wait_for_workers(2)
        project.write("crash-marker", "")
        actual = harness.run(grid, out="cluster", scheduler=f"127.0.0.1:{port}", quiet=True)
        assert sorted(worker.poll() or 0 for worker in workers) == [-9, 0]
    expected = harness.run(grid, out="local", quiet=True)
    assert set(actual["status"]) == {"ok"} and len(select_rows(actual, metric="latency")) == 2
    assert select_rows(actual, metric="accuracy").equals(select_rows(expected, metric="accuracy"))
    assert (project.directory / "trainings").read_text() == "once\n"


def test_timeout_fails_only_the_hanging_cell(project):
    attacks = [{"use": "custom.py:hang", "eps": 0.02}, PGD]
    grid = project.create_grid(models=[project.model], attacks=attacks)
    rows = harness.run(grid, out=project.output_directory, timeout=4, quiet=True)
    assert list(select_rows(rows, attack="hang")["error"]) == [
        "it took longer than the timeout of 4 s"
    ]
    assert set(select_rows(rows, attack="pgd")["status"]) == {"ok"}


def test_a_cell_that_kills_its_process_fails_on_resuming_and_blocks_nothing(project):
    grid = project.create_grid(attacks=[{"use": "custom.py:crash", "eps": 0.02}, PGD])
    project.write("script.py", f"import harness\nharness.run({grid}, out='out')")
    assert [subprocess.run([sys.executable, "script.py"]).returncode for _ in "12"] == [-9, 0]
    rows = pd.read_csv("out/results.csv")
    assert "its process died" in select_rows(rows, attack="crash")["error"].item()
    assert set(select_rows(rows, attack="pgd")["status"]) == {"ok"}


def test_worker_with_mismatched_versions_is_rejected_by_name():
    with pytest.raises(BadInput, match=r"the worker gpu7 has torch 2\.6\.0, not 2\.7\.0"):
        check_versions("gpu7", {"torch": "2.6.0", "extra": "1"}, {"torch": "2.7.0"})


def test_a_dry_run_estimates_only_what_is_left_and_fetch_computes_nothing(project, monkeypatch):
    grid = project.write("g.yaml", json.dumps(project.create_grid(attacks=[PGD])))
    assert (
        "3 cells" in project.run_cli("fetch", grid).stdout
        and not (project.directory / "reports").exists()
    )
    # A pass over the 40 samples takes 4 s; there are 3 predictions (0.7 each) and 10 PGD steps.
    monkeypatch.setattr("harness.cli.time_estimate.perf_counter", iter([0, 4]).__next__)
    assert "Roughly 48 s" in project.run_cli("run", grid, "--dry-run").stdout
    project.run_cli("run", grid)
    assert "Roughly" not in project.run_cli("run", grid, "--dry-run").stdout


def test_oversized_image_is_rejected_before_decoding(tmp_path):
    Image.new("1", (8200, 8200)).save(tmp_path / "huge.png")
    with pytest.raises(BadInput, match=r"huge\.png has more than the 67,108,864 pixels"):
        read_image(tmp_path / "huge.png", "RGB")
