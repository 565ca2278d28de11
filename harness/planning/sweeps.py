"""Expands a grid entry into one `ComponentSpec` for each combination of its list-valued options."""

import math
from collections.abc import Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, cast

from harness.attacks.traits import corruption, get_attack_traits
from harness.config.grid import Entry, read_entry
from harness.config.options import REQUIRED, Option, Signature, to_list
from harness.config.scalars import to_text
from harness.config.yaml_loader import LocatedDict, add_locations
from harness.defenses.option_types import Attack, Defense, Upstream
from harness.errors import BadInput, add_error_context
from harness.planning import entry_settings
from harness.planning.budgets import read_budgets
from harness.planning.component_spec import ComponentSpec, NestedAttackSpec
from harness.planning.entry_settings import (
    BUDGET_KEYS,
    get_settings,
    list_harness_keys,
)
from harness.registry.loader import Code, Loader
from harness.storage.schemas import MEAN
from harness.threat_models.lp import DENSE_NORMS, Norm
from harness.utils.formatting import format_eps

MAX_CELLS = 1_000_000
_UPSTREAM_KINDS = {kind: kind for kind in ("dataset", "model", "defense")} | {"images": "dataset"}
_NAME_AXIS = "options", "name"
Axis = list[tuple[str, Any]]  # for each value of an option, its text in the label and the value


@dataclass(frozen=True)
class Sweep:
    """An entry's specs. They are created lazily, so that too many can be rejected by `len`."""

    entry: Entry
    code: Code
    signature: Signature
    directory: Path
    axes: dict[tuple[str, str], Axis]  # by `ComponentSpec` field and option name

    def __len__(self) -> int:
        return math.prod(map(len, self.axes.values()))

    def __iter__(self) -> Iterator[ComponentSpec]:
        entry, options = self.entry, self.signature.options
        for point in product(*self.axes.values()):
            label = self._format_label(dict(zip(self.axes, point, strict=True)))
            spec = ComponentSpec(entry, label, self.code, self.signature, self.directory)
            spec.settings.update({name: s.default for name, s in get_settings(entry.kind).items()})
            for (field, name), (_, value) in zip(self.axes, point, strict=True):
                getattr(spec, "settings" if name in spec.settings else field)[name] = value
            if "task" in options and (task := spec.settings.get("task")):
                spec.options["task"] = options["task"].validate(task)  # a multi-task component
            yield spec

    def _format_label(self, point: dict[tuple[str, str], tuple[str, Any]]) -> str:
        """A member of a set of corruptions is labeled by its `name`, unless the entry has one."""
        base = self.entry.label or self.code.name
        if _get_default_names(self.code) and not self.entry.label:
            _, base = point.pop(_NAME_AXIS)
        suffix = ", ".join(text for text, _ in point.values() if text)
        label = base + (f"({suffix})" if suffix else "")
        if isinstance(get_attack_traits(self.code.function), corruption) and label.lower() == MEAN:
            raise BadInput(f"{self.entry.location}: the label '{MEAN}' is reserved; set 'label'")
        return label


def expand_entry(entry: Entry, loader: Loader) -> Sweep:
    """Load the entry's component and validate its options, including nested entries."""
    if entry.submission:
        loader = loader.copy_for_submission(entry.submission.directory)
    with add_error_context(entry.location):
        code = loader.load(entry.kind, entry.use)
        signature = entry_settings.get_component_signature(entry.kind, code.function)
    return create_sweep(entry, code, signature, loader)


def create_sweep(entry: Entry, code: Code, signature: Signature, loader: Loader) -> Sweep:
    if (names := _get_default_names(code)) and "name" not in entry.options:
        entry.options["name"] = list(names)
    _check_keys(entry, code.name, signature)
    axes = _create_axes(entry, signature, loader)
    _check_count(entry, axes.values())
    return Sweep(entry, code, signature, loader.directory, axes)


def _get_default_names(code: Code) -> Sequence[str]:
    traits = get_attack_traits(code.function)
    return traits.names if isinstance(traits, corruption) else ()


def _check_keys(entry: Entry, component_name: str, signature: Signature) -> None:
    if not signature.has_var_keyword:
        valid_keys = [*signature.options, *list_harness_keys(entry.kind, signature)]
        entry.options.reject_unknown_keys(valid_keys, component_name)
    for key, option in signature.options.items():
        if option.default is REQUIRED and key in get_settings(entry.kind):
            raise BadInput(f"{entry.location}: '{key}' is a reserved key; rename the argument")
        if option.default is REQUIRED and key not in entry.options:
            raise BadInput(f"{entry.location}: {component_name} needs the option '{key}'")


def _create_axes(entry: Entry, signature: Signature, loader: Loader) -> dict[tuple[str, str], Axis]:
    """The sweep of a nested entry becomes an axis of the outer entry."""
    options, axes = signature.options | get_settings(entry.kind), {}
    budget_keys = set(BUDGET_KEYS).intersection(list_harness_keys(entry.kind, signature))
    defaulted = [n for n, o in options.items() if Attack in o.types and isinstance(o.default, dict)]
    for name in dict.fromkeys([*entry.options, *defaulted]):
        option = options.get(name, Option(name))
        if name in budget_keys:
            continue
        if Sequence[Defense] in option.types:
            axes["defenses", name] = _create_defense_axis(entry, name, loader)
        elif Attack in option.types:
            axes["attacks", name] = _create_attack_axis(entry, option, loader)
        elif Upstream in option.types:
            axes["upstreams", name] = _create_upstream_axis(entry, name, loader)
        else:
            axes["options", name] = _create_value_axis(entry, option)
    return axes


def _create_value_axis(entry: Entry, option: Option) -> Axis:
    values = option.list_values(entry.options[option.name])
    format_value = to_text if str in option.types else str
    texts = [
        {option.name: str(v).lower() if isinstance(v, bool) else format_value(v)} for v in values
    ]
    with add_error_context(entry.options.locate_key(option.name)):
        if not values:
            raise BadInput(f"'{option.name}' is an empty list")
        return _label_points(list(zip(texts, map(option.validate, values), strict=True)))


def _create_defense_axis(entry: Entry, name: str, loader: Loader) -> Axis:
    location, items = entry.options.locate_key(name), entry.options[name]
    if not items or not isinstance(items, list):
        raise BadInput(f"{location}: '{name}' takes a list of defenses")
    sweeps = [expand_entry(read_entry("defense", item, location), loader) for item in items]
    _check_count(entry, sweeps)
    points = map(list, product(*sweeps))
    return _label_points([({name: "+".join(s.label for s in specs)}, specs) for specs in points])


def _create_attack_axis(entry: Entry, option: Option, loader: Loader) -> Axis:
    name, location, points = option.name, entry.options.locate_key(option.name), []
    default = add_locations(option.default if isinstance(option.default, dict) else {}, location)
    unbudgeted = add_locations({k: v for k, v in default.items() if k not in BUDGET_KEYS}, location)
    for item in to_list(entry.options.get(name, unbudgeted)) or [None]:
        inner = read_entry("attack", item, location)
        _inherit_budget(inner.options, entry.options, default)
        for setting in get_settings("attack"):
            if setting in inner.options:
                raise BadInput(f"{location}: an attack inside a defense takes no '{setting}'")
        attacks = expand_entry(inner, loader)
        eps_by_norm = read_budgets(inner, loader, attacks.code.function)
        budgets = [(norm, eps) for norm, values in eps_by_norm.items() for eps in values]
        for norm in {norm for norm, _ in budgets} - set(DENSE_NORMS):
            raise BadInput(f"{location}: an attack inside a defense is in linf or l2, not {norm}")
        _check_count(entry, [attacks, budgets])
        for attack, (norm, eps) in product(attacks, budgets):
            texts = {name: attack.label, "norm": norm, "eps": format_eps(eps)}
            points.append((texts, NestedAttackSpec(attack, cast(Norm, str(norm)), eps)))
    return _label_points(points)


def _inherit_budget(inner: LocatedDict, outer: LocatedDict, default: LocatedDict) -> None:
    for key in filter(outer.__contains__, BUDGET_KEYS):
        if key in inner:
            raise BadInput(f"{outer.locate_key(key)}: '{key}' is given twice, also in the attack")
        inner.copy_item(outer, key)
    if "eps" not in inner:
        for key in (default.keys() & BUDGET_KEYS) - inner.keys():
            inner.copy_item(default, key)
        if not isinstance(eps := inner.get("eps", {}), dict):  # it applies only to its own norm
            inner["eps"] = dict.fromkeys(to_list(default.get("norm", "linf")), eps)


def _create_upstream_axis(entry: Entry, name: str, loader: Loader) -> Axis:
    location, items = entry.options.locate_key(name), entry.options[name]
    if isinstance(items, LocatedDict):
        items.reject_unknown_keys(_UPSTREAM_KINDS, f"'{name}'")
    if not isinstance(items, LocatedDict) or not {"dataset", "model"} <= items.keys():
        raise BadInput(f"{location}: '{name}' is a mapping with at least a 'dataset' and a 'model'")
    sweeps = {
        role: expand_entry(read_entry(_UPSTREAM_KINDS[role], item, items.locate_key(role)), loader)
        for role, item in ({"defense": "none"} | items).items()
    }
    _check_count(entry, sweeps.values())
    points = [dict(zip(sweeps, specs, strict=True)) for specs in product(*sweeps.values())]
    return _label_points([({role: s.label for role, s in p.items()}, p) for p in points])


def _label_points(points: list[tuple[dict[str, str], Any]]) -> Axis:
    """Label each value with "key=text", for only the keys whose text differs between `points`."""
    swept = [key for key in points[0][0] if len({texts[key] for texts, _ in points}) > 1]
    return [(", ".join(f"{key}={texts[key]}" for key in swept), value) for texts, value in points]


def _check_count(entry: Entry, axes: Iterable[Sized]) -> None:
    if math.prod(map(len, axes)) > MAX_CELLS:
        raise BadInput(f"{entry.location}: a grid may have at most {MAX_CELLS:,} cells")
