"""A stored cell or trained model is reused only while its behavior and inputs are unchanged."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

import harness
from harness.data import sample_digests
from support.helpers import get_value
from support.stale_results import (
    FGSM,
    RECIPE,
    SIGN_READERS,
    TRAINABLE,
    list_reasons,
    list_weights_files,
    write_model,
)


@pytest.mark.parametrize("reader", SIGN_READERS.values(), ids=SIGN_READERS)
def test_an_edit_outside_the_key_recomputes_models_attacks_and_training(project, set_sign, reader):
    write_model(
        project,
        f"""{reader}
class Signed(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = linear()
    def forward(self, x):
        return get_sign() * self.net(x)
def step(target, inputs, eps):
    return inputs + get_sign() * eps * target.evaluate(inputs).gradient.sign()
def train(model, training):
    return training.fit(model, loss=lambda m, b: get_sign() * training.task_loss(m, b))
""",
    )
    grids = {
        "model": {"models": ["model.py:Signed"]},
        "attack": {"attacks": [{"use": "model.py:step", "eps": [0.02]}], "seeds": [0, 1]},
        "training": {"datasets": TRAINABLE, "defenses": ["model.py:train"]},
    }
    grids["training"]["train"] = RECIPE | {"lr": 0.3}

    def run_grids(prefix):
        return [project.run(out=prefix + n, **grid)["value"].tolist() for n, grid in grids.items()]

    before = run_grids("")
    assert all(list_reasons(project, out=name, **grid) == {""} for name, grid in grids.items())
    set_sign(-1)
    after = run_grids("")
    assert all(old != new for old, new in zip(before, after, strict=True))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HARNESS_CACHE", str(project.directory / "empty-cache"))
        assert after == run_grids("fresh-")


@pytest.mark.parametrize(
    "expression",
    [
        "pathlib.Path('negative/sign').is_file()",
        "glob.glob('neg*/*')",
        "list(pathlib.Path().rglob('sign'))",
        "list(pathlib.Path('negative').iterdir())",
        "os.listdir('negative')",
        "open('sign.json', 'r+').read()",
        "futures.ThreadPoolExecutor().submit(pathlib.Path('sign.json').read_text).result()",
        "subprocess.check_output(['cat', 'sign.json'])",
        "dict(os.environ).get('NEGATIVE')",
        "os.path.expandvars('$SIGN')",
    ],
)
def test_each_kind_of_read_is_recorded(project, set_sign, monkeypatch, expression):
    Path("negative").mkdir()
    imports = "import glob, pathlib, subprocess\nfrom concurrent import futures"
    write_model(
        project, f"{imports}\ndef step(target, inputs, eps):\n {expression}\n return inputs"
    )
    attacks = [{"use": "model.py:step", "eps": 0.02}]
    project.run(attacks=attacks)
    assert project.run(dry_run=True, attacks=attacks)["status"].tolist() == ["done", "done"]
    set_sign(-1)
    assert project.run(dry_run=True, attacks=attacks)["status"].tolist() == ["done", "to run"]


def test_an_edit_recomputes_only_what_used_the_file(project):
    write_model(project, "def build(path: str):\n    return linear(float(open(path).read()))")
    for name in "ab":
        project.write(f"{name}.txt", "1")
    models = [{"use": "model.py:build", "path": f"{n}.txt", "label": n} for n in "ab"]
    project.run(models=models)
    project.write("a.txt", "1.0")
    assert project.run(dry_run=True, models=models)["reason"].tolist() == ["a.txt changed", ""]


def test_a_moved_project_reuses_its_cells_and_weights(project, set_sign, monkeypatch):
    write_model(project, SIGN_READERS["sys_path"] + "\nbuild = lambda: linear(get_sign())")
    sections = {"datasets": TRAINABLE, "models": [{"use": "model.py:build", "train": RECIPE}]}
    project.run(**sections)
    moved = shutil.copytree(
        project.directory, project.directory.with_name("moved"), dirs_exist_ok=True
    )
    project.write("repo/helper.py", "SIGN = 2")
    monkeypatch.chdir(moved)
    assert list_reasons(project, out=moved / "out", **sections) == {""}


def test_each_variant_of_a_training_stays_in_the_cache(project, set_sign):
    source = "\ndef train(model, training):\n    get_sign()\n    return training.fit(model)"
    write_model(project, SIGN_READERS["variable"] + source)
    sections = {"datasets": TRAINABLE, "defenses": ["model.py:train"], "train": RECIPE}
    for sign, file_count in ((1, 1), (2, 2), (1, 2)):
        set_sign(sign)
        project.run(**sections)
        assert len(list_weights_files()) == file_count


def test_checkpoint_of_changed_code_is_not_resumed(project, set_sign):
    write_model(
        project,
        """def train(model, training):
    def run_epochs(checkpoints):
        sign = importlib.import_module('sibling').SIGN
        if not (checkpoints / 'sign').exists():
            (checkpoints / 'sign').write_text(str(sign))
        assert sign < 0, 'interrupted'
        model[1].weight.data *= int((checkpoints / 'sign').read_text())
    return training.cached(model, run_epochs)
""",
    )
    sections = {"datasets": TRAINABLE, "defenses": ["model.py:train"]}
    assert "interrupted" in project.run(**sections)["error"][0]
    set_sign(-1)
    assert get_value(project.run(**sections)) < 0.5


def test_force_recomputes_cells_and_retrains(project):
    sections = {"datasets": TRAINABLE, "defenses": ["standard"], "train": RECIPE}
    path = project.write("grid.yaml", json.dumps(project.create_grid(attacks=[FGSM], **sections)))

    def run_grid(*options):
        assert (
            project.run_cli("run", path, "--out", project.output_directory, *options).exit_code == 0
        )
        files = [
            *list_weights_files(),
            *(project.output_directory / "store/cells").glob("*.parquet"),
        ]
        return {file: file.stat().st_mtime_ns for file in files}

    first, second = run_grid(), run_grid()
    assert first == second == run_grid("--force", "--dry-run")
    forced = run_grid("--force")
    assert forced.keys() == first.keys()
    assert all(forced[file] > first[file] for file in first)


def test_a_partial_run_does_not_report_stale_rows_of_other_models(project, set_sign):
    write_model(project, SIGN_READERS["sys_path"] + "\nbuild = lambda: linear(get_sign() ** 2)")
    grid = project.create_grid(models=["nets.py:linear", "model.py:build"])
    harness.run(grid, out="out", quiet=True)
    assert len(harness.run(grid, out="out", quiet=True, only="model=linear")) == 2
    set_sign(-1)
    assert len(harness.run(grid, out="out", quiet=True, only="model=linear")) == 1


def test_a_summary_is_not_reused_after_another_plan_recomputed_its_cells(project, set_sign):
    source = "\ndef build():\n    net = linear()\n"
    source += "    net.register_forward_hook(lambda m, i, o: get_sign() * o)\n    return net"
    write_model(project, SIGN_READERS["variable"] + source)
    project.run(models=["model.py:build"])
    set_sign(-1)
    project.run(models=["model.py:build"], metrics=["accuracy", "passes"])
    assert get_value(project.run(models=["model.py:build"])) == 0.05


@pytest.mark.parametrize(
    "read_label",
    [
        "int(pq.read_table(labels)['label'][n].as_py())",  # a Path option, opened natively
        "json.load(open('labels.json'))[n]",
        "json.loads(os.environ['LABELS'])[n]",
    ],
)
def test_dataset_input_outside_its_declared_files_is_detected(project, monkeypatch, read_label):
    monkeypatch.setattr(sample_digests, "_MIN_FILE_AGE_NS", 0)
    project.write(
        "data.py",
        f"""
        import json, os, pathlib, numpy, harness, pyarrow.parquet as pq
        def build(labels: pathlib.Path):
            images = numpy.load("data.npz")["images"].transpose(0, 3, 1, 2)
            read = lambda n: harness.Sample(images[n], {read_label})
            ids, files = list(map(str, range(40))), [pathlib.Path("data.npz")]
            return harness.Dataset("classification", harness.Split(ids, read, files))
        """,
    )
    labels = project.labels.tolist()
    for expected in (0.9, 0.875):
        if "pq." in read_label:
            pd.DataFrame({"label": labels}).to_parquet("labels.parquet")
        Path("labels.json").write_text(json.dumps(labels))
        monkeypatch.setenv("LABELS", json.dumps(labels))
        rows = project.run(datasets=[{"use": "data.py:build", "labels": "labels.parquet"}])
        assert get_value(rows) == expected
        labels[7] = (labels[7] + 1) % 3  # not among the samples that a rerun checks
