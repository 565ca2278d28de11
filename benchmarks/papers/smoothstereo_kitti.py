"""The tables and verdicts of reports/smoothstereo-kitti, from the runs' per-scene errors."""

import pandas as pd

from harness.utils.formatting import format_eps
from papers.verdicts import (
    UNDECIDED,
    decide_range,
    estimate_mean,
    estimate_ratio,
    format_table,
    write_sections,
)

GRIDS = {name: f"smoothstereo-{name}-anynet.yaml" for name in ("recipe", "defenses", "attacks")}
GRIDS |= {name: f"smoothstereo-{name}.yaml" for name in ("aanet", "latency")}
LATENCY_TOLERANCE = 1.1
# Table IV of Sun et al. (2022): SmoothStereo's loss over PGD's, by budget.
PAPER_RATIOS = 12.17 / 12.12, 15.07 / 14.61, 16.43 / 15.85, 66.36 / 61.47, 88.55 / 80.52
ATTACK_PAIRS = {
    "smoothstereo": "pgd",
    "remainder-only": "pgd",
    "smoothstereo-default": "pgd-default",
}
DEFENSE_CLAIMS = {
    "SmoothStereo lowers the error of the undefended model": ("smoothstereo", "none"),
    "SmoothStereo outperforms direct PGD training": ("smoothstereo", "direct-pgd"),
    "V2 outperforms direct PGD training": ("v2", "direct-pgd"),
    "V2 outperforms SmoothStereo": ("v2", "smoothstereo"),
}


def read_errors(directory):
    samples = pd.read_csv(directory / "samples.csv", dtype={"id": str}).query("metric == 'epe'")
    is_constant = samples["model"].str.startswith("constant")
    return samples.assign(defense=samples["defense"].mask(is_constant, "constant"))


def format_attacks(samples):
    errors = samples.query("eps > 0").pivot_table("value", ["eps", "id"], "attack")
    means, ratios = [], []
    attacks = [
        "fgsm",
        "pgd",
        "smoothstereo",
        "remainder-only",
        "pgd-default",
        "smoothstereo-default",
    ]
    for (eps, scenes), paper_ratio in zip(errors.groupby("eps"), PAPER_RATIOS, strict=True):
        means.append([format_eps(eps), *(f"{scenes[name].mean():.2f}" for name in attacks)])
        for attack, baseline in ATTACK_PAIRS.items():
            ratio = estimate_ratio(scenes[attack], scenes[baseline])
            verdict = decide_range(ratio, low=1)
            ratios.append([attack, format_eps(eps), ratio.format(), f"{paper_ratio:.2f}", verdict])
    ratios.sort(key=lambda row: list(ATTACK_PAIRS).index(row[0]))
    return {
        "Table IV: mean error by attack": format_table(means, ["eps", *attacks]),
        "The claim that the attack is stronger than PGD": format_table(
            ratios, ["attack", "eps", "error over PGD's", "the paper's ratio", "verdict"]
        ),
    }


def format_defenses(samples, model):
    errors = samples.pivot_table("value", ["dataset", "id"], ["attack", "defense"])
    errors["worst-case", "constant"] = errors["none", "constant"]  # it ignores its inputs
    worst = errors["worst-case"]
    attacks = [a for a in ("none", "pgd-transferred", "pgd", "worst-case") if a in errors]
    rows = []
    for name in ("constant", "none", "direct-pgd", "smoothstereo", "v2"):
        cells = [errors.get((attack, name)) for attack in attacks]
        texts = ["" if cell is None else estimate_mean(cell).format() for cell in cells]
        rows.append([name, *texts, estimate_mean(worst[name] - worst["constant"]).format("+.2f")])
    claims = []
    for claim, (defense, baseline) in DEFENSE_CLAIMS.items():
        differences = worst[defense] - worst[baseline]
        estimate, fold_means = estimate_mean(differences), differences.groupby("dataset").mean()
        # Each fold has its own training, so a disagreement may be training variance.
        folds_agree = (fold_means * estimate.value > 0).all()
        verdict = decide_range(estimate, high=0) if folds_agree else UNDECIDED
        by_fold = " and ".join(f"{mean:+.2f}" for mean in fold_means)
        claims.append([claim, estimate.format("+.2f"), by_fold, verdict])
    return {
        f"{model}: mean error by defense": format_table(
            rows, ["defense", "clean", *attacks[1:], "worst case minus the constant's"]
        ),
        f"{model}: the claims on defenses, by worst-case error": format_table(
            claims, ["claim", "difference", "by fold", "verdict"]
        ),
    }


def format_recipes(samples):
    means = samples.pivot_table("value", ["dataset", "defense"], "attack", sort=False)
    rows = [
        [*labels, *(f"{value:.2f}" for value in (clean, attacked, clean + attacked))]
        for labels, clean, attacked in means[["none", "pgd"]].itertuples()
    ]
    columns = ["training windows", "candidate", "clean", "pgd", "sum"]
    return {"The recipe sweep, on the validation scenes": format_table(rows, columns)}


def format_latencies(directory):
    rows = pd.read_csv(directory / "results.csv").query("metric == 'latency'")
    times, lines = rows.pivot_table("value", "seed", "defense", sort=False), []
    for name in times.columns.drop("none"):
        ratio = estimate_ratio(times[name], times["none"])
        lines.append([name, ratio.format(), decide_range(ratio, high=LATENCY_TOLERANCE)])
    table = format_table(lines, ["defense", "latency over ReLU's", "verdict"])
    return {"The claim that a smooth activation adds under 10% to AANet's latency": table}


def write_tables(directory):
    sections = (
        format_defenses(read_errors(directory / "defenses"), "AnyNet")
        | format_defenses(read_errors(directory / "aanet"), "AANet")
        | format_latencies(directory / "latency")
        | format_attacks(read_errors(directory / "attacks"))
        | format_recipes(read_errors(directory / "recipe"))
    )
    write_sections(directory / "tables.md", sections)
