"""The tables and pictures of reports/driving. The pictures contain no pixel of KITTI's images."""

import base64
import io
import shutil

import pandas as pd
from matplotlib.figure import Figure
from PIL import Image

from harness.storage.store import Store
from papers.verdicts import estimate_mean, format_table, write_sections

GRIDS = {".": "driving.yaml", "rendered": "driving-pictures.yaml"}
MODELS = "anynet", "raft"
CORRUPTIONS = "fog", "rain", "vertical_misalignment", "exposure_mismatch", "camera_blur"
CONTROLS = {
    "patch": "random-patch",
    "tile-from-anynet": "random-tile",
    "tile-from-raft": "random-tile",
    "consistent-from-anynet": "none",
}


def format_differences(errors, cells):
    """cells: by description, an (attack, eps) and its baseline. The intervals are paired."""
    lines = []
    for description, (cell, baseline) in cells.items():
        line = [description]
        for model in MODELS:
            values = errors[model, *cell]
            difference = estimate_mean(values - errors[model, *baseline])
            line += [f"{values.mean():.2f}", difference.format("+.2f")]
        lines.append(line)
    columns = [f"{model}, {name}" for model in MODELS for name in ("EPE", "difference")]
    return format_table(lines, ["input", *columns])


def draw_gallery(path, rows, titles):
    """Draw the panels `titles` of each cell in the gallery records `rows`."""
    cells = rows.groupby(["attack", "eps"], sort=False)
    figure = Figure((4 * len(titles), 1.5 * len(cells)), layout="constrained")
    for axes, ((attack, eps), panels) in zip(
        figure.subplots(len(cells), len(titles)), cells, strict=True
    ):
        images = panels.set_index("title")["image"]
        for axis, title in zip(axes, titles, strict=True):
            axis.imshow(Image.open(io.BytesIO(base64.b64decode(images[title]))))
            axis.set_title(f"{attack} {eps:.2g}: {title}", fontsize=9)
            axis.set_axis_off()
    figure.savefig(path, dpi=80)


def read_galleries(directory):
    """Return each model's gallery records."""
    store = Store(directory)
    return {
        variant["labels"]["model"]: pd.DataFrame(
            store.read_records(store.read_summary(variant["summary"])["pictures"])
        )
        for variant in store.read_manifest()["subjects"]
    }


def write_tables(directory):
    samples = pd.read_csv(directory / "samples.csv").query("metric == 'epe'")
    samples = samples.query("attack not in ('worst-case', 'mean') and eps >= 0")
    errors = samples.pivot(index="id", columns=["model", "attack", "eps"], values="value")
    budgets = samples.groupby("attack")["eps"].max()
    corruptions = {
        f"{name}, severity {severity}": ((name, severity), ("none", 0))
        for name in CORRUPTIONS
        for severity in (1, 3, 5)
    }
    attacks = {
        f"{name} against {control}": ((name, budgets[name]), (control, budgets[control]))
        for name, control in ({"random-patch": "none", "random-tile": "none"} | CONTROLS).items()
    }
    sections = {
        "Weather and rig faults, against the clean input": format_differences(errors, corruptions),
        "Patches and universal tiles, against their controls": format_differences(errors, attacks),
    }
    write_sections(directory / "tables.md", sections)
    for model, rows in read_galleries(directory).items():
        titles = ["disparity, clean", "disparity, perturbed", "error up to 20 px, perturbed"]
        draw_gallery(directory / f"{model}.jpg", rows, titles)
        [tile] = directory.glob(f"patterns/*/{model}/*/*/tile_linf_*.png")
        shutil.copy(tile, directory / f"tile-{model}.png")
    [rows] = read_galleries(directory / "rendered").values()
    draw_gallery(directory / "inputs.jpg", rows, ["perturbed, left", "perturbed, right"])
