"""Checks certificates against the samples that the evaluator found misclassified."""

from collections.abc import Callable, Iterator

import numpy as np
from scipy import special

from harness.planning.specs import Cell, ModelVariant
from harness.storage.labels import format_cell_name
from harness.tasks.metric import Array, Records

# A probabilistic certifier fails if its error rate makes the contradictions less likely than this.
_SIGNIFICANCE_LEVEL = 1e-3
_LISTED_ID_COUNT = 3


def find_contradictions(
    variant: ModelVariant, get_outcome: Callable[[Cell], Records | str]
) -> Iterator[tuple[list[Cell], str]]:
    """Yield a certifier's cell and the attack cells that contradict it, with a description."""
    if not variant.certifier_specs:
        return
    outcomes = {c: o for c in variant.cells if not isinstance(o := get_outcome(c), str)}
    for cell, certificates in outcomes.items():
        if not cell.is_certifier:
            continue
        broken = {
            other: is_broken
            for other, records in outcomes.items()
            if not other.is_certifier and other.labels["norm"] in ("", cell.labels["norm"])
            if (is_broken := _find_broken(cell.eps, certificates, other.eps, records)).any()
        }
        if not broken:
            continue
        ids = certificates["id"][np.any(list(broken.values()), 0)]
        sample_count, error_rate = len(certificates["id"]), certificates["error_rate"][0]
        if special.bdtrc(len(ids) - 1, sample_count, error_rate) < _SIGNIFICANCE_LEVEL:
            names = ", ".join(ids[:_LISTED_ID_COUNT]) + ", ..." * (len(ids) > _LISTED_ID_COUNT)
            first, second = (format_cell_name(c.labels) for c in (cell, next(iter(broken))))
            cause = (
                f"contradiction: {first} certifies {len(ids)} samples that are misclassified in "
                f"the cell {second} ({names}); the certifier is unsound for this model, or the "
                "model's output depends on more than its input"
            )
            yield [cell, *(other for other in broken if other.attack_spec)], cause


def _find_broken(eps: float, certificates: Records, attack_eps: float, records: Records) -> Array:
    """A stochastic model may abstain on a certified sample, by a tie for the top logit."""
    is_wrong = records["fooled"] - records.get("tied", 0) > 0.5
    is_within_eps = (records["size"] <= eps) | (attack_eps <= eps)
    return is_wrong & is_within_eps & (certificates["certified"] > 0)
