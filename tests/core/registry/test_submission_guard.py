"""A submission runs only registered components and its own functions, without the test split."""

import json
from pathlib import Path

import pytest
import torch

import harness
from harness import BadInput
from support.helpers import get_value
from support.project import MODEL_SOURCE


@pytest.fixture(autouse=True)
def skip_isolation_check(monkeypatch):
    monkeypatch.setattr("harness.execution.run_context.check_isolation", lambda *_: None)


def run_submission(project, dry_run=False, **sections):
    path = project.write("entry/submission.yaml", json.dumps({"author": "A"} | sections))
    return harness.run(
        project.create_grid(), out="out", submissions=[path], dry_run=dry_run, quiet=True
    )


@pytest.mark.parametrize(
    "use",
    [
        "os:makedirs",
        "local.py:os.makedirs",
        "local.py:makedirs",
        "local.py:bound",
        "local:makedirs",
        "../tool.py:create",
        "tool:create",
        "link.py:create",
        ".venv/site-packages/tool.py:create",
    ],
)
def test_a_submission_cannot_call_other_code(project, monkeypatch, use):
    tool = "import os\nos.makedirs('marker')\ndef create(name): pass"
    monkeypatch.syspath_prepend(project.write("tool.py", tool).parent)
    project.write("entry/.venv/site-packages/tool.py", tool)
    source = "import os, functools\nfrom os import makedirs\nbound = functools.partial(makedirs)"
    project.write("entry/local.py", source)
    Path("entry/link.py").symlink_to(project.directory / "tool.py")
    entry = {"use": use, "name": "marker"}
    nested = {"use": "dda", "upstream": {"dataset": entry, "model": "small-cnn"}}
    for sections in ({"models": [entry]}, {"defenses": [nested]}):
        with pytest.raises(BadInput, match="registered names and functions defined in its own"):
            run_submission(project, dry_run=True, **sections)
    assert not Path("marker").exists()


@pytest.mark.parametrize("use", ["local.py:build", "local:build", "local.py:Net", "local.py:bound"])
def test_a_submission_uses_its_own_functions(project, use):
    source = f"""import functools\n{MODEL_SOURCE}
def build():
    return linear()
class Net(nn.Sequential):
    def __init__(self):
        super().__init__(linear())
bound = functools.partial(linear, 2.0)
"""
    project.write("entry/local.py", source)
    assert (
        get_value(run_submission(project, models=[{"use": use, "label": "new"}]), model="new")
        == 0.9
    )


def test_a_submission_cannot_read_environment_variables(project, monkeypatch):
    monkeypatch.setenv("TOKEN", "secret")
    with pytest.raises(BadInput, match=r"cannot use \$\{TOKEN\}"):
        run_submission(project, models=[{"use": "small-cnn", "weights": "${TOKEN}"}])


@pytest.mark.parametrize("kind", ["models", "defenses"])
def test_a_submission_does_not_get_the_test_split(project, kind):
    source = f"""{MODEL_SOURCE}
def check(dataset):
    assert dataset.test.ids == ["hidden"] and not dataset.test.files and not dataset.test.tags
    inputs, truth = dataset.test.read(0)
    assert inputs.shape == (3, 4, 4) and not inputs.any() and truth is None
    assert len(dataset.classes) == 3
models = lambda dataset: check(dataset) or linear()
defenses = lambda model, dataset: check(dataset) or model
"""
    project.write("entry/local.py", source)
    rows = run_submission(project, **{kind: [f"local.py:{kind}"]})
    assert rows["value"].tolist() == [0.9, 0.9]


@pytest.mark.parametrize("path", ["../data.npz", "ABSOLUTE", "~/x", "link", "seed{seed}", "tree"])
def test_a_submission_cannot_name_paths_outside_its_directory(project, path):
    project.write("entry/tree/inner", "")
    for name in ("link", "seed0", "tree/link"):
        Path("entry", name).symlink_to(project.directory / "data.npz")
    path = path.replace("ABSOLUTE", str(project.directory / "data.npz"))
    upstream = {"dataset": {"use": "arrays", "path": path}, "model": "small-cnn"}
    nested = {"use": "chain", "of": [{"use": "dda", "upstream": upstream}]}
    for sections in ({"models": [{"use": "small-cnn", "weights": path}]}, {"defenses": [nested]}):
        with pytest.raises(BadInput, match="paths must be inside its own directory"):
            run_submission(project, dry_run=True, **sections)


def test_a_submission_reads_paths_inside_its_directory(project):
    project.write("entry/local.py", MODEL_SOURCE)
    torch.save(project.model.state_dict(), "entry/weights.pt")
    Path("entry/link.pt").symlink_to("weights.pt")
    entry = {"use": "local.py:linear", "weights": "../entry/link.pt", "label": "new"}
    assert get_value(run_submission(project, models=[entry]), model="new") == 0.9
