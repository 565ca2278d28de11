"""Each directory of user code keeps its own modules, search path and working directory."""

import builtins
import importlib
import os
import sys
from pathlib import Path

import pytest
import torch

from harness import BadInput
from harness.execution import isolation_check, run_context
from support.helpers import get_value
from support.project import MODEL_SOURCE

IMPORT_FORMS = {
    "statement": ("utils.py", "import utils"),
    "importlib": ("utils.py", "utils = importlib.import_module('utils')"),
    "package": ("lib/utils.py", "from lib import utils"),
    "modified_sys_path": (
        "extra/utils.py",
        "sys.path.insert(0, os.path.dirname(__file__) + '/extra'); import utils",
    ),
    "unpickled": ("utils.py", "utils = pickle.loads(b'cutils\\nSelf\\n.')"),
}


@pytest.fixture(autouse=True)
def skip_isolation_check(monkeypatch):
    """It starts a process for each directory."""
    monkeypatch.setattr(run_context, "check_isolation", lambda *_: None)


def write_directory(project, directory, sign, helper, statement):
    project.write(f"{directory}/{helper}", f"SIGN = {sign}\nclass Self:\n    SIGN = {sign}")
    source = f"""import importlib, os, pickle, sys\n{MODEL_SOURCE}
def get_sign():
    {statement}
    return utils.SIGN
def build():
    net = linear()
    net.register_forward_hook(lambda module, inputs, output: get_sign() * output)
    return net
def step(target, inputs, eps):
    return inputs + get_sign() * eps * target.evaluate(inputs).gradient.sign()
"""
    project.write(f"{directory}/nets.py", source)
    return {"use": f"{directory}/nets.py:build", "label": directory}


@pytest.mark.parametrize("form", IMPORT_FORMS.values(), ids=IMPORT_FORMS)
def test_two_directories_each_get_their_own_module(project, form):
    models = [write_directory(project, "a", 1, *form), write_directory(project, "b", -1, *form)]
    for _ in range(2):
        rows = project.run(models=models)
        assert (get_value(rows, model="a"), get_value(rows, model="b")) == (0.9, 0.05)


@pytest.mark.parametrize("form", ["statement", "importlib"])
def test_an_attack_and_a_model_alternate_between_their_modules(project, form):
    model = write_directory(project, "a", 1, *IMPORT_FORMS[form])
    write_directory(project, "b", -1, *IMPORT_FORMS[form])
    rows = project.run(models=[model], attacks=[{"use": "b/nets.py:step", "eps": 0.02}])
    assert get_value(rows, attack="step") == 0.9  # it steps against the gradient


def test_a_model_that_another_directory_changes_is_rejected(project, monkeypatch):
    monkeypatch.setattr(torch, "shared_registry", {}, raising=False)
    for name, gain in (("a", 1), ("b", -1)):
        registration = f"vars(torch).setdefault('shared_registry', {{}})['gain'] = {gain}"
        build = "build = lambda: linear(torch.shared_registry['gain'])"
        project.write(f"{name}/nets.py", f"{MODEL_SOURCE}\n{registration}\n{build}")
    monkeypatch.setattr(run_context, "check_isolation", isolation_check.check_isolation)
    models = [{"use": f"{name}/nets.py:build", "label": name} for name in "ab"]
    with pytest.raises(BadInput, match="'a' has another output in this run than when it is loaded"):
        project.run(models=models)


def test_a_worker_process_can_import_a_users_file(project):
    source = """
class Values(torch.utils.data.Dataset):
    __len__ = lambda self: 1
    __getitem__ = lambda self, index: 1.0
def build():
    loader = torch.utils.data.DataLoader(Values(), num_workers=1, multiprocessing_context="spawn")
    return linear(float(next(iter(loader))))
"""
    project.write("loading.py", MODEL_SOURCE + source)
    assert get_value(project.run(models=["loading.py:build"])) == 0.9


def test_a_directory_cannot_import_another_directorys_module(project):
    models = [write_directory(project, name, 1, *IMPORT_FORMS["statement"]) for name in "ab"]
    Path("b/utils.py").unlink()
    assert "No module named 'utils'" in project.run(models=models)["error"][1]


def test_the_callers_import_state_is_restored(project, monkeypatch):
    model = write_directory(project, "a", 1, *IMPORT_FORMS["modified_sys_path"])
    monkeypatch.syspath_prepend(project.write("caller/utils.py", "SIGN = -1").parent)
    monkeypatch.delitem(sys.modules, "utils", raising=False)
    before = importlib.import_module("utils"), list(sys.path), builtins.__import__
    assert get_value(project.run(models=[model])) == 0.9
    assert (sys.modules.pop("utils"), sys.path, builtins.__import__) == before


def test_chdir_in_a_model_file_moves_neither_outputs_nor_other_models(project, monkeypatch):
    monkeypatch.setenv("HARNESS_CACHE", "cache")
    source = f"{MODEL_SOURCE}\nbuild = lambda: linear(float(open('gain.txt').read()))"
    project.write("a/nets.py", f"import os\nos.chdir(os.path.dirname(__file__))\n{source}")
    project.write("b/nets.py", source)
    project.write("a/gain.txt", "1")
    project.write("gain.txt", "-1")
    models = [{"use": f"{name}/nets.py:build", "label": name} for name in "ab"]
    datasets = [{"use": "arrays", "path": "data.npz", "train_path": "data.npz"}]
    train = {"epochs": 1, "lr": 1e-9}
    rows = project.run(
        out="out", datasets=datasets, models=models, defenses="standard", train=train
    )
    assert rows["value"].tolist() == [0.9, 0.05]
    assert Path.cwd() == project.directory
    assert os.environ["HARNESS_CACHE"] == "cache"
    assert {path.name for path in Path("a").iterdir()} <= {"nets.py", "gain.txt", "__pycache__"}
    assert Path("out/results.csv").exists()
