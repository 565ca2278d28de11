"""Reads an entry's `norm` and `eps`, and loads the threat models that they name."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from pydantic import NonNegativeFloat

from harness.attacks.traits import get_attack_traits
from harness.config.grid import Entry
from harness.config.options import Option, to_list
from harness.errors import BadInput, add_error_context
from harness.registry.loader import Loader
from harness.threat_models.threat_model import Corruptions, NormName, ThreatModel

_EPS = Option("eps", NonNegativeFloat)
_ALIASES = {"inf": "linf", "infinity": "linf", "∞": "linf", "2": "l2", "1": "l1", "0": "l0"}
BUILT_IN_NORMS = (*dict.fromkeys(_ALIASES.values()), "patch")


def read_budgets(
    entry: Entry, loader: Loader, function: Callable[..., Any]
) -> dict[NormName, list[float]]:
    """`function` is the entry's component, which determines the default norm."""
    if entry.submission:
        loader = loader.copy_for_submission(entry.submission.directory)
    raw_eps = entry.options.get("eps")
    with add_error_context(entry.options.locate_key("norm")):
        norms = [load_norm(name, loader) for name in to_list(entry.options.get("norm"))]
    with add_error_context(entry.options.locate_key("eps")):
        if not isinstance(raw_eps, Mapping):
            norms = norms or [load_norm(get_attack_traits(function).default_norm, loader)]
            return {norm: read_eps(norm, raw_eps) for norm in norms}
        eps_by_norm = {load_norm(name, loader): values for name, values in raw_eps.items()}
        return {norm: read_eps(norm, eps_by_norm.get(norm)) for norm in norms or eps_by_norm}


def read_norm(name: Any) -> str:
    """Return the name as results have it: "L_inf" is linf, and "threats.py:fog" is fog."""
    alias = re.sub(r"[\s_-]", "", str(name).lower()).removeprefix("l")
    return _ALIASES.get(alias, str(name).rpartition(":")[2].strip().lower())


def load_norm(use: Any, loader: Loader) -> NormName:
    """`use` is a registered name, "file.py:function" or a function."""
    registrations = loader.registry.registrations["threat_model"]
    is_registered = not callable(use) and ":" not in str(use)
    if is_registered and (use := read_norm(use)) not in registrations:
        problems = "".join(f"; {problem}" for problem in loader.registry.problems)
        raise BadInput(f"unknown norm '{use}'; choose from: {', '.join(registrations)}{problems}")
    if (source := (use, None if is_registered else loader.directory)) not in loader.norms:
        code = loader.load("threat_model", use)
        name = code.name.lower()
        if not is_registered and (
            read_norm(name) in registrations or name in loader.norms.values()
        ):
            raise BadInput(f"another threat model has the name '{name}'; rename the function")
        if not isinstance(threat_model := code.call(), ThreatModel | Corruptions):
            raise BadInput(f"expected a harness.ThreatModel, not {type(threat_model).__name__}")
        loader.norms[source] = NormName.create(
            name, threat_model, code.key * (not code.is_built_in)
        )
    return loader.norms[source]


def read_eps(norm: str, raw_eps: Any) -> list[float]:
    values = [_EPS.validate(value) for value in to_list(raw_eps)]
    if not values and isinstance(norm, NormName) and isinstance(norm.threat_model, Corruptions):
        return list(map(float, range(1, norm.threat_model.severity_count + 1)))
    if not values:
        example = "[2/255, 8/255]" if norm == "linf" else "[1, 2]"
        raise BadInput(f"this entry needs 'eps' for {norm}, as in eps: {example}")
    if isinstance(norm, NormName) and (check_eps := norm.threat_model.check_eps):
        for value in sorted(values, reverse=True):
            check_eps(value)
    return values
