"""Leaderboards, merged runs, submissions and galleries."""

import json
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import pandas as pd
import pytest
from scipy import stats

import harness
from harness import BadInput
from support.helpers import select_rows
from support.leaderboards import FGSM, MARKUP_LABEL, NEGATED_MODEL, get_ranks, read_leaderboards
from support.project import ROOT


def test_entries_that_a_paired_test_cannot_separate_share_a_rank(project):
    duplicate = {"use": "nets.py:linear", "gain": 2, "label": "duplicate"}
    project.run(models=[NEGATED_MODEL, "nets.py:linear", duplicate], attacks=[FGSM], seeds=[0, 1])
    first, second = read_leaderboards(project.output_directory)
    assert (first["eps"], second["eps"]) == (0.01, 0.02)
    assert get_ranks(first) == [("linear", 1), ("duplicate", 1), ("negated", 3)]
    assert first["rows"][0]["clean"] == 0.9 and first["rows"][0]["seeds"] == [0, 1]
    table = pd.read_csv(project.output_directory / "leaderboard.csv")
    assert list(table["value"]) == [row["value"] for b in (first, second) for row in b["rows"]]
    assert (project.output_directory / "leaderboard.tex").read_text().count(r"\toprule") == 2
    assert (project.output_directory / "leaderboard.md").read_text().count("| negated") == 2


def test_every_pair_of_defenses_gets_mcnemars_p_value(project):
    project.run(defenses=[{"use": "bit-depth", "bits": [1, 3, 6]}])
    is_correct = {}
    for path in (project.output_directory / "store/cells").glob("*.json"):
        label = json.loads(path.read_text())["labels"]["defense"]
        is_correct[label] = pd.read_parquet(path.with_suffix(".parquet"))["fooled"] == 0
    pairs = pd.read_csv(project.output_directory / "comparisons.csv")
    assert len(pairs) == 3
    for pair in pairs.itertuples():
        first, second = is_correct[pair.defense], is_correct[pair.against]
        test = stats.binomtest((first & ~second).sum(), (first != second).sum())
        assert pair.p_value == pytest.approx(test.pvalue)


def test_an_entry_with_a_missing_or_failed_attack_is_only_a_bound(project):
    def exceed_eps(target, inputs, eps):
        return inputs + (1 if target.real_model[1].weight.abs().max() > 10 else 0)

    models = [
        {"use": "nets.py:linear", "gain": gain, "label": label}
        for label, gain in {"a": 1, "b": 2, "c": 9}.items()
    ]
    attacks = [
        {"use": "pgd", "eps": 0.01, "only": {"model": ["a", "c"]}},
        {"use": exceed_eps, "eps": 0.02},
    ]
    rows = project.run(models=models, attacks=[FGSM, *attacks])
    small, large = read_leaderboards(project.output_directory)
    assert dict(get_ranks(small)) == {"a": 1, "b": None, "c": 1}
    entries = {row["model"]: row for row in large["rows"]}
    assert entries["a"]["rank"] == 1 and entries["b"]["unranked_because"] == "missing pgd at 0.01"
    assert entries["c"]["unranked_because"] == "exceed_eps failed at eps 0.02"
    assert entries["c"]["value"] == select_rows(rows, model="c")["value"].min()
    assert "≤ " in (project.output_directory / "leaderboard.md").read_text()


def test_merging_ranks_together_only_equal_samples_and_attacks(project):
    project.save_data("renamed.npz")
    project.save_data("reversed.npz", images=project.images[::-1], labels=project.labels[::-1])

    def run_grid(out, path, **changes):
        grid = {"datasets": [{"use": "arrays", "path": path}], "attacks": [FGSM | {"eps": 0.01}]}
        project.run(out=project.directory / out, **grid | changes)

    run_grid("a", "data.npz")
    run_grid("b", "renamed.npz", models=["nets.py:linear", NEGATED_MODEL])
    run_grid("c", "reversed.npz")
    code = "from harness.cli.app import app; import sys; app(standalone_mode=False)\n"
    code += "assert not {'torch', 'pluggy'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code, "report", *"abc", "--out", "all"], check=True)
    merged, separate = read_leaderboards(project.directory / "all")
    assert get_ranks(merged) == [("linear", 1), ("negated", 2)] and get_ranks(separate) == [
        ("linear", 1)
    ]
    assert (merged["dataset"], separate["dataset"]) == (
        "arrays, path=data.npz",
        "arrays, path=reversed.npz",
    )

    run_grid(
        "d",
        "data.npz",
        attacks=[{"use": "bim", "label": "fgsm", "eps": 0.01}],
        models=[NEGATED_MODEL],
    )
    assert project.run_cli("report", "a", "d", "--out", "all").exit_code == 0
    [board] = read_leaderboards(project.directory / "all")
    assert {row["unranked_because"] for row in board["rows"]} == {
        "missing fgsm at 0.01 with other options"
    }


def test_a_damaged_store_is_named(project):
    project.run()
    next((project.output_directory / "store/summaries").iterdir()).write_text('{"rows": [3]}')
    result = project.run_cli("report", project.output_directory)
    assert result.exit_code == 2 and "has a damaged store" in result.stderr


def test_a_rows_grid_reproduces_its_values(project):
    training_defense = {
        "use": "adversarial-training",
        "attack": "fgsm",
        "eps": [0.01, 0.02],
        "train": {"lr": 0.1},
    }
    rows = project.run(
        datasets=[{"use": "arrays", "path": "data.npz", "train_path": "data.npz", "limit": 30}],
        models=[{"use": "nets.py:linear", "gain": [1, 3]}],
        train={"epochs": 2},
        defenses=[{"use": "chain", "of": [{"use": "bit-depth", "bits": 6}, training_defense]}],
        attacks=[
            FGSM | {"norm": ["linf", "l2"]},
            FGSM | {"label": "t", "transfer": "linear(gain=1)"},
        ],
    )
    entry = json.loads((project.output_directory / "leaderboard.json").read_text())["entries"][-1]
    rerun = harness.run(entry["grid"], out="rerun", quiet=True)
    labels = {name: entry[name] for name in ("model", "defense")}
    expected, actual = select_rows(rows, **labels), select_rows(rerun, **labels)
    assert len(expected) == 11 and expected.to_csv(index=False) == actual.to_csv(index=False)


def test_labels_stay_text_in_every_format(project):
    project.run(
        models=[NEGATED_MODEL, {"use": "nets.py:linear", "label": MARKUP_LABEL}], attacks=[FGSM]
    )
    assert "<img src=x" not in (project.output_directory / "index.html").read_text()
    assert (
        pd.read_csv(project.output_directory / "leaderboard.csv")["model"][0] == f"'{MARKUP_LABEL}"
    )
    assert r"\<img" in (project.output_directory / "leaderboard.md").read_text()
    for name in ("leaderboard.tex", "tables.tex"):
        assert (
            r"\textbackslash{}input\{x\}$|${[}a{]}(b)\_\&\%"
            in (project.output_directory / name).read_text()
        )
    figures = [ElementTree.parse(path) for path in project.output_directory.glob("figures/*.svg")]
    assert len(figures) == 3 and all(
        MARKUP_LABEL in "".join(f.getroot().itertext()) for f in figures
    )


def test_only_stale_figures_written_by_the_report_are_removed(project):
    project.run(attacks=[FGSM])
    project.write("out/figures/user.svg", "")
    project.run()
    assert [path.name for path in (project.output_directory / "figures").iterdir()] == ["user.svg"]


def test_private_images_appear_only_while_the_grid_requests_them(project):
    def run_gallery(**options):
        dataset = {"use": "arrays", "path": "data.npz"} | options
        project.run(datasets=[dataset], attacks=[FGSM | {"eps": 0.1}])
        stored = map(pd.read_parquet, (project.output_directory / "store/cells").glob("*.parquet"))
        galleries = (frame for frame in stored if "image" in frame)
        panels = pd.concat([pd.DataFrame({"id": []}), *galleries])
        assert ("iVBORw0" in (project.output_directory / "index.html").read_text()) == bool(
            len(panels)
        )
        return panels

    assert not len(run_gallery())
    gallery = run_gallery(pictures=True)
    assert gallery["id"].nunique() == 4 and not {"0", "10", "20", "30"} & set(gallery["id"])
    assert {"perturbation, 5 times", "truth", "prediction, perturbed"} < set(gallery["title"])
    assert set(run_gallery(pictures=[7])["id"]) == {"7"}
    assert not len(run_gallery(pictures=False, limit=30))


def test_a_submission_adds_entries_from_its_directory(project):
    project.write("protocol.yaml", json.dumps(project.create_grid(attacks=[FGSM])))
    for name, gain in (("one", -1), ("two", 2)):
        nets = (project.directory / "nets.py").read_text().replace("= 1.0", f"= {gain}")
        project.write(f"{name}/nets.py", nets)
        project.write(
            f"{name}/entry.yaml",
            f"""
            author: [Lab {name}]
            paper: https://example.org/{name}
            models: [{{use: nets.py:linear, label: {name}}}]
            defenses: [{{use: bit-depth, label: {name}-bits}}]
            """,
        )
    files = "--with", "one/entry.yaml", "--with", "two/entry.yaml"
    assert (
        project.run_cli("run", "protocol.yaml", "--out", project.output_directory, *files).exit_code
        == 0
    )
    entries = {
        (r["model"], r["defense"]): r
        for r in read_leaderboards(project.output_directory)[0]["rows"]
    }
    assert len(entries) == 7 and ("one", "two-bits") not in entries
    assert (entries["one", "none"]["author"], entries["linear", "none"]["author"]) == (
        "Lab one",
        "",
    )
    assert entries["one", "none"]["clean"] < 0.2 and entries["two", "none"]["clean"] == 0.9


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (
            "author: x\nmodels: [small-cnn]\nattacks: []",
            "s.yaml:3: 'attacks' belongs to the protocol",
        ),
        ("author: x\nmodels: [other.py:linear]", "the label 'linear' is taken"),
        ("models: [small-cnn]", "needs an 'author'"),
    ],
)
def test_a_submission_cannot_alter_the_protocol(project, text, cause):
    with pytest.raises(BadInput, match=cause):
        harness.run(project.create_grid(), submissions=[project.write("s.yaml", text)])


@pytest.mark.parametrize(
    "store", sorted((ROOT / "tests/stores").glob("[0-9]*/")), ids=lambda p: p.name
)
def test_the_store_of_each_release_loads_completely_and_is_reused(project, store):
    shutil.copytree(store, project.output_directory)
    assert project.run_cli("report", project.output_directory).exit_code == 0
    expected = pd.read_csv(store / "results.csv")
    pd.testing.assert_frame_equal(
        pd.read_csv(project.output_directory / "results.csv")[expected.columns], expected
    )
    cells = harness.run(store.parent / "grid.yaml", out=project.output_directory, dry_run=True)
    assert set(cells["status"]) == {"done"}
    harness.run(store.parent / "grid.yaml", out=project.output_directory, quiet=True)
    assert all(
        row["rank"]
        for board in read_leaderboards(project.output_directory)
        for row in board["rows"]
    )


def test_entries_that_share_a_label_keep_separate_options(project):
    attacks = [{"use": "bim", "eps": 0.01, "steps": 1}, {"use": "bim", "eps": 0.02, "steps": 2}]
    project.run(attacks=attacks)
    [row] = read_leaderboards(project.output_directory)[0]["rows"]
    assert [(a["eps"], a["steps"]) for a in row["grid"]["attacks"]] == [([0.01], 1), ([0.02], 2)]


def test_metrics_that_share_a_label_keep_separate_entries(project):
    metrics = [
        {"use": name, "label": "score", "only": {"defense": defense}}
        for name, defense in [("accuracy", "none"), ("success-rate", "bit-depth")]
    ]
    attacks = [{"use": "fgsm", "eps": 0.01}]
    project.run(defenses=["none", "bit-depth"], attacks=attacks, metrics=metrics)
    rows = [row for board in read_leaderboards(project.output_directory) for row in board["rows"]]
    used = {row["defense"]: [metric["use"] for metric in row["grid"]["metrics"]] for row in rows}
    assert used == {"none": ["accuracy"], "bit-depth": ["success-rate"]}
