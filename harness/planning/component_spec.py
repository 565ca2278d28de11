"""A `ComponentSpec` is one point of an entry's sweep: a component with validated options."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel

from harness.attacks.traits import corruption, get_attack_traits
from harness.config.grid import Entry
from harness.config.options import Signature
from harness.data.dataset import Dataset
from harness.defenses.option_types import Attack, Defense
from harness.errors import BadInput
from harness.registry.loader import Code
from harness.registry.submission_guard import check_submitted_path, hide_test_split
from harness.threat_models.lp import Norm
from harness.tracing.dependencies import Dependencies, add_dependencies
from harness.utils.attribute_dict import add_attribute_access
from harness.utils.hashing import compute_digest

_ResourceGetter = Callable[["ComponentSpec"], dict[str, Any]]


class NestedAttackSpec(NamedTuple):
    """The value of an `Attack` option."""

    spec: "ComponentSpec"
    norm: Norm
    eps: float

    def bind(self, seed: int) -> Attack:
        spec, traits = self.spec, get_attack_traits(self.spec.code.function)
        options = spec.resolve_options(seed)
        if not {self.norm, "*"} & set(traits.norms):
            raise BadInput(f"{spec.code.name} does not support the norm {self.norm}")
        key_extras = traits.checked(self.norm, options)
        key = compute_digest(spec.compute_key(seed), key_extras, self.norm, self.eps)
        function = spec.bind(seed, norm=self.norm)
        return Attack(self.norm, self.eps, key, function, traits.is_minimal(options))


@dataclass(frozen=True, eq=False)
class ComponentSpec:
    entry: Entry
    label: str
    code: Code
    signature: Signature
    directory: Path
    options: dict[str, Any] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    # The options whose values are nested entries, by name.
    defenses: dict[str, list["ComponentSpec"]] = field(default_factory=dict)
    attacks: dict[str, NestedAttackSpec] = field(default_factory=dict)
    upstreams: dict[str, dict[str, "ComponentSpec"]] = field(default_factory=dict)

    @property
    def location(self) -> str:
        return f"{self.entry.location}: {self.entry.kind} '{self.label}'"

    def matches_label(self, label: str) -> bool:
        """Whether `label` is this spec's, or the common label of its sweep. Case is ignored."""
        return label.lower() in (self.label.lower(), (self.entry.label or self.code.name).lower())

    def resolve_setting(self, name: str, seed: int) -> Any:
        return resolve_paths(self.settings[name], self.directory, seed)

    def resolve_options(self, seed: int) -> dict[str, Any]:
        return resolve_paths(self.options, self.directory, seed)

    def bind(
        self, seed: int, get_resources: _ResourceGetter = lambda _: {}, **resources: Any
    ) -> Callable[..., Any]:
        """Return the function with its options and injected arguments bound. These come from
        `resources`, and from `get_resources(spec)` if they differ between nested specs."""
        available = resources | get_resources(self)
        keywords = self.resolve_options(seed)
        if self.entry.kind == "model":
            keywords = {name: add_attribute_access(value) for name, value in keywords.items()}
        keywords |= {name: available[name] for name in (*self.signature.injected, *self.upstreams)}
        keywords |= {name: attack.bind(seed) for name, attack in self.attacks.items()}
        for name, specs in self.defenses.items():
            keywords[name] = [Defense(s.bind(seed, get_resources, **resources)) for s in specs]
        if self.code.is_submitted and isinstance(keywords.get("dataset"), Dataset):
            keywords["dataset"] = hide_test_split(keywords["dataset"])
        add_dependencies(self.code.dependencies)
        add_dependencies(Dependencies(keyed_paths=set(map(str, self.list_paths(seed)))))
        return lambda *arguments: self.code.call(*arguments, **keywords)

    def estimate_steps(self) -> int:
        """For an attack, the gradients per sample and budget if no row stops early."""
        counts = {name: n for name, n in (self._defaults | self.options).items() if type(n) is int}
        steps = counts.get("steps", get_attack_traits(self.code.function).usual_steps)
        return steps * counts.get("restarts", 1)

    def list_paths(self, seed: int, with_settings: bool = False) -> list[Path]:
        values = [self.options, self.settings if with_settings else {}]
        return list(_find_paths(resolve_paths(values, self.directory, seed)))

    def walk_all_specs(self) -> Iterator["ComponentSpec"]:
        """Yield this spec, and its nested defenses, attacks and upstream entries."""
        yield self
        attacks = (attack.spec for attack in self.attacks.values())
        for spec in chain(
            attacks, *self.defenses.values(), *map(dict.values, self.upstreams.values())
        ):
            yield from spec.walk_all_specs()

    def walk_specs(self) -> Iterator["ComponentSpec"]:
        """Yield this spec and its nested defenses, depth first."""
        yield self
        for spec in chain(*self.defenses.values()):
            yield from spec.walk_specs()

    def check_submitted_paths(self, seed: int, directory: Path) -> None:
        """Raise `BadInput` if a path in this spec or a nested one is outside `directory`."""
        for path in _find_paths(resolve_paths([self.options, self.settings], directory, seed)):
            check_submitted_path(path, directory)
        attacks = (attack.spec for attack in self.attacks.values())
        for spec in chain(attacks, *self.defenses.values()):
            spec.check_submitted_paths(seed, directory)
        for spec in chain(*map(dict.values, self.upstreams.values())):
            spec.check_submitted_paths(0, directory)

    @property
    def _defaults(self) -> dict[str, Any]:
        defaults = {name: option.default for name, option in self.signature.options.items()}
        # Other defaults have no stable serialization, and the code's key covers them.
        return {k: v for k, v in defaults.items() if isinstance(v, int | float | str | None)}

    def compute_key(self, seed: int) -> str:
        """The cache key. It omits upstream models, whose weights and samples the plan hashes."""
        nested: dict[str, Any] = {name: a.bind(seed).key for name, a in self.attacks.items()}
        nested |= {name: [s.compute_key(seed) for s in v] for name, v in self.defenses.items()}
        options, traits = self.resolve_options(seed), get_attack_traits(self.code.function)
        if isinstance(traits, corruption) and not traits.hashes_paths:
            options = {k: value for k, value in options.items() if not isinstance(value, Path)}
        return compute_digest(self.code.key, self._defaults | options | nested)

    def to_entry(self) -> dict[str, Any]:
        """Return a grid entry that expands to only this spec."""
        settings = {name: v for name, v in self.settings.items() if name in self.entry.options}
        return self._serialize(self.options | settings, ComponentSpec.to_entry, exclude_unset=True)

    def get_provenance(self) -> dict[str, Any]:
        """Like `to_entry`, with the defaults included. Paths are not resolved."""
        settings = {name: value for name, value in self.settings.items() if value is not None}
        values = self._defaults | self.options | settings
        return self._serialize(values, ComponentSpec.get_provenance)

    def _serialize(
        self, values: dict[str, Any], serialize: Callable[..., Any], exclude_unset: bool = False
    ) -> dict[str, Any]:
        """Return `values` as an entry, with `serialize(spec)` for each nested spec."""
        use = self.entry.use if isinstance(self.entry.use, str) else f"<live {self.code.name}>"
        entry: dict[str, Any] = {"use": use, "label": self.label}
        for name, value in values.items():
            is_model = isinstance(value, BaseModel)
            entry[name] = value.model_dump(exclude_unset=exclude_unset) if is_model else value
        entry |= {name: list(map(serialize, specs)) for name, specs in self.defenses.items()}
        for name, (attack, norm, eps) in self.attacks.items():
            entry[name] = serialize(attack) | {"norm": norm, "eps": eps}
        for name, specs in self.upstreams.items():
            entry[name] = {role: serialize(spec) for role, spec in specs.items()}
        return entry


def _find_paths(value: Any) -> Iterator[Path]:
    if isinstance(value, Path):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _find_paths(item)


def resolve_paths(value: Any, directory: Path, seed: int) -> Any:
    """Expand ${VAR}, {seed} and ~ in each path in `value`, and join it to `directory`."""
    if isinstance(value, Path):
        text = re.sub(r"\$\{(\w+)\}", _read_variable, str(value)).replace("{seed}", str(seed))
        return directory / Path(text).expanduser()
    if isinstance(value, Mapping):
        return {key: resolve_paths(item, directory, seed) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(resolve_paths(item, directory, seed) for item in value)
    return value


def _read_variable(match: re.Match[str]) -> str:
    if match[1] not in os.environ:
        raise BadInput(f"the environment variable {match[1]} is not set")
    return os.environ[match[1]]
