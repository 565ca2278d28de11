"""The grid file: its syntax, and the error messages for invalid input."""

import shutil

import pytest

import harness
from support.helpers import select_rows

HEAD = "datasets: [{use: arrays, path: data.npz}]\nmodels: ['nets.py:linear']\n"


def list_cells(project, text):
    return harness.run(project.write("grid.yaml", text), dry_run=True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("atacks: []", "grid.yaml:3: a grid has no key 'atacks'; did you mean 'attacks'?"),
        ("attacks:\n- pdg", "grid.yaml:4: unknown attack 'pdg'; did you mean 'pgd'?"),
        ("attacks:\n- use: pgd\n  step: 3", "grid.yaml:5: pgd has no key 'step'; did you mean 'steps'"),
        ("attacks:\n- use: pgd\n  eps: 8", "grid.yaml:5: eps 8 is above 1, but pixels are in [0, 1]; did you mean 8/255?"),
        ("attacks: [{use: pgd, eps: 0.1, step_size: 2}]", "did you mean 2/255?"),
        ("attacks: [pgd]", "needs 'eps' for linf"),
        ("attacks: [{use: pgd, eps: -1}]", "greater than or equal to 0"),
        ("attacks: [{use: pgd, eps: .nan}]", "'eps'"),
        ("attacks: [{use: pgd, eps: 1/0}]", "valid number"),
        ("attacks: [{use: pgd, eps: 0,03}]", "no key '03'"),
        ("attacks: [{use: pgd, eps:0.1}]", "put a space after the colon"),
        ("attacks: [{use: pgd, eps: 0.1, norm: l3}]", "unknown norm 'l3'"),
        ("attacks: [{use: pgd, eps: {l2: 1}, norm: linf}]", "needs 'eps' for linf"),
        ("attacks: [{use: pgd, eps: 0.1, steps: many}]", "'steps': Input should be a valid integer"),
        ("attacks: [{use: pgd, eps: 0.1, steps: []}]", "empty list"),
        ("attacks: [{eps: 0.1}]", "needs 'use: NAME'"),
        ("attacks: [{use: pgd, eps: 0.1}, {use: pgd, eps: 0.1, steps: 3}]", "same labels"),
        ("attacks: [{use: pgd, eps: 0.1, label: worst-case}]", "label is taken"),
        ("attacks: [{use: pgd, eps: 0.1, only: {model: lineer}}]", "did you mean 'linear'?"),
        ("attacks: [{use: 'gone.py:f', eps: 0.1}]", "no such file"),
        ("attacks: [{use: 'nets.py:lineer', eps: 0.1}]", "did you mean 'linear'?"),
        ("attacks: [{use: 'nets.py:linear', eps: 0.1}]", "3 positional arguments"),
        ("defenses: [none, none]", "same labels"),
        ("defenses: [{use: none, train: {epochs: 1}}]", "trains nothing"),
        ("train: {epoch: 3}", "'train' has no key 'epoch'; did you mean 'epochs'?"),
        ("train: {lr: fast}", "'train.lr'"),
        ("seeds: [0, 0]", "grid.yaml:3: 'seeds' expects distinct non-negative integers"),
        ("name: ../up", "grid.yaml:3: 'name' expects a directory name, without a path, got '../up'"),
        ("name: ..", "'name' expects a directory name"),
        ("seeds: [true]", "'seeds' expects"),
        ("seeds: []", "'seeds' expects"),
        ("train: 3", "grid.yaml:3: 'train' expects a mapping"),
        ("attacks: [{use: pgd, eps: 0.1, steps: true}]", "option 'steps' expects int, got bool True"),
        ("require:\n- metric: accuracy\n  mni: 1", "grid.yaml:5: a requirement has no key 'mni'; did you mean 'min'?"),
        ("require:\n- metric: accuracy\n  min: [1]", "grid.yaml:4: 'min' takes one value"),
        ("require:\n- metric: accuracy\n  min: high", "grid.yaml:4: 'min': Input should be a valid number"),
        ("models: []", 'duplicate key "models"'),
        ("attacks: [", "grid.yaml:"),
        ("attacks: [{use: pgd, eps: ${E}}]", "put quotes around"),
        ("name: !!python/object/apply:os.getcwd []\nseeds: x", "grid.yaml:4: 'seeds' expects distinct non-negative integers"),
        ("name: " + "[" * 30 + "]" * 30, "more than 20 levels"),
        ("name: " + "[" * 5000 + "]" * 5000, "more than 20 levels"),
        ("#" * 300_000, "at most 200,000 bytes"),
        (
            "name: [&a0 [0]" + "".join(f", &a{n + 1} [{f'*a{n}, ' * 9}]" for n in range(9)) + "]",
            "aliases expanded",
        ),
    ],
    ids=lambda text: text[:40],
)  # fmt: skip
def test_invalid_input_is_reported_before_anything_runs(project, text, message):
    project.write("grid.yaml", HEAD + text)
    result = project.run_cli("run", "grid.yaml")
    assert result.exit_code == 2
    assert message in result.stderr
    assert len(result.stderr.splitlines()) == 1
    assert not (project.directory / "reports").exists()


@pytest.mark.parametrize(("text", "location"), [("", "grid.yaml"), ("models: []", "grid.yaml:2")])
def test_a_grid_requires_a_model(project, text, location):
    with pytest.raises(harness.BadInput, match=f"{location}: 'models' expects at least one entry"):
        list_cells(project, f"datasets: digits\n{text}")


def test_too_many_cells_are_rejected_before_any_spec_is_created(project, monkeypatch):
    monkeypatch.setattr("harness.planning.sweeps.ComponentSpec", None)
    counts = list(range(1, 1001))
    attacks = [{"use": "pgd", "eps": 0.1, "steps": counts, "restarts": counts}] * 3
    with pytest.raises(harness.BadInput, match="the grid has 3,000,001 cells"):
        project.run(attacks=attacks)


def test_lists_are_axes_and_labels_name_what_is_swept(project):
    cells = list_cells(
        project,
        HEAD
        + "attacks: [{use: pgd, norm: [linf, l2], eps: [1e-3, 8/255], steps: [5, 10], restarts: 2}]",
    )
    assert set(cells["attack"]) == {"none", "pgd(steps=5)", "pgd(steps=10)"}
    assert set(cells["eps"]) == {0, 0.001, 8 / 255}
    assert len(cells) == 9


def test_an_option_typed_as_a_sequence_is_not_swept(project):
    text = HEAD.replace("data.npz", "data.npz, classes: [a, b, c]")
    assert list_cells(project, text)["dataset"].tolist() == ["arrays"]


def test_eps_per_norm(project):
    cells = list_cells(project, HEAD + "attacks: [{use: fgsm, eps: {linf: 8/255, l2: [0.5, 2]}}]")
    assert list(zip(cells["norm"], cells["eps"], strict=True))[1:] == [
        ("linf", 8 / 255),
        ("l2", 0.5),
        ("l2", 2),
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_encoding_case_and_whitespace_do_not_change_a_grid(project, encoding):
    expected = list_cells(
        project, HEAD + "attacks: [{use: pgd, norm: linf, eps: [8/255, 0.001], steps: 5}]"
    )
    text = (
        HEAD
        + "attacks:\n  - use: PGD \n    norm: L_inf\n    eps: [8 / 255, '1E-3']\n    steps: 5.0"
    )
    (project.directory / "saved.yaml").write_text(text, encoding=encoding, newline="\r\n")
    assert harness.run("saved.yaml", dry_run=True).equals(expected)


def test_only_filters_the_pairings_of_an_entry(project):
    cells = project.run(
        dry_run=True,
        models=[{"use": "nets.py:linear", "gain": [1, 2]}, {"use": "nets.py:linear", "label": "x"}],
        attacks=[
            {"use": "fgsm", "eps": 0.1, "only": {"model": ["linear"]}},
            {"use": "bim", "eps": 0.1, "only": {"model": ["linear(gain=2)", "x"]}},
        ],
    )
    assert select_rows(cells, attack="fgsm")["model"].tolist() == [
        "linear(gain=1)",
        "linear(gain=2)",
    ]
    assert select_rows(cells, attack="bim")["model"].tolist() == ["linear(gain=2)", "x"]


def test_paths_are_relative_to_the_grid_and_expand(project, monkeypatch):
    monkeypatch.setenv("HOME", str(project.directory))
    monkeypatch.setenv("STEM", "data")
    shutil.copy("data.npz", "data-3.npz")
    grid = project.write(
        "grids é/grid.yaml",
        """
        seeds: [3]
        datasets: [{use: arrays, path: ["../${STEM}.npz", "~/data-{seed}.npz"]}]
        models: ["../nets.py:linear"]
        """,
    )
    assert harness.run(grid, quiet=True)["value"].tolist() == [0.9, 0.9]
    assert (project.directory / "reports" / "grid" / "results.csv").exists()
    monkeypatch.delenv("STEM")
    with pytest.raises(harness.BadInput, match="STEM is not set"):
        harness.run(grid)


def test_incompatible_pairs_are_skipped_and_listed(project):
    project.save_data("five.npz", labels=project.labels + 2)
    project.write(
        "wide.py",
        "from torch import nn\ndef wide():\n return nn.Sequential(nn.Flatten(), nn.Linear(48, 5))",
    )
    rows = project.run(
        datasets=[
            {"use": "arrays", "path": "data.npz", "classes": ["a", "b", "c"], "label": "three"},
            {"use": "arrays", "path": "five.npz", "label": "five"},
        ],
        models=["nets.py:linear", "wide.py:wide"],
    )
    assert list(zip(rows["dataset"], rows["model"], strict=True)) == [
        ("three", "linear"),
        ("five", "wide"),
    ]
    report = (project.output_directory / "report.md").read_text()
    assert "three + wide: the model has 5 outputs, but the dataset has 3 classes" in report
    assert "five + linear: the label 4 is out of range" in report


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        ("small-cnn", "nothing would train"),
        ({"use": "small-cnn", "train": {}}, "no train split"),
        ({"use": "nets.py:linear", "task": "disparity"}, "for the task 'disparity'"),
    ],
)
def test_an_entry_that_pairs_with_nothing_is_an_error(project, model, reason):
    with pytest.raises(harness.BadInput, match=f"pairs with nothing.*{reason}"):
        project.run(models=[model])


def test_a_module_function_is_a_component(project):
    project.write("zoo/__init__.py", "")
    project.write("zoo/parts.py", "from nets import linear")
    project.write("zoo/models.py", "from .parts import linear as build")
    assert project.run(models=["zoo.models:build"])["value"].tolist() == [0.9]
    project.write("zoo/parts.py", "from nets import linear  # edited")
    assert project.run(models=["zoo.models:build"], dry_run=True)["reason"][0] == "model changed"
