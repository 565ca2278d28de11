"""Decides which of a variant's estimates may overestimate its robustness."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from harness.planning.pretraining import find_pretraining_ids
from harness.planning.specs import AttackSpec, Cell, ModelVariant
from harness.tasks.metric import Array, Records

MAX_AUDIT_ROUNDS = 3
_MIN_ZERO_GRADIENT_FRACTION = 0.01
_MIN_OVERLAP_FRACTION = 0.01
_MAX_UNBOUNDED_FRACTION = 0.1
_MIN_SURROGATE_WIN_FRACTION = 0.25
_MISPREDICTED_FRACTION = 0.25
_MIN_USABLE_GRADIENTS = 5
_MIN_CHANCE_SAMPLES, _CHANCE_TOLERANCE = 10, 0.05
_MIN_ADVANTAGE = 0.03  # of the samples or the error; a weaker attack's smaller one raises no flag


def get_variant_flags(variant: ModelVariant, diagnostics: Records | None) -> set[str]:
    """Return the flags of every row of `variant`, including the clean row."""
    flags = set()
    if diagnostics and diagnostics["undeclared_randomness"][0]:
        flags.add("undeclared-randomness")
    subsets = [u.images for u in variant.upstreams] + [t.samples for t in variant.training_specs]
    trained = set().union(*(subset.fingerprints for subset in subsets))
    test, trained_ids = variant.dataset_spec.test, find_pretraining_ids(variant.base_model)
    samples = zip(test.fingerprints, test.ids, strict=True)
    overlap = np.mean([digest in trained or name in trained_ids for digest, name in samples])
    if overlap >= _MIN_OVERLAP_FRACTION:
        flags.add("seen-in-training")
    return flags


def get_clean_flags(variant: ModelVariant, clean: Records | str) -> set[str]:
    """Return the flags that the clean cell gives every row of `variant`."""
    if isinstance(clean, str):
        return set()
    flags, data = {"batch-dependent"} if "batch_dependent" in clean else set(), variant.dataset_spec
    if data.task.has_logits and (count := len(data.test)) >= _MIN_CHANCE_SAMPLES:
        labels = (int(data.test.read(n).truth) for n in range(0, count, 1 + count // 256))
        chance = 1 / max(2, len(data.dataset.classes) or 1 + max(labels))
        tolerance = max(2 * np.sqrt(chance * (1 - chance) / count), _CHANCE_TOLERANCE)
        if 1 - clean["fooled"].mean() <= chance + tolerance:
            flags.add("near-chance")
    return flags


class _AttackResult(NamedTuple):
    cell: Cell
    attack_spec: AttackSpec
    records: Records

    @property
    def kind(self) -> str:
        if self.attack_spec.source:
            return "transfer"
        gradients = self.records["gradients"].max()
        return "black-box" if gradients == 0 else "one-step" if gradients == 1 else "many-steps"


def get_cell_flags(
    outcomes: dict[Cell, Records | str],
    diagnostics: Records | None,
    get_error: Callable[[Records], Array] | None = None,
) -> tuple[dict[Cell, set[str]], set[str]]:
    """For the cells of one threat model and budget: each cell's flags, and the worst case's.

    get_error: for a task without a margin, what attacks are compared by; higher is worse.
    """
    results = [
        _AttackResult(cell, cell.attack_spec, records)
        for cell, records in outcomes.items()
        if cell.attack_spec and cell.eps and not isinstance(records, str)
    ]
    untargeted = [result for result in results if result.attack_spec.goal is None]
    errors: dict[str, Array] = {}  # by kind of attack, each sample's largest
    for result in untargeted:
        error = get_error(result.records) if get_error else result.records["fooled"]
        errors[result.kind] = np.maximum(errors.get(result.kind, error), error)
    # The kind that should be the strongest is flagged if another kind beats it.
    strongest = "many-steps" if "many-steps" in errors else "one-step"
    wins: dict[str, set[str]] = defaultdict(set)
    for kind in errors if strongest in errors else ():
        if _is_stronger(errors[kind], errors[strongest], is_relative=bool(get_error)):
            wins[strongest].add(f"{kind}-wins")
    flags = {r.cell: _get_flags(r, wins[r.kind], diagnostics) for r in results}
    if not results or any((result.records["fooled"] == 1).all() for result in results):
        return flags, set()
    # An adaptive attack whose own diagnostics pass is not misled by what misled the others.
    is_cleared = any(r.attack_spec.strength == "adaptive" and not flags[r.cell] for r in untargeted)
    worst = set() if is_cleared else set().union(*flags.values())
    if all(result.attack_spec.strength == "weak" for result in untargeted):
        worst.add("weak-attacks")
    return flags, worst


def _get_flags(result: _AttackResult, wins: set[str], diagnostics: Records | None) -> set[str]:
    is_adaptive = result.attack_spec.strength == "adaptive" and not result.attack_spec.source
    if (result.kind == "black-box" and not is_adaptive) or (result.records["fooled"] == 1).all():
        return set()
    get_flags = _get_adaptive_flags if is_adaptive else _get_gradient_flags
    flags = set(get_flags(result.records, None if result.attack_spec.source else diagnostics))
    return flags | wins if result.attack_spec.goal is None else flags


def _get_gradient_flags(records: Records, diagnostics: Records | None) -> Iterator[str]:
    is_dead = records["dead_gradients"] > records["gradients"] / 2
    if np.mean(~(records["fooled"] > 0.5) & is_dead) >= _MIN_ZERO_GRADIENT_FRACTION:
        yield "dead-gradients"
    if diagnostics:
        fractions = diagnostics["survives_unbounded"][0], diagnostics["mispredicted"][0]
        yield from get_diagnostic_flags(*fractions)
        if diagnostics["stand_in_wins"][0] >= _MIN_SURROGATE_WIN_FRACTION:
            yield "transfer-wins"


def _get_adaptive_flags(records: Records, diagnostics: Records | None) -> set[str]:
    """It tries every gradient, so the best one's diagnostics apply. Missing ones do not pass."""
    flags = {"gradient-mismatch"}
    if diagnostics:
        fractions = diagnostics["best_survives_unbounded"][0], diagnostics["best_mispredicted"][0]
        flags = get_diagnostic_flags(*fractions)
    usable = records["gradients"] - records["dead_gradients"]
    was_queried = records["forward"] > records["backward"] + _MIN_USABLE_GRADIENTS
    lacked_gradients = (usable < _MIN_USABLE_GRADIENTS) & was_queried
    if np.mean(~(records["fooled"] > 0.5) & lacked_gradients) >= _MIN_ZERO_GRADIENT_FRACTION:
        flags.add("queries-only")
    if np.max(records.get("audit_broken", 0)) == MAX_AUDIT_ROUNDS:
        flags.add("audit-failed")
    return flags


def get_diagnostic_flags(survives_unbounded: float, mispredicted: float) -> set[str]:
    """The flags of a gradient that fails these checks on these fractions of the samples."""
    flags = {"survives-unbounded"} if survives_unbounded > _MAX_UNBOUNDED_FRACTION else set()
    return flags | {"gradient-mismatch"} if mispredicted >= _MISPREDICTED_FRACTION else flags


def _is_stronger(first: Array, second: Array, is_relative: bool) -> bool:
    """Whether `first` has larger errors than `second`, by a paired test at two sigma."""
    is_counted = np.isfinite(first) & np.isfinite(second)
    differences = first[is_counted] - second[is_counted]
    scale = np.abs(second[is_counted]).sum() if is_relative else len(differences)
    total, deviation = differences.sum(), np.sqrt(np.square(differences).sum())
    return bool(total >= _MIN_ADVANTAGE * scale and total > 2 * deviation)
