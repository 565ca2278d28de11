"""The tables and Figure 2 of reports/dda-cifar10."""

import pandas as pd
from matplotlib.figure import Figure

from harness.utils.formatting import format_eps
from papers.verdicts import (
    decide_range,
    estimate_difference,
    estimate_ratio,
    estimate_value,
    format_table,
    load_rows,
    write_sections,
)

GRIDS = {name: f"dda-{name}.yaml" for name in ("choices", "baselines", "sweep")}
GRIDS["seeds"] = "dda-cifar10.yaml"
EPS_VALUES = [0.0005, 0.001, 0.0015, 0.002, 0.003, 0.005, 0.01, 0.02, 0.03, 0.1, 0.3, 0.5, 1]
# Table 1 of Reyes-Amezcua, Ochoa-Ruiz and Mendez-Vazquez (2023).
PAPER_CLEAN = 0.843
PAPER = {
    ("linf", "fgsm"): ".804 .764 .733 .704 .655 .559 .443 .343 .29 .223 .179 .146 .088",
    ("linf", "pgd"): ".83 .82 .807 .794 .767 .725 .624 .456 .331 .024 .002 0 0",
    ("linf", "bim"): ".801 .762 .725 .69 .615 .488 .233 .037 .015 .002 0 0 .001",
    ("linf", "uniform-noise"): ".843 .841 .842 .84 .84 .841 .838 .842 .838 .81 .653 .499 .243",
    ("linf", "deepfool"): ".813 .782 .761 .735 .685 .579 .331 .186 .139 .093 .068 .054 .06",
    ("l2", "fgsm"): ".84 .839 .838 .836 .835 .831 .822 .802 .784 .671 .485 .404 .32",
    ("l2", "pgd"): ".842 .841 .84 .84 .84 .838 .836 .832 .825 .791 .711 .613 .45",
    ("l2", "bim"): ".84 .839 .838 .838 .835 .831 .822 .801 .781 .648 .316 .12 .015",
    ("l2", "uniform-noise"): ".843 .843 .843 .843 .843 .843 .843 .843 .842 .841 .842 .84 .838",
    ("l2", "deepfool"): ".84 .84 .84 .84 .839 .837 .835 .819 .806 .706 .422 .245 .154",
}
PANELS = [("l2", "pgd-short"), ("l2", "fgsm"), ("linf", "pgd-short"), ("linf", "fgsm")]
CLEAN, WORST = ("none", "", 0), ("worst-case", "linf", 0.003)
# The paper's headline values. pgd-short is the reading of its PGD row in L-infinity.
HEADLINES = {
    CLEAN: PAPER_CLEAN,
    ("fgsm", "linf", 0.003): 0.655,
    ("pgd-short", "linf", 0.003): 0.767,
    ("fgsm", "l2", 0.003): 0.835,
    ("pgd-10", "l2", 0.003): 0.84,
}
COLUMNS = [*HEADLINES, ("pgd-10", "linf", 0.003), WORST, ("worst-case", "linf", 8 / 255)]
VALUE_TOLERANCE, CLEAN_TOLERANCE = 0.05, 0.01
AUGMENTATIONS = ["standard", "randaugment", "autoaugment"]


def format_heading(attack, norm, eps):
    return "clean" if attack == "none" else f"{attack} {norm} {format_eps(eps)}"


def format_accuracies(rows):
    lines = []
    for name in dict.fromkeys(key[1] for key in rows):
        values = [estimate_value(rows["accuracy", name, *cell]).format(".3f") for cell in COLUMNS]
        lines.append([name, len(rows["accuracy", name, *CLEAN]), *values])
    return format_table(lines, ["defense", "seeds", *(format_heading(*cell) for cell in COLUMNS)])


def format_comparisons(rows):
    lines = []
    for baseline in [*AUGMENTATIONS, "dda-noise"]:
        for cell in [*HEADLINES, WORST]:
            sides = (rows["accuracy", name, *cell] for name in ("dda", baseline))
            difference = estimate_difference(*sides)
            verdict = decide_range(difference, low=-CLEAN_TOLERANCE if cell == CLEAN else 0)
            lines.append([baseline, format_heading(*cell), difference.format("+.1f", 100), verdict])
    return format_table(lines, ["baseline", "attack", "DDA minus the baseline", "verdict"])


def format_headlines(rows):
    lines = []
    for cell, value in HEADLINES.items():
        ours = estimate_value(rows["accuracy", "dda", *cell])
        verdict = decide_range(ours, value - VALUE_TOLERANCE, value + VALUE_TOLERANCE)
        lines.append([format_heading(*cell), value, ours.format(".3f"), verdict])
    return format_table(lines, ["attack", "paper", "ours", "verdict"])


def format_cost(directory):
    """Compare the fastest epochs, which other processes disturbed least."""
    frames = (pd.read_csv(directory / name / "training.csv") for name in ("seeds", "baselines"))
    seconds = pd.concat(frames).dropna(subset="epoch").groupby(["defense", "seed"])["seconds"].min()
    ratio = estimate_ratio(seconds["dda"], seconds["n-fgsm", 0])
    line = [f"{seconds['dda'].mean():.0f}", f"{seconds['n-fgsm', 0]:.0f}", ratio.format()]
    columns = ["DDA's epoch (s)", "N-FGSM's epoch (s)", "ratio", "verdict"]
    return format_table([[*line, decide_range(ratio, high=1)]], columns)


def select_curve(rows, defense, norm, attack):
    cells = [CLEAN, *((attack, norm, eps) for eps in EPS_VALUES)]
    return [estimate_value(rows["accuracy", defense, *cell]) for cell in cells]


def read_paper_curve(norm, attack):
    return [PAPER_CLEAN, *map(float, PAPER[norm, attack.removesuffix("-short")].split())]


def format_table1(rows):
    lines = []
    for norm in ("linf", "l2"):
        for attack in (
            "fgsm",
            "pgd-short",
            "pgd",
            "bim",
            "uniform-noise",
            "deepfool",
            "worst-case",
        ):
            if attack not in ("pgd", "worst-case"):
                lines.append([norm, attack, "paper", *read_paper_curve(norm, attack)])
            curve = select_curve(rows, "dda", norm, attack)
            lines.append([norm, attack, "ours", *(point.value for point in curve)])
    header = ["norm", "attack", "from", "clean", *map(str, EPS_VALUES)]
    return pd.DataFrame(lines, columns=header).to_markdown(index=False, floatfmt=".3f")


def plot_figure2(rows):
    figure = Figure(figsize=(11, 7.5), layout="constrained")
    count = rows["accuracy", "dda", *CLEAN][0]["n"]
    figure.suptitle(f"Seed 0 on the first {count} test images, with 95% intervals")
    panels, locations = figure.subplots(2, 2, sharey=True).flat, range(1 + len(EPS_VALUES))
    for letter, panel, (norm, attack) in zip("abcd", panels, PANELS, strict=True):
        for defense in [*AUGMENTATIONS, "dda"]:
            values, *bounds = zip(*select_curve(rows, defense, norm, attack), strict=True)
            panel.plot(locations, values, marker=".", label=defense)
            panel.fill_between(locations, *bounds, alpha=0.12)
        panel.plot(locations, read_paper_curve(norm, attack), "k--", label="DDA in the paper")
        panel.set_xticks(locations, ["0", *map(str, EPS_VALUES)], rotation=45)
        panel.set(title=f"({letter}) {attack.upper()}, {norm}", xlabel="eps", ylabel="accuracy")
        panel.grid(alpha=0.3)
    figure.axes[0].legend()
    return figure


def write_tables(directory):
    rows = load_rows(directory / "seeds", directory / "baselines")
    sweep = load_rows(directory / "sweep")
    sections = {
        "Accuracy, with 95% intervals over the test images": format_accuracies(rows),
        "The claim that DDA is more accurate under attack, and at most a point less when clean": (
            format_comparisons(rows)
        ),
        "The claim of each headline value, within 5 points": format_headlines(rows),
        "The claim that DDA is cheaper than adversarial training": format_cost(directory),
        "Table 1: DDA's accuracy": format_table1(sweep),
    }
    write_sections(directory / "tables.md", sections)
    plot_figure2(sweep).savefig(directory / "figure2.png", dpi=110)
