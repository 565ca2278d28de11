"""The tables and verdicts of reports/smoothstereo-detection."""

from harness.utils.formatting import format_eps
from papers.verdicts import (
    decide_range,
    estimate_difference,
    estimate_value,
    format_table,
    load_rows,
    write_sections,
)

GRIDS = {".": "smoothstereo-detection-light.yaml", "real": "smoothstereo-detection-real.yaml"}
METRICS = {name: f"{name}-moderate-r40" for name in ("ap-2d", "aos", "ap-bv", "ap-3d")}
CLEAN, PGD = ("none", "", 0), ("pgd", "linf", 2 / 255)
ALIGNED = "aligned-apgd", "linf", 2 / 255
ATTACKS = [(name, "linf", eps / 255) for name in ("fgsm", "pgd") for eps in (0.7, 2)] + [ALIGNED]
DEFENSES = ["none", "direct-pgd", "smoothstereo", "v2"]
# Each claims that the first defense has the higher AP.
DEFENSE_CLAIMS = [
    ("smoothstereo", "none"),
    ("smoothstereo", "direct-pgd"),
    ("v2", "direct-pgd"),
    ("v2", "smoothstereo"),
]


def format_attack(attack, _, eps):
    return f"{attack} {format_eps(eps)}" if eps else "none"


def format_values(rows):
    lines = [
        [defense, format_attack(*cell)]
        + [estimate_value(rows[name, defense, *cell]).format(".1f") for name in METRICS.values()]
        for defense in DEFENSES
        for cell in [CLEAN, *ATTACKS]
    ]
    return format_table(lines, ["defense", "attack", *METRICS])


def format_claims(rows, claims):
    """claims: by description, the higher and the lower (defense, attack, norm, eps)."""
    lines = []
    for claim, sides in claims.items():
        for metric in ("ap-2d", "ap-3d"):
            difference = estimate_difference(*(rows[METRICS[metric], *side] for side in sides))
            lines.append(
                [claim, metric, difference.format("+.1f"), decide_range(difference, low=0)]
            )
    return format_table(lines, ["claim", "metric", "difference", "verdict"])


def write_tables(directory):
    rows = load_rows(directory)
    attack_claims = {
        f"{format_attack(*cell)} lowers the AP": (("none", *CLEAN), ("none", *cell))
        for cell in ATTACKS
    }
    defense_claims = {
        f"{first} outperforms {second} under {cell[0]}": ((first, *cell), (second, *cell))
        for cell in (PGD, ALIGNED)
        for first, second in DEFENSE_CLAIMS
    }
    sections = {
        "Moderate difficulty, with 95% intervals": format_values(rows),
        "Table II: the claims on attacks": format_claims(rows, attack_claims),
        "Table III: the claims on defenses, at 2/255": format_claims(rows, defense_claims),
    }
    write_sections(directory / "tables.md", sections)
