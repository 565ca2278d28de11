"""The manual's examples run, its links resolve, and its generated or copied content is current."""

import json
import re
import runpy
import shlex
import tomllib
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch

from support.project import ROOT

DOCS = ROOT / "docs"
PAGES = [*ROOT.glob("*.md"), *DOCS.glob("*.md"), *ROOT.glob("reports/*/README.md")]
CODE_BLOCK = re.compile(r"```(\w*)\n(.*?)```", re.DOTALL)


def read_prose(page):
    return CODE_BLOCK.sub("", page.read_text("utf-8"))


def list_anchors(page):
    """The anchors of a page's headings, as GitHub derives them."""
    headings = re.findall(r"(?m)^#+ (.*)", read_prose(page))
    slugs = Counter(re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings)
    return {*slugs, *(f"{slug}-{n}" for slug, count in slugs.items() for n in range(1, count))}


def is_link_valid(page, link):
    name, _, anchor = link.partition("#")
    path = page.parent / name if name else page
    return path.exists() and (not anchor or anchor in list_anchors(path))


@pytest.mark.parametrize("page", sorted(path.relative_to(ROOT).as_posix() for path in PAGES))
def test_links_resolve(page):
    prose = re.sub(r"`[^`\n]*`", "", read_prose(ROOT / page))
    links = re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose)
    assert [link for link in links if not is_link_valid(ROOT / page, link)] == []


def test_readme_links_to_every_page():
    readme = read_prose(ROOT / "README.md")
    assert [page.name for page in DOCS.glob("*.md") if f"(docs/{page.name})" not in readme] == []


@pytest.mark.parametrize(
    ("workload_pattern", "benchmark_name"),
    [
        ("Table 1", "against_foolbox"),
        (r"`(?!auto)[\w-]+`, (ViT|ResNet-50)", "attacks"),
        ("", "epochs"),
        ("An attack step", "stereo"),
        ("A run of", "stereo"),
    ],
)
def test_readme_states_the_range_of_measured_speedups(workload_pattern, benchmark_name):
    lines = read_prose(DOCS / "performance.md").splitlines()
    rows = [line[2:].split("|") for line in lines if line.endswith(f"| `{benchmark_name}` |")]
    cells = [cell for row in rows if re.match(workload_pattern, row[0]) for cell in row[4:6]]
    speedups = sorted(" ".join(cells).split(), key=float)
    readme = " ".join(read_prose(ROOT / "README.md").split())
    assert f" {speedups[0]} to {speedups[-1]} times" in readme


def test_generated_pages_are_current():
    generators = runpy.run_path(DOCS / "make_reference.py")["GENERATORS"]
    assert {page.name for page in generators} == {"reference.md", "api.md"}
    for page, generate_page in generators.items():
        assert page.read_text("utf-8") == generate_page(), "run docs/make_reference.py"


def test_api_page_has_every_pinned_name_field_and_parameter():
    _, *sections = (DOCS / "api.md").read_text("utf-8").split("\n### ")
    words = {text.split()[0]: set(re.findall(r"\w+", text)) for text in sections}
    for name, base in re.findall(r"(?m)^class (\w+)\((\w+)\)", "\n".join(sections)):
        words[name] |= words.get(base, set())
    for name, members in json.loads((ROOT / "tests/pins/api.json").read_text()).items():
        expected = set(re.findall(r"\b[a-zA-Z]\w*", f"{name} {members}")) - {"self", "cls"}
        assert expected <= words[name.split(".")[0]], name


def test_architecture_page_has_the_enforced_layers():
    config = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["tool"]["importlinter"]
    [layers] = [contract["layers"] for contract in config["contracts"] if "containers" in contract]
    expected = [
        (str(len(layers) - index), name)
        for index, layer in enumerate(layers)
        for name in layer.split(" | ")
    ]
    assert (
        re.findall(r"(?m)^\| (\d+) \| `(\w+)` ", read_prose(DOCS / "architecture.md")) == expected
    )


def test_development_page_locates_each_version():
    locations = re.findall(r"`(\w+)` in `(\S+\.py)`", read_prose(DOCS / "development.md"))
    assert len(locations) == 5
    for name, path in locations:
        assert re.search(rf"(?m)^{name} = ", (ROOT / path).read_text("utf-8")), path


def run_example(project, title):
    """Write the files of a section of examples.md, run its commands, and return results.csv."""
    sections = (DOCS / "examples.md").read_text("utf-8").split("\n## ")
    [section] = [text for text in sections if text.startswith(title)]
    for language, code in CODE_BLOCK.findall(section):
        if language != "sh":
            project.write(code.split()[1], code)  # the first line is "# FILE_NAME"
            continue
        for program, *arguments in map(shlex.split, code.splitlines()):
            if program == "python":
                runpy.run_path(*arguments, run_name="__main__")
            else:
                result = project.run_cli(*arguments)
                assert (program, result.exit_code) == ("harness", 0), result.output
    [path] = project.directory.glob("reports/*/results.csv")
    return pd.read_csv(path)


def test_training_defense_example_improves_robust_accuracy(project):
    rows = run_example(project, "A training defense")
    accuracy = rows.query("metric == 'accuracy'").set_index(["defense", "attack"])["value"]
    assert accuracy["pairing", "none"] > 0.8
    assert accuracy["pairing", "pgd"] > accuracy["standard", "pgd"] + 0.1


def test_stereo_dataset_example_converts_depth_with_its_calibration(project):
    values = run_example(project, "A stereo dataset").set_index(["metric", "attack"])["value"]
    assert values["epe", "fgsm"] > values["epe", "none"]
    assert np.isfinite(values["depth-error", "none"])
    dataset = runpy.run_path("scenes.py")["load_dataset"](root=project.directory / "scenes")
    (left, right), ground_truth = dataset.test.read(0)
    assert np.array_equal(left[..., 4:], right[..., :-4])
    assert (ground_truth["disparity"] == 4).all()
    product, offset = ground_truth["camera"].tolist()
    assert (np.load("scenes/test/000/depth.npy") == product / (4 + offset)).all()


def test_raft_adapter_example_converts_range_size_and_sign(project):
    values = run_example(project, "A RAFT-style adapter").set_index(["metric", "attack"])["value"]
    assert values["epe", "none"] < min(1.5, values["epe", "pgd"])

    class FlowNetworkMock(torch.nn.Module):
        def forward(self, image1, image2, iters):
            assert image1.shape == image2.shape == (1, 3, 16, 16)
            self.input_range = image1.min().item(), image2.max().item()
            return [torch.full((1, 2, 16, 16), -1.0 - index) for index in range(iters)]

    namespace = {"FlowNetwork": FlowNetworkMock}
    source = (project.directory / "adapter.py").read_text()
    exec(source.replace("from flow_network import FlowNetwork", ""), namespace)
    views = torch.zeros(1, 3, 11, 16), torch.ones(1, 3, 11, 16)
    for options, expected_range in ({}, (0, 255)), ({"pixel_min": -1, "pixel_max": 1}, (-1, 1)):
        adapter = namespace["build_model"](**options).network
        assert torch.equal(adapter(*views), torch.full((1, 11, 16), 3.0))
        assert adapter.input_range == expected_range
