import json

import pandas as pd
import pytest
import safetensors.torch
import torch

from harness import Component, cache_folder, hookimpl
from support.helpers import get_value, select_rows

DEFENSE = """
import os

import torch

def noisy(model, training):
    def loss(model, batch):
        with open("batches.log", "a") as log:
            print(len(batch.ids), file=log)
        if os.path.getsize("batches.log") == int(os.environ.get("STOP_AT", -1)):
            raise KeyboardInterrupt
        return training.task_loss(model, batch)

    def transform(batch):
        return (batch.inputs + 0.1 * torch.randn_like(batch.inputs)).clamp(0, 1)

    return training.fit(model, transform=transform, loss=loss)
"""
RECIPE = {"epochs": 3, "batch_size": 64, "lr": 0.01, "limit": 640}


def list_weight_files():
    return sorted(cache_folder("trained").glob("*/weights.safetensors"))


def run_defense(project, **options):
    project.write("defense.py", DEFENSE)
    grid = {"datasets": ["digits"], "models": ["small-cnn"], "train": RECIPE}
    return project.run(**grid | {"defenses": ["defense.py:noisy"]} | options)


def count_batches(project):
    return len((project.directory / "batches.log").read_text().split())


@pytest.mark.parametrize(
    "recipe", [{}, {"optimizer": "SGD", "lr": 0.1, "schedule": "cosine"}, {"optimizer": "adamw"}]
)
def test_training_reaches_high_accuracy_on_digits(project, recipe):
    models = [{"use": "small-cnn", "train": {"epochs": 8, "batch_size": 32, "lr": 3e-3} | recipe}]
    assert get_value(project.run(datasets=["digits"], models=models)) > 0.85


def test_a_dry_run_trains_nothing(project):
    assert run_defense(project, dry_run=True)["reason"].tolist() == ["the model has to be trained"]
    assert not list_weight_files()


def test_trained_weights_are_shared_between_grids_and_keyed_by_their_recipe(project):
    first = run_defense(project)
    assert run_defense(project, out="second").equals(first)
    assert count_batches(project) == 30
    run_defense(project, defenses=[{"use": "defense.py:noisy", "train": {"epochs": 1}}])
    assert count_batches(project) == 40


def test_an_interrupted_training_resumes_to_the_same_weights(project, monkeypatch):
    monkeypatch.setenv("STOP_AT", str(3 * 25))  # three bytes a batch: in the third epoch
    with pytest.raises(KeyboardInterrupt):
        run_defense(project)
    run_defense(project)
    assert count_batches(project) == 25 + 10
    resumed = safetensors.torch.load_file(*list_weight_files())
    monkeypatch.setenv("HARNESS_CACHE", str(project.directory / "fresh"))
    run_defense(project)
    uninterrupted = safetensors.torch.load_file(*list_weight_files())
    torch.testing.assert_close(uninterrupted, resumed, atol=0, rtol=0)


def test_defenses_reuse_one_base_model(project):
    models = [{"use": "small-cnn", "train": RECIPE}]
    rows = run_defense(project, models=models, defenses=["none", "defense.py:noisy"])
    assert len(list_weight_files()) == 2
    assert get_value(rows, defense="noisy") > get_value(rows, defense="none")


def test_untrained_model_is_skipped_without_a_training_defense(project):
    models = ["small-cnn", {"use": "small-cnn", "label": "base", "train": {"epochs": 1}}]
    cells = run_defense(project, models=models, defenses=["none", "defense.py:noisy"], dry_run=True)
    assert select_rows(cells, model="small-cnn")["defense"].tolist() == ["noisy"]


def test_validation_chooses_the_best_epoch(project):
    def train_with_validation(epochs):
        recipe = {"epochs": epochs, "limit": 120, "validation": 0.75, "lr": 0.01, "batch_size": 10}
        existing_files = set(list_weight_files())
        project.run(datasets=["digits"], models=[{"use": "small-cnn", "train": recipe}])
        [path] = set(list_weight_files()) - existing_files
        history = json.loads(path.with_name("history.json").read_text())
        return safetensors.torch.load_file(path), history

    selected_weights, history = train_with_validation(25)
    losses = [epoch["validation"] for epoch in history["epochs"]]
    best_epoch = losses.index(min(losses)) + 1
    assert best_epoch < 25
    torch.testing.assert_close(train_with_validation(best_epoch)[0], selected_weights)


def test_nan_loss_fails_only_its_defense(project):
    def nan_loss(model, training):
        return training.fit(model, loss=lambda net, batch: net(batch.inputs).sum() * torch.nan)

    rows = run_defense(project, defenses=[nan_loss, "defense.py:noisy"])
    assert "the loss became nan in epoch 1" in select_rows(rows, defense="nan_loss")["error"].item()
    assert get_value(rows, defense="noisy") > 0.5


def test_training_on_another_dataset(project):
    project.save_data("train.npz")
    datasets = [
        {"use": "arrays", "path": "data.npz", "label": "tested"},
        {"use": "arrays", "path": "data.npz", "train_path": "train.npz", "label": "source"},
    ]
    recipe = {"dataset": "source", "epochs": 100, "lr": 0.01}
    rows = project.run(datasets=datasets, models=[{"use": "small-cnn", "train": recipe}])
    assert len(list_weight_files()) == 1
    assert get_value(rows, dataset="tested") > 0.8


def test_cached_weights_keep_their_training_history_in_reports(project):
    run_defense(project)
    run_defense(project, out="second")
    curves = pd.read_csv(project.directory / "second" / "training.csv")
    assert curves.equals(pd.read_csv(project.output_directory / "training.csv"))
    assert curves["epoch"].tolist() == [1, 2, 3]
    assert curves["loss"].is_monotonic_decreasing
    assert f"{curves['seconds'].sum():.1f}" in (project.output_directory / "report.md").read_text()


def test_exported_weights_load_as_model_weights(project):
    model = {"use": "cifar-resnet", "depth": 8, "normalize": {"mean": 0.5, "std": 0.3}}
    chain = {"use": "chain", "of": ["standard", "bit-depth"], "label": "../a b"}
    grid = {"datasets": ["digits"], "models": [model], "train": RECIPE, "defenses": [chain]}
    project.write("grid.yaml", json.dumps(grid))
    result = project.run_cli("export", "grid.yaml", "--out", "files")
    assert result.exit_code == 2
    assert "run the grid first" in result.output
    expected = get_value(project.run(**grid))
    assert project.run_cli("export", "grid.yaml", "--out", "files").exit_code == 0
    [file] = (project.directory / "files").iterdir()
    overrides = {"models": [model | {"weights": file}], "defenses": ["bit-depth"]}
    assert get_value(project.run(**grid | overrides)) == expected > 0.5


def test_custom_loop_is_cached_and_timed(project):
    calls = []

    def custom_loop(model, training):
        def train(directory):
            calls.append(sum(len(batch.ids) for batch in training.batches(0)))
            model[-1].bias.data[3] = 1000

        return training.cached(model, train)

    class Plugin:
        @hookimpl
        def harness_defenses(self):
            return [Component("custom_loop", "", custom_loop, "1")]

    options = {"defenses": ["custom_loop"], "plugins": [Plugin()]}
    rows = [run_defense(project, out=name, **options) for name in "ab"]
    assert calls == [640]
    assert get_value(rows[0]) == get_value(rows[1]) == pytest.approx(0.1, abs=0.01)
    assert pd.read_csv("b/training.csv")["seconds"].item() > 0
