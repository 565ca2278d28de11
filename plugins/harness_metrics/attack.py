"""Metrics of an attack's effectiveness."""

from typing import Any

import numpy as np

from harness import Metric, Records


def success_rate() -> Metric:
    """The fraction of correctly classified samples that are misclassified after the attack.

    For a targeted attack (one with a `goal`), it is the fraction that reaches the target.
    """
    return Metric(
        derive=lambda records: np.where(records["clean_fooled"] < 0.5, records["reached"], np.nan),
        is_rate=True,
        better="lower",
        on_clean=False,
        on_certificates=True,
        needs=["fooled"],
    )


def perturbation_size() -> Metric:
    """The mean norm of the perturbations, over the samples that were attacked.

    A minimum-norm attack such as DeepFool adds `perturbation-size-minimal`: the median norm of its
    adversarial perturbations before projection to eps. A failed attack counts as infinite.
    """
    return Metric(
        derive=_get_sizes,
        reduce=lambda sizes: sizes[:, 0].mean(),
        also={"minimal": lambda sizes: np.median(sizes[:, 1])},
        unit="norm",
        on_clean=False,
    )


def _get_sizes(records: Records) -> Any:
    sizes = np.stack([records["size"], records["minimal_size"]], 1)
    return np.where(records["clean_fooled"][:, None] == 1, np.nan, sizes)


def audit() -> Metric:
    """The number of robust samples that the attack audited with its expensive search.

    `audit-broken` is how many of them that search broke. `audit-escalated` is how many more it
    then ran on, and `audit-escalated-broken` how many of those it broke. All are zero for an attack
    without an audit.
    """
    return Metric(
        derive=_get_audit_outcomes,
        reduce=lambda outcomes: outcomes[:, 0].sum(),
        also={
            "broken": lambda outcomes: outcomes[:, 1].sum(),
            "escalated": lambda outcomes: outcomes[:, 2].sum(),
            "escalated-broken": lambda outcomes: outcomes[:, 3].sum(),
        },
        unit="count",
        interval=False,
        on_clean=False,
    )


def _get_audit_outcomes(records: Records) -> Any:
    names = "audited", "audit_broken", "escalated", "escalation_broken"
    zeros = np.zeros(len(records["id"]))
    return np.stack([records.get(name, zeros) > 0 for name in names], 1)
