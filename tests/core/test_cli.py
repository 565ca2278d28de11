import ast
import json
import shutil
import subprocess
import sys

import pandas as pd
import pytest
from typer.main import get_command

import harness
from harness import BadInput, Component, hookimpl
from harness.cli.app import app
from harness.registry.discovery import Registry
from harness.utils.formatting import format_eps
from support.helpers import get_value, select_rows
from support.project import ROOT
from support.stereo import compute_row_median_epe


def write_grid(project, **sections):
    project.write("grid.yaml", json.dumps(project.create_grid(**sections)))


def list_imported_packages(*arguments, exit_status=0):
    command = [sys.executable, "-X", "importtime", "-m", "harness", *arguments]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == exit_status
    return {line.rpartition("|")[2].strip().split(".")[0] for line in process.stderr.splitlines()}


def test_a_run_that_trains_exits_without_leak_reports(project):
    datasets = [{"use": "arrays", "path": "data.npz", "train_path": "data.npz"}]
    grid = project.create_grid(datasets=datasets, defenses=["standard"], train={"epochs": 1})
    command = [sys.executable, "-m", "harness", "run", project.write("g.yaml", json.dumps(grid))]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "leaked" not in process.stderr


def test_help_list_and_report_import_only_what_they_need(project):
    assert not {"torch", "pandas", "pluggy", "pydantic"} & list_imported_packages("--help")
    listing = list_imported_packages("list")
    assert "pluggy" in listing
    assert not {"torch", "pandas", "numpy"} & listing
    project.run()
    assert not {"torch", "pluggy"} & list_imported_packages("report", "out")


@pytest.mark.parametrize("text", ["models: [", "datasets: digits\nmodels: small-cnn\nseeds: x"])
def test_an_invalid_grid_is_rejected_without_importing_torch(project, text):
    packages = list_imported_packages("run", project.write("grid.yaml", text), exit_status=2)
    assert "ruamel" in packages
    assert not {"torch", "pandas", "numpy"} & packages


def test_every_import_in_the_stub_is_a_public_name():
    imports = ast.parse((ROOT / "harness/__init__.pyi").read_text("utf-8")).body[1:]
    assert sorted(alias.asname for node in imports for alias in node.names) == harness.__all__


def test_the_commands_have_their_documented_names():
    expected = {"run", "report", "init", "fetch", "new-plugin", "schema", "export", "list"}
    assert set(get_command(app).commands) == expected


def test_run_prints_a_table_and_writes_the_report(project):
    write_grid(project, attacks=[{"use": "fgsm", "eps": ["2/255", 0.02]}])
    assert "3 cells: 0 done, 3 to run" in project.run_cli("run", "grid.yaml", "--dry-run").stdout
    assert not (project.directory / "reports").exists()
    result = project.run_cli("run", "grid.yaml")
    assert result.exit_code == 0
    assert "model defense attack clean 2/255 0.02" in " ".join(result.stdout.split())
    directory = project.directory / "reports" / "grid"
    rows = pd.read_csv(directory / "results.csv")
    columns = "dataset model defense attack norm eps seed metric value ci_low ci_high n status"
    assert list(rows.columns[:13]) == columns.split()
    assert rows["attack"].tolist() == ["none", "fgsm", "fgsm", "worst-case", "worst-case"]
    assert "3 cells: 3 done, 0 to run" in project.run_cli("run", "grid.yaml", "--dry-run").stdout

    contents = {name: (directory / name).read_text() for name in ("report.md", "results.csv")}
    assert project.run_cli("report", directory, "--out", "rebuilt").exit_code == 0
    assert {
        name: (project.directory / "rebuilt" / name).read_text() for name in contents
    } == contents


def test_a_failed_cell_gives_status_1_and_no_traceback(project):
    project.write("bad.py", "def crash(target, inputs, eps):\n    raise ValueError('oops')")
    write_grid(project, attacks=[{"use": "bad.py:crash", "eps": 0.1}])
    result = project.run_cli("run", "grid.yaml")
    assert result.exit_code == 1
    assert "crash linf 0.1: ValueError: oops (bad.py, line 2)" in result.stdout
    assert "Traceback" not in result.output
    assert isinstance(project.run_cli("run", "grid.yaml", "--debug").exception, ValueError)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "gone.yaml"], "gone.yaml: No such file"),
        (["run", "grid.yaml", "--device", "abacus"], "'abacus' is unknown"),
        (["run", "grid.yaml", "--out", "data.npz"], "data.npz"),
        (["report", "."], "holds no run"),
        (["report", "a", "b"], "--out DIR"),
        (["list", "atacks"], "did you mean 'attacks'"),
        (["list", "attacks", "pdg"], "did you mean 'pgd'"),
    ],
)
def test_bad_arguments_give_status_2(project, arguments, message):
    write_grid(project)
    result = project.run_cli(*arguments)
    assert (result.exit_code, message in result.stderr) == (2, True)


def test_a_merged_report_distinguishes_its_runs(project):
    project.run(out="a")
    project.run(out="b", datasets=[{"use": "arrays", "path": "data.npz", "limit": 5}])
    assert project.run_cli("report", "a", "b", "--out", "both").exit_code == 0
    rows = pd.read_csv("both/results.csv")
    assert rows[["run", "value"]].to_numpy().tolist() == [["grid (a)", 0.9], ["grid (b)", 0.8]]


def test_labels_are_escaped_in_csv_and_markdown(project):
    project.run(models=[{"use": "nets.py:linear", "label": "=SUM(1)|<b>*x*"}])
    assert ",'=SUM(1)|<b>*x*," in (project.output_directory / "results.csv").read_text()
    assert r"| =SUM(1)\|\<b\>\*x\* " in (project.output_directory / "report.md").read_text()


def test_eps_is_formatted_as_a_fraction_of_255_or_a_decimal():
    eps_values = [8 / 255, 0.7 / 255, 0.2, 0.0005, 1, 0.03]
    assert list(map(format_eps, eps_values)) == ["8/255", "0.7/255", "0.2", "0.0005", "1", "0.03"]


def test_every_component_loads_and_shows_its_options(project):
    listing = project.run_cli("list").stdout
    for kind, registrations in Registry().registrations.items():
        for name in registrations:
            assert name in listing
            assert project.run_cli("list", kind, name).exit_code == 0
    assert "restarts int 1" in " ".join(project.run_cli("list", "attacks", "pgd").stdout.split())


def install_plugin(project, monkeypatch, name, source):
    project.write(f"site/{name}.py", source)
    project.write(f"site/{name}-1.dist-info/METADATA", f"Name: {name}\nVersion: 1")
    project.write(f"site/{name}-1.dist-info/entry_points.txt", f"[harness]\n{name} = {name}")
    monkeypatch.syspath_prepend(project.directory / "site")


def test_plugins_are_discovered_and_broken_plugins_are_isolated(project, monkeypatch):
    source = """
        from harness import Component, hookimpl

        @hookimpl
        def harness_attacks():
            return [Component("darken", "", "dark_plugin:darken")]

        def darken(target, inputs, eps):
            return inputs - eps
    """
    install_plugin(project, monkeypatch, "dark_plugin", source)
    install_plugin(project, monkeypatch, "typo_plugin", source.replace("_attacks", "_atacks"))
    assert set(project.run(attacks=[{"use": "darken", "eps": 0.1}])["status"]) == {"ok"}
    install_plugin(project, monkeypatch, "exit_plugin", "raise SystemExit")
    install_plugin(project, monkeypatch, "bare_plugin", source.replace("@hookimpl", ""))
    lazy = source.replace('"darken"', '"lazy"').replace("dark_plugin:", "nowhere:")
    install_plugin(project, monkeypatch, "lazy_plugin", lazy)
    listing = project.run_cli("list").stdout
    assert "typo_plugin did not load: there is no hook 'harness_atacks'; did you mean" in listing
    assert "exit_plugin did not load" in listing
    assert "bare_plugin did not load: it has no" in listing
    with pytest.raises(BadInput, match="the plugin lazy_plugin: ModuleNotFoundError"):
        project.run(attacks=[{"use": "lazy", "eps": 0.1}])


def test_a_duplicate_name_is_rejected_unless_it_is_built_in():
    class First:
        @hookimpl
        def harness_attacks(self):
            return [Component("pgd", "", "a:b"), Component("mine", "", "a:b")]

    registry = Registry([First(), type("Second", (First,), {})()])
    assert registry.find_registration("attack", "pgd").package == "harness_attacks"
    assert (
        "plugin First registers the attack 'pgd', as harness_attacks does" in registry.problems[0]
    )
    with pytest.raises(BadInput, match="First and Second"):
        registry.find_registration("attack", "mine")


def test_the_root_grid_runs_and_its_models_have_learned(project):
    shutil.copy(ROOT / "grid.yaml", project.directory)
    assert project.run_cli("run", "grid.yaml").exit_code == 0
    results = pd.read_csv("reports/example/results.csv")
    assert get_value(results, "epe", attack="none") < compute_row_median_epe(8) / 2
    assert set(select_rows(results, dataset="street-scenes")["remark"]) == {"synthetic"}
    assert (
        "street-scenes (synthetic)" in (project.directory / "reports/example/report.md").read_text()
    )
    rows = select_rows(results, metric="accuracy")
    assert rows.query("attack == 'none'")["value"].min() > 0.85
    assert rows.query("attack == 'worst-case'")["value"].min() < 0.65
